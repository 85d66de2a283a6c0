// What matmuls and attention share. 256 threads multiply two tiles that are 16 deep and up to 128 wide. Rows 0 to 15
// of `tiles` are the left one and rows 16 to 31 the right one. The sums are never indexed by a variable, not even to
// store them: that would move them out of registers, at a sixth of the speed. Loops are written out, because
// wgpu guards each in a way that stops unrolling.

var<workgroup> tiles: array<array<vec4f, 34>, 32>;  // the 2 spare columns keep `stage` free of bank conflicts

// Each thread brings 4 rows by 4 of depth, and stores them transposed. The first 128 threads bring the left tile.
// The order of the depths is shuffled, in the same way on both sides.
fn stage(thread: i32, rows: mat4x4f) {
  let depth = (thread >> 7u) * 16 + (thread & 3);
  let across = (thread >> 2u) & 31;
  let turned = transpose(rows);
  tiles[depth][across] = turned[0];
  tiles[depth + 4][across] = turned[1];
  tiles[depth + 8][across] = turned[2];
  tiles[depth + 12][across] = turned[3];
}

// Adds a * b[j] to column j.
fn outer(sums: mat4x4f, a: vec4f, b: vec4f) -> mat4x4f {
  return mat4x4f(fma(a, b.xxxx, sums[0]), fma(a, b.yyyy, sums[1]), fma(a, b.zzzz, sums[2]), fma(a, b.wwww, sums[3]));
}

// Calls the shader's own `accumulate` for each depth. A thread is at (x, y) of 16 x 16.
fn multiply(x: i32, y: i32) {
  accumulate(0, x, y); accumulate(1, x, y); accumulate(2, x, y); accumulate(3, x, y);
  accumulate(4, x, y); accumulate(5, x, y); accumulate(6, x, y); accumulate(7, x, y);
  accumulate(8, x, y); accumulate(9, x, y); accumulate(10, x, y); accumulate(11, x, y);
  accumulate(12, x, y); accumulate(13, x, y); accumulate(14, x, y); accumulate(15, x, y);
}

// Calls the shader's own `store` for 4 x 4 sums, a vector to a row.
fn store_block(row: i32, col: i32, sums: mat4x4f) {
  store_row(row, col, sums[0]); store_row(row + 1, col, sums[1]);
  store_row(row + 2, col, sums[2]); store_row(row + 3, col, sums[3]);
}

fn store_row(row: i32, col: i32, sums: vec4f) {
  store(row, col, sums.x); store(row, col + 1, sums.y); store(row, col + 2, sums.z); store(row, col + 3, sums.w);
}
