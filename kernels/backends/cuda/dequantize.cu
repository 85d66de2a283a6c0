// Quantised weights to the type of matrix inputs: eight values a thread.
#include "common.cuh"
#include "formats.h"

namespace iris {

template <class T, int F>
__global__ void dequantize_kernel(View out, View data, View scales, View run_scales) {
  const int64_t row = tile_row();
  const int col = tile_col(8);
  if (row >= out.rows || col >= out.cols) return;
  float v[8], factor = load_or<float, 1>(scales, row, 0, 1)[0];
  if (F == NVFP4) factor *= from_e4m3(at<uint8_t, 1>(run_scales, row, col / 16).item[0]);
  decode<F, 8>(static_cast<const uint8_t*>(data.data) + row * data.stride, col, factor, v);
  store<T, 8>(out, row, col, [&](int i) { return v[i]; });
}

}  // namespace iris
