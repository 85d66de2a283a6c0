// Kernels that reduce along a row: the modulated norms, head norm with rotation, and softmax.
#include "held.cuh"
#ifndef __HIPCC__
#include "quantize.cuh"
#endif

namespace iris {

// A block takes one row and holds it in registers, so x is read once.
template <class T, int N, bool Quantized>
__global__ void __launch_bounds__(1024)
    norm_kernel(View out, View scales, View x, View value, View gate, View value_weight, float value_eps, View weight,
                View scale, View shift, float eps, bool center, int rotation, bool fp8) {
  __shared__ float partial[3][kLanes];
  await_inputs();
  Held<N == 4 ? 0b11'1100 : 0b1'1111> v(out.cols);  // four packs each, or eight single values
  const auto read = [&](const View& source, auto take) {
    if (source.data) v.template read<float, N>(source, take);
  };
  const auto mean = [&](float (&own_partial)[kLanes], auto term) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < v.kValues; ++i) sum += term(i);
    return __fdividef(reduce_block(sum, own_partial, Sum{}), v.cols);
  };

  v.template read<float, N>(x, [&](int i, float a) { v[i] = a; });
  if (value.data) {
    float added[v.kValues];
    v.template read<T, N>(value, [&](int i, float a) { added[i] = a; });
    if (value_weight.data) {
      const float factor = rsqrtf(mean(partial[2], [&](int i) { return added[i] * added[i]; }) + value_eps);
      read(value_weight, [&](int i, float w) { added[i] *= w * factor; });
      read(gate, [&](int i, float g) { added[i] *= 1 - __fdividef(2, __expf(2 * g) + 1); });  // tanh
    } else {
      read(gate, [&](int i, float g) { added[i] *= g; });
    }
#pragma unroll
    for (int i = 0; i < v.kValues; ++i) v[i] += added[i];
    v.template write<float, N>(x);
  }

  if (center) {
    const float middle = mean(partial[0], [&](int i) { return v[i]; });
#pragma unroll
    for (int i = 0; i < v.kValues; ++i) v[i] -= v.has(i / N * N) ? middle : 0;
  }
  const float factor = rsqrtf(mean(partial[1], [&](int i) { return v[i] * v[i]; }) + eps);
#pragma unroll
  for (float& each : v.item) each *= factor;
  read(weight, [&](int i, float w) { v[i] *= w; });
  read(scale, [&](int i, float a) { v[i] += v[i] * a; });
  read(shift, [&](int i, float b) { v[i] += b; });

#ifndef __HIPCC__
  if constexpr (Quantized) return quantize_row({out, scales, rotation, fp8}, v);
#endif
  v.template write<T, N>(out);
}

// P pairs of a head, starting at pair `first`: item 2i and item 2i + 1 rotate together.
template <class T, int P, bool Halves>
__device__ Pack<T, 2 * P> load_pairs(const View& v, int64_t row, int head, int first, int pairs) {
  if (!Halves && P > 1) return load<T, 2 * P>(v, row, head + 2 * first);
  const auto a = load<T, P>(v, row, head + (Halves ? first : 2 * first));
  const auto b = load<T, P>(v, row, head + (Halves ? first + pairs : 2 * first + 1));
  Pack<T, 2 * P> both;
#pragma unroll
  for (int i = 0; i < P; ++i) both.item[2 * i] = a.item[i], both.item[2 * i + 1] = b.item[i];
  return both;
}

// blockDim.x lanes share a head. Like the rows, the heads are taken from the last.
template <class T, int P, bool Halves>
__global__ void rope_kernel(View qk, View q_weight, View k_weight, View rope, int q_heads, float eps) {
  await_inputs();
  const int64_t row = block_row();
  const int index = (gridDim.y - 1 - blockIdx.y) * blockDim.y + threadIdx.y, pairs = rope.cols / 2, head = index * 2 * pairs;
  const int end = head < qk.cols ? pairs : 0;  // lanes past the last head still take part in the reduction
  const View weight = index < q_heads ? q_weight : k_weight;

  float squares = 0;
  for (int first = threadIdx.x * P; first < end; first += blockDim.x * P) {
    const auto v = load_pairs<T, P, Halves>(qk, row, head, first, pairs);
#pragma unroll
    for (int i = 0; i < 2 * P; ++i) squares += v[i] * v[i];
  }
  const float factor = rsqrtf(reduce_lanes(squares, blockDim.x, Sum{}) / (2 * pairs) + eps);

  for (int first = threadIdx.x * P; first < end; first += blockDim.x * P) {
    const auto v = load_pairs<T, P, Halves>(qk, row, head, first, pairs);
    const auto w = load_pairs<float, P, Halves>(weight, 0, 0, first, pairs);
    const auto turn = load_pairs<float, P, false>(rope, row, 0, first, pairs);
    const auto rotated = [&](int i) {
      const int a = i & ~1, b = i | 1;
      const float x = v[a] * w[a], y = v[b] * w[b];
      return factor * (i == a ? x * turn[a] - y * turn[b] : y * turn[a] + x * turn[b]);
    };
    if (!Halves && P > 1) {
      store<T, 2 * P>(qk, row, head + 2 * first, rotated);
    } else {
      store<T, P>(qk, row, head + (Halves ? first : 2 * first), [&](int i) { return rotated(2 * i); });
      store<T, P>(qk, row, head + (Halves ? first + pairs : 2 * first + 1), [&](int i) { return rotated(2 * i + 1); });
    }
  }
}

template <class T, int N>
__global__ void softmax_kernel(View out, View x, float scale) {
  __shared__ float partial[2][kLanes];
  const int64_t row = blockIdx.x;
  float peak = -3e38f, sum = 0;
  for (int col = threadIdx.x * N; col < x.cols; col += blockDim.x * N) {
    const auto v = load<float, N>(x, row, col);
    const float old = peak;
#pragma unroll
    for (int i = 0; i < N; ++i) peak = fmaxf(peak, v[i]);
    sum *= __expf(scale * (old - peak));
#pragma unroll
    for (int i = 0; i < N; ++i) sum += __expf(scale * (v[i] - peak));
  }
  const float top = reduce_block(peak, partial[0], Max{});
  const float factor = 1 / reduce_block(sum * __expf(scale * (peak - top)), partial[1], Sum{});
  for (int col = threadIdx.x * N; col < x.cols; col += blockDim.x * N) {
    const auto v = load<float, N>(x, row, col);
    store<T, N>(out, row, col, [&](int i) { return factor * __expf(scale * (v[i] - top)); });
  }
}

}  // namespace iris
