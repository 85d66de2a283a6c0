// How a block holds a row in its threads' registers. Each run of 256 columns is shared among a few neighbouring lanes.
#pragma once
#include "common.cuh"

namespace iris {

constexpr int kRun = 256;

__device__ constexpr int count_bits(int mask) { return mask ? mask % 2 + count_bits(mask / 2) : 0; }

// The low bits of `value`, moved to the places of the mask's.
template <int Mask>
__device__ constexpr int spread_bits(int value) {
  int spread = 0;
#pragma unroll
  for (int bit = 0, taken = 0; bit < 8; ++bit) {
    if (Mask >> bit & 1) spread |= (value >> taken++ & 1) << bit;
  }
  return spread;
}

// `LaneBits` are the bits of a column's number that choose a lane of its run. The others choose among that lane's values.
template <int LaneBits>
struct Held {
  static constexpr int kSharing = 1 << count_bits(LaneBits), kValues = kRun / kSharing;
  const int first = threadIdx.x / kSharing * kRun + spread_bits<LaneBits>(threadIdx.x), cols;
  float item[kValues];

  __device__ explicit Held(int width) : cols(width) {}
  __device__ float& operator[](int i) { return item[i]; }
  __device__ static constexpr int offset(int i) { return spread_bits<~LaneBits>(i); }
  __device__ bool has(int i) const { return first < cols - offset(i); }

  // Calls take(i, value) with each of this thread's values of the block's row, which are zero past its end.
  template <class T, int N, class Take>
  __device__ void read(const View& source, Take take) const {
    const T* const start = at<T, 1>(source, block_row(), first).item;
#pragma unroll
    for (int i = 0; i < kValues; i += N) {
      Pack<T, N> pack = {};
      if (has(i)) pack = *reinterpret_cast<const Pack<T, N>*>(start + offset(i));
#pragma unroll
      for (int j = 0; j < N; ++j) take(i + j, pack[j]);
    }
  }

  template <class T, int N>
  __device__ void write(const View& target) const {
    T* const start = at<T, 1>(target, block_row(), first).item;
#pragma unroll
    for (int i = 0; i < kValues; i += N) {
      Pack<T, N> pack;
#pragma unroll
      for (int j = 0; j < N; ++j) pack.item[j] = T(item[i + j]);
      if (has(i)) *reinterpret_cast<Pack<T, N>*>(start + offset(i)) = pack;
    }
  }
};

}  // namespace iris
