// Pools the moments of a group's channels, in a fixed order, and then with the prior. A count of 0 is no prior.

// Item i of a group: its count, its mean, and its sum of squares.
fn item(group: i32, i: i32) -> vec3f {
  let share = i / p.group_size;
  let col = 2 * (group * p.group_size + i % p.group_size);
  return vec3f(f32(min(p.share, p.pixels - share * p.share)), moments(share, col), moments(share, col + 1));
}

fn whole(group: i32, lane: i32, items: i32) {
  let count = f32(p.pixels) * f32(p.group_size);
  let origin = item(group, 0).y;
  var sum = 0.0;
  for (var i = lane; i < items; i += 64) {
    let v = item(group, i);
    sum += v.x * (v.y - origin);
  }
  let mean = origin + row_sum(sum) / count;
  var squares = 0.0;
  for (var i = lane; i < items; i += 64) {
    let v = item(group, i);
    squares += v.z + v.x * (v.y - mean) * (v.y - mean);
  }
  let variance = row_sum(squares) / count;
  if (lane > 0 || items == 0) { return; }
  let old = prior(group, 0) / (count + prior(group, 0));
  let apart = prior(group, 1) - mean;
  set_stats(group, 0, count + prior(group, 0));
  set_stats(group, 1, mean + old * apart);
  set_stats(group, 2, variance + old * (prior(group, 2) - variance) + old * (1.0 - old) * apart * apart);
}
