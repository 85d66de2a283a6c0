// Runs `whole(row, lane, cols)` with 64 lanes to a row. They share sums through workgroup memory, so the size of the
// hardware's subgroup never matters. Rows past the end take part in the barriers, with no columns.

var<workgroup> by_lane: array<array<f32, 64>, 4>;
var<workgroup> by_eight: array<array<f32, 8>, 4>;
var<private> local: vec3u;

@compute @workgroup_size(64, 4)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(local_invocation_id) within: vec3u) {
  local = within;
  whole(min(i32(id.y), p.rows - 1), i32(within.x), select(0, p.cols, i32(id.y) < p.rows));
}

fn row_sum(v: f32) -> f32 {
  by_lane[local.y][local.x] = v;
  workgroupBarrier();
  if (local.x < 8u) {
    var part = 0.0;
    for (var i = local.x; i < 64u; i += 8u) { part += by_lane[local.y][i]; }
    by_eight[local.y][local.x] = part;
  }
  workgroupBarrier();
  var total = 0.0;
  for (var i = 0; i < 8; i++) { total += by_eight[local.y][i]; }
  return total;
}
