// The pending update of x, and then its layer or RMS norm.

fn whole(row: i32, lane: i32, cols: i32) {
  var value_factor = 1.0;
  if (p.sandwich != 0) {
    var squares = 0.0;
    for (var col = lane; col < cols; col += 64) { squares += value(row, col) * value(row, col); }
    value_factor = inverseSqrt(row_sum(squares) / f32(p.cols) + p.value_eps);
  }

  var sum = 0.0;
  for (var col = lane; col < cols; col += 64) {
    var v = x(row, col);
    if (p.updates != 0) {
      var g = gate(0, col);
      if (p.bounded != 0) { g = tanh(clamp(g, -15.0, 15.0)); }  // some drivers' tanh overflows
      v += g * value(row, col) * value_factor * value_weight(0, col);
      set_x(row, col, v);
    }
    sum += v;
  }
  var mean = 0.0;
  if (p.center != 0) { mean = row_sum(sum) / f32(p.cols); }

  var squares = 0.0;
  for (var col = lane; col < cols; col += 64) {
    let d = x(row, col) - mean;
    squares += d * d;
  }
  let factor = inverseSqrt(row_sum(squares) / f32(p.cols) + p.eps);
  for (var col = lane; col < cols; col += 64) {
    set_out(row, col, (x(row, col) - mean) * factor * weight(row, col) * (1.0 + scale(row, col)) + shift(row, col));
  }
}
