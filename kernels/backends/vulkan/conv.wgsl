// A matmul's input as the windows of a convolution: a row is an output pixel, and depth runs tap by tap.
// x holds p.height rows of a picture, a pixel to a row; the first window starts at row p.top and column p.left.

fn tap(down: i32, across: i32, quad: i32) -> vec4u {
  if (down < 0 || down >= p.height || across < 0 || across >= p.width) { return vec4u(); }
  return x(down * p.width + across, quad);
}

fn inputs(pixels: vec4i, quad: i32) -> Bits {
  let index = i32(u32(quad) / u32(p.channel_quads));
  let tap_row = i32(u32(index) / u32(p.size));
  let out_rows = vec4i(vec4u(pixels) / u32(p.out_width));
  let down = out_rows * p.stride + p.top + tap_row;
  var across = (pixels - out_rows * p.out_width) * p.stride + p.left + index - tap_row * p.size;
  if (p.wraps != 0) { across += p.width * (vec4i(across < vec4i(0)) - vec4i(across >= vec4i(p.width))); }
  let c = quad - index * p.channel_quads;
  return Bits(tap(down.x, across.x, c), tap(down.y, across.y, c), tap(down.z, across.z, c), tap(down.w, across.w, c));
}
