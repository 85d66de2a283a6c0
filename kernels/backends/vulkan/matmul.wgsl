// out = input @ weight.T * scales + bias + residual, in tiles of 128 x 128 with 8 x 8 to a thread; with p.adds it is
// added to out. Depth is counted in quads, which are four neighbouring values.
// `inputs(row, quad)` gives four rows of the input, `fetch(row, quad)` a weight's bits, and `decode(bits)` its values.
// The next tile's bits travel while this one is multiplied, and are decoded only after that.

var<private> sums00: mat4x4f;
var<private> sums01: mat4x4f;
var<private> sums10: mat4x4f;
var<private> sums11: mat4x4f;

struct Bits { a: vec4u, b: vec4u, c: vec4u, d: vec4u }

fn accumulate(depth: i32, across: i32, down: i32) {
  let a0 = tiles[depth][down];
  let a1 = tiles[depth][down + 16];
  let b0 = tiles[depth + 16][across];
  let b1 = tiles[depth + 16][across + 16];
  sums00 = outer(sums00, b0, a0);
  sums01 = outer(sums01, b1, a0);
  sums10 = outer(sums10, b0, a1);
  sums11 = outer(sums11, b1, a1);
}

// Rows past the end repeat the last one, and their results are never stored.
fn bring(left: bool, row: i32, quad: i32) -> Bits {
  if (quad >= p.quads) { return Bits(); }
  if (left) { return inputs(min(row + vec4i(0, 1, 2, 3), vec4i(p.rows - 1)), quad); }
  let rows = min(row + vec4i(0, 1, 2, 3), vec4i(p.cols - 1));
  return Bits(fetch(rows.x, quad), fetch(rows.y, quad), fetch(rows.z, quad), fetch(rows.w, quad));
}

fn store(row: i32, col: i32, sum: f32) {
  if (row >= p.rows || col >= p.cols) { return; }
  var v = sum * scales(0, col) + bias(0, col) + residual(row, col);
  if (p.adds != 0) { v += out(row, col); }
  set_out(row, col, v);
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
  let thread = i32(index);
  let corner = 128 * vec2i(group.xy);
  let left = thread < 128;
  let brought = select(corner.y, corner.x, left) + (thread & 124);
  let across = thread & 15;
  let down = (thread >> 4u) & 15;
  let row = corner.x + 4 * down;
  let col = corner.y + 4 * across;

  var bits = bring(left, brought, thread & 3);
  for (var quad = 0; quad < p.quads; quad += 4) {
    if (left) {
      stage(thread, mat4x4f(bitcast<vec4f>(bits.a), bitcast<vec4f>(bits.b),
                            bitcast<vec4f>(bits.c), bitcast<vec4f>(bits.d)));
    } else {
      stage(thread, mat4x4f(decode(bits.a), decode(bits.b), decode(bits.c), decode(bits.d)));
    }
    workgroupBarrier();
    bits = bring(left, brought, quad + 4 + (thread & 3));
    if (row < p.rows && col < p.cols) { multiply(across, down); }
    workgroupBarrier();
  }
  store_block(row, col, sums00);
  store_block(row, col + 64, sums01);
  store_block(row + 64, col, sums10);
  store_block(row + 64, col + 64, sums11);
}
