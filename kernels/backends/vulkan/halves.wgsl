// f16 bits as f32. A driver's own unpack2x16float may flush subnormals, which the scales of quantised blocks often are.

fn from_halves(bits: vec4u) -> vec4f {
  let size = bits & vec4u(0x7fffu);
  let rebias = select(vec4u(112u << 23u), vec4u(224u << 23u), size >= vec4u(0x7c00u));
  let small = bitcast<vec4u>(vec4f(size) / 16777216.0);
  let wide = select((size << vec4u(13u)) + rebias, small, size < vec4u(0x400u));
  return bitcast<vec4f>(wide | ((bits & vec4u(0x8000u)) << vec4u(16u)));
}

fn from_half(bits: u32) -> f32 { return from_halves(vec4u(bits)).x; }
