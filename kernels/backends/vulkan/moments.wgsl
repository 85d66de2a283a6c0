// For one share of the pixels and one channel: the mean, and the sum of squares about it.

fn each(share: i32, channel: i32) {
  let first = share * p.share;
  let count = min(p.share, p.pixels - first);
  let origin = x(first, channel);  // summing about a value keeps a large mean from cancelling the variance
  var sum = 0.0;
  var squares = 0.0;
  for (var i = 1; i < count; i++) {
    let d = x(first + i, channel) - origin;
    sum += d;
    squares += d * d;
  }
  set_moments(share, 2 * channel, origin + sum / f32(count));
  set_moments(share, 2 * channel + 1, squares - sum * sum / f32(count));
}
