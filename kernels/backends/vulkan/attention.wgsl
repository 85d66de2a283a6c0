// Attention with an online softmax. A workgroup takes 64 queries and 128 columns of one head's output, and passes over
// the keys 128 at a time. A thread holds 4 queries, as the components of each vector, by 8 keys or output columns.
// A head is p.size columns, which q, k and v pad to p.quads quads.

const HIDDEN = -1e30;

var<workgroup> partial: array<array<vec4f, 16>, 16>;
var<private> head: i32;
var<private> low: mat4x4f;
var<private> high: mat4x4f;

fn accumulate(depth: i32, across: i32, down: i32) {
  let a = tiles[depth][down];
  low = outer(low, a, tiles[depth + 16][across]);
  high = outer(high, a, tiles[depth + 16][across + 16]);
}

// The left tile is queries, and half as wide as the right one.
fn bring(thread: i32, query: i32, key: i32, quad: i32) -> mat4x4f {
  if (quad >= p.quads || (thread >= 64 && thread < 128)) { return mat4x4f(); }
  if (thread < 64) {
    let rows = min(query + (thread & 124) + vec4i(0, 1, 2, 3), vec4i(p.rows - 1));
    let col = head * p.quads + quad;
    return mat4x4f(q(rows.x, col), q(rows.y, col), q(rows.z, col), q(rows.w, col));
  }
  let rows = min(key + (thread & 124) + vec4i(0, 1, 2, 3), vec4i(p.keys - 1));
  let col = head / p.sharing * p.quads + quad;
  return mat4x4f(k(rows.x, col), k(rows.y, col), k(rows.z, col), k(rows.w, col));
}

fn value(key: i32, quad: i32) -> vec4f {
  if (key >= p.keys || quad >= p.quads) { return vec4f(); }
  return v(key, head / p.sharing * p.quads + quad);
}

// `last` is the last key that each query sees, counted from this block's first.
fn masked(s: mat4x4f, last: vec4i) -> mat4x4f {
  let hidden = vec4f(HIDDEN);
  return mat4x4f(
    select(hidden, s[0], last >= vec4i(0)), select(hidden, s[1], last >= vec4i(1)),
    select(hidden, s[2], last >= vec4i(2)), select(hidden, s[3], last >= vec4i(3)),
  );
}

fn largest(s: mat4x4f) -> vec4f { return max(max(s[0], s[1]), max(s[2], s[3])); }

fn scaled(s: mat4x4f, by: vec4f) -> mat4x4f { return mat4x4f(s[0] * by, s[1] * by, s[2] * by, s[3] * by); }

fn store(query: i32, col: i32, sum: f32) {
  if (query < p.rows && col < p.size) { set_out(query, head * p.size + col, sum); }
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
  let thread = i32(index);
  let across = thread & 15;
  let down = (thread >> 4u) & 15;
  let first = 64 * i32(group.x);
  head = i32(group.y) / p.slices;
  let quad = 32 * (i32(group.y) % p.slices) + across;
  let live = first + 4 * down < p.rows;
  // Query i sees keys up to i + p.ahead.
  let last = min(first + 4 * down + vec4i(0, 1, 2, 3) + p.ahead, vec4i(p.keys - 1));
  let end = min(first + 64 + p.ahead, p.keys);

  var peak = vec4f(HIDDEN);
  var total = vec4f();  // over this thread's keys
  var out_low = mat4x4f();
  var out_high = mat4x4f();
  for (var base = 0; base < end; base += 128) {
    low = mat4x4f();
    high = mat4x4f();
    var held = bring(thread, first, base, thread & 3);
    for (var depth = 0; depth < p.quads; depth += 4) {
      stage(thread, held);
      workgroupBarrier();
      held = bring(thread, first, base, depth + 4 + (thread & 3));
      if (live) { multiply(across, down); }
      workgroupBarrier();
    }
    var next_low = value(base + 4 * down, quad);
    var next_high = value(base + 4 * down, quad + 16);
    var scores = masked(low, last - base - 4 * across);
    var later = masked(high, last - base - 4 * across - 64);

    partial[down][across] = max(largest(scores), largest(later));
    workgroupBarrier();
    let before = peak;
    for (var i = 0; i < 16; i++) { peak = max(peak, partial[down][i]); }
    let shrink = exp2((before - peak) * p.scale);
    total *= shrink;
    low = scaled(out_low, shrink);
    high = scaled(out_high, shrink);

    // In each round every thread gives the next of its 8 keys, which makes a tile of 16.
    let rounds = select(8, 4, base + 64 >= end);
    for (var turn = 1; turn <= rounds; turn++) {
      let weights = exp2((scores[0] - peak) * p.scale);
      total += weights;
      tiles[across][down] = weights;
      tiles[16 + down][across] = next_low;
      tiles[16 + down][across + 16] = next_high;
      workgroupBarrier();
      let key = select(p.keys, base + 4 * down + (turn & 3) + 64 * (turn >> 2u), turn < rounds);
      next_low = value(key, quad);
      next_high = value(key, quad + 16);
      scores = mat4x4f(scores[1], scores[2], scores[3], later[0]);
      later = mat4x4f(later[1], later[2], later[3], later[3]);
      if (live) { multiply(across, down); }
      workgroupBarrier();
    }
    out_low = low;
    out_high = high;
  }

  partial[down][across] = total;
  workgroupBarrier();
  total = vec4f();
  for (var i = 0; i < 16; i++) { total += partial[down][i]; }
  store_block(first + 4 * down, 4 * quad, transpose(scaled(out_low, 1.0 / total)));
  store_block(first + 4 * down, 4 * quad + 64, transpose(scaled(out_high, 1.0 / total)));
}
