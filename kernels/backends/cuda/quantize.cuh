// A row of values to 8 bits and a scale: FP8, or int8 after the rotation of kernels/quant/quantize.py. Not for HIP.
#pragma once
#include "held.cuh"

namespace iris {

struct Target {
  View out, scales;
  int rotation;
  bool fp8;
};

// Of magnitudes. Unlike fmaxf it keeps a NaN, which must reach the row's scale, since int8 has none.
struct Larger {
  static constexpr float kNeutral = 0;
  __device__ float operator()(float a, float b) const {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return __uint_as_float(max(__float_as_uint(a), __float_as_uint(b)));
#endif
  }
};

// The matrix of order 4 gives half the sum of four values, less each of them, in reverse order. The larger ones apply it
// to each base-4 digit of the column's number. Nothing is moved for the reversing: the caller reverses the whole group.
template <int Digit, int LaneBits>
__device__ void rotate(Held<LaneBits>& v) {
  constexpr int kOwn = 4 >> count_bits(LaneBits >> 2 * Digit & 3);  // of the four values. Other lanes have the rest
  constexpr int kLanesApart = 1 << count_bits(LaneBits % (1 << 2 * Digit)), kApart = (1 << 2 * Digit) / kLanesApart;
#pragma unroll
  for (int set = 0; set < v.kValues / kOwn; ++set) {
    const int first = set / kApart * kApart * kOwn + set % kApart;
    float sum = v[first];
#pragma unroll
    for (int i = 1; i < kOwn; ++i) sum += v[first + i * kApart];
#pragma unroll
    for (int lanes = 1; lanes * kOwn < 4; lanes *= 2) sum += exchange(sum, lanes * kLanesApart);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) v[first + i * kApart] = 0.5f * sum - v[first + i * kApart];
  }
}

// Writes this block's row. Past its end, v holds zeros.
template <int LaneBits>
__device__ void quantize_row(const Target& target, Held<LaneBits>& v) {
  constexpr int N = LaneBits & -LaneBits;  // neighbours that a lane holds
  __shared__ float partial[kLanes];
  if (target.rotation >= 16) rotate<0>(v), rotate<1>(v);
  if (target.rotation >= 64) rotate<2>(v);
  if (target.rotation >= 256) rotate<3>(v);
  float peak = 0;
#pragma unroll
  for (float each : v.item) peak = Larger{}(peak, fabsf(each));
  const float scale = Larger{}(reduce_block(peak, partial, Larger{}) / (target.fp8 ? 448 : 127), 1e-30f), factor = 1 / scale;
  if (threadIdx.x == 0) at<float, 1>(target.scales, block_row(), 0).item[0] = scale;

  const auto write = [&](auto two) {  // two(pack, i) has the bytes of a pack's values i and i + 1
#pragma unroll
    for (int pack = 0; pack < v.kValues; pack += N) {
      Pack<uint32_t, N / 4> words;
#pragma unroll
      for (int i = 0; i < N; i += 4) words.item[i / 4] = __byte_perm(two(pack, i), two(pack, i + 2), 0x5410);
      const int col = (v.first + v.offset(pack)) ^ max(target.rotation - N, 0);
      if (v.has(pack)) reinterpret_cast<decltype(words)&>(at<uint8_t, N>(target.out, block_row(), col)) = words;
    }
  };
  const auto bytes = [&](int first, int second) {  // the addition rounds into the lowest bits
    return __byte_perm(__float_as_uint(v[first] * factor + 0x1.8p23f), __float_as_uint(v[second] * factor + 0x1.8p23f), 0x40);
  };
  if (target.fp8) write([&](int pack, int i) { return to_fp8(v[pack + i] * factor, v[pack + i + 1] * factor); });
  else if (target.rotation) write([&](int pack, int i) { return bytes(pack + N - 1 - i, pack + N - 2 - i); });
  else write([&](int pack, int i) { return bytes(pack + i, pack + i + 1); });
}

}  // namespace iris
