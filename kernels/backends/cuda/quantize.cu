// The input of an 8-bit matmul, from 16-bit or f32 values or from their activation.
#include "quantize.cuh"

namespace iris {

// A block takes one row: the columns of `lead`, and then those of x, or `function(x) * times` if `Activates`.
// With so few registers, three rows of 12,288 fit on a processor.
template <class T, bool Activates>
__global__ __maxnreg__(56) void quantize_kernel(View out, View scales, View lead, View x, View times, int function,
                                                int rotation, bool fp8) {
  await_inputs();
  constexpr int N = 8;
  Held<0b0101'1000> v(out.cols);  // 32 values each. No digit of the rotation is spread over more than two lanes
  const int first = v.first - int(lead.cols);  // in x
  const T *const leading = at<T, 1>(lead, block_row(), v.first).item, *const own = at<T, 1>(x, block_row(), first).item;
  Pack<T, N> packs[v.kValues / N] = {};
#pragma unroll
  for (int pack = 0; pack < v.kValues; pack += N) {
    const T* const source = (first + v.offset(pack) < 0 ? leading : own) + v.offset(pack);
    if (v.has(pack)) packs[pack / N] = *reinterpret_cast<const Pack<T, N>*>(source);
  }
#pragma unroll
  for (int pack = 0; pack < v.kValues; pack += N) {
#pragma unroll
    for (int i = 0; i < N; ++i) v[pack + i] = packs[pack / N][i];
    if (const int col = first + v.offset(pack); Activates && col >= 0 && v.has(pack)) {
      const auto factors = load_or<T, N>(times, block_row(), col, 1);
#pragma unroll
      for (int i = 0; i < N; ++i) v[pack + i] = activated(function, v[pack + i]) * factors[i];
    }
  }
  quantize_row({out, scales, rotation, fp8}, v);
}

}  // namespace iris
