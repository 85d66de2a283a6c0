// Quantised weights to the type of matrix inputs: eight values a thread. native/formats.h goes in front of it.

struct DequantizeSizes {
  long out, data, scales, run_scales;
};

kernel void dequantize_rows(device T* out, device const uchar* data, device const float* scales,
                        device const uchar* run_scales, constant DequantizeSizes& n,
                        uint2 at [[thread_position_in_grid]]) {
  const uint col = 8 * at.x;
  float v[8], factor = load_or(scales, n.scales, at.y, 0, 1.0f);
  if (n.run_scales >= 0) factor *= iris::from_e4m3(run_scales[at.y * n.run_scales + col / 16]);
  iris::decode<FORMAT, 8>(data + at.y * n.data, col, factor, v);
  for (uint i = 0; i < 8; ++i) out[at.y * n.out + col + i] = T(v[i]);
}
