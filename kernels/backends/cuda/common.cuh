// What the kernels share: wide loads and stores, and reductions. library.py checks their arguments and launches them.
// Lanes cooperate in groups of at most 32 through `exchange` alone, so the width of the hardware's warp never matters.
#pragma once
#include "platform.cuh"
#include "activations.h"
#include "view.h"

namespace iris {

constexpr int kThreads = 256, kTileWidth = 128;

struct Sum {
  static constexpr float kNeutral = 0;
  __device__ float operator()(float a, float b) const { return a + b; }
};
struct Max {
  static constexpr float kNeutral = -3.402823466e38f;
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

template <class Op>
__device__ float reduce_lanes(float v, int lanes, Op op) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) v = op(v, exchange(v, distance));
  return v;
}

// Every thread of a one-dimensional block gets the result. Each call in a kernel needs its own `partial`.
template <class Op>
__device__ float reduce_block(float v, float (&partial)[kLanes], Op op) {
  v = reduce_lanes(v, kLanes, op);
  if (threadIdx.x % kLanes == 0) partial[threadIdx.x / kLanes] = v;
  __syncthreads();
  const int lane = threadIdx.x % kLanes;
  return reduce_lanes(lane * kLanes < blockDim.x ? partial[lane] : Op::kNeutral, kLanes, op);
}

// The function is an `Activation`. A constant one leaves no branch.
__device__ inline float activated(int function, float v) {
  return __fdividef(activation_numerator(function, v), 1.0f + __expf(-activation_logit(function, v)));
}

__device__ inline float silu(float v) { return activated(SILU, v); }

template <class T, int N>
__device__ float widen(const T (&items)[N], int i) {
  return float(items[i]);
}

// Either half of a word takes one instruction this way, where the compiler would spend two on the upper one.
template <int N>
__device__ float widen(const BFloat16 (&items)[N], int i) {
  if constexpr (N == 1) return float(items[0]);
  uint32_t word;
  memcpy(&word, items + i / 2 * 2, sizeof word);
  return __uint_as_float(i % 2 ? word & 0xffff0000 : word << 16);
}

// N neighbouring elements, moved in accesses of up to 16 bytes.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T item[N];
  __device__ float operator[](int i) const { return widen(item, i); }
};

template <class T, int N>
__device__ Pack<T, N>& at(const View& v, int64_t row, int col) {
  return *reinterpret_cast<Pack<T, N>*>(static_cast<T*>(v.data) + row * v.stride + col);
}

template <class T, int N>
__device__ Pack<T, N> load(const View& v, int64_t row, int col) {
  return at<T, N>(v, row, col);
}

template <class T, int N>
__device__ Pack<T, N> load_or(const View& v, int64_t row, int col, float absent) {
  if (v.data) return load<T, N>(v, row, col);
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack.item[i] = T(absent);
  return pack;
}

// Stores value(0) to value(N - 1).
template <class T, int N, class F>
__device__ void store(const View& v, int64_t row, int col, F value) {
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack.item[i] = T(value(i));
  at<T, N>(v, row, col) = pack;
}

// One block a row, the last first: the matmul before ended there, so those rows are still in the cache.
__device__ inline int64_t block_row() { return gridDim.x - 1 - blockIdx.x; }

// One thread a pack: threadIdx.x runs along a row and threadIdx.y down the rows.
__device__ inline int64_t tile_row() { return int64_t(blockIdx.x) * blockDim.y + threadIdx.y; }
__device__ inline int tile_col(int pack) { return (blockIdx.y * blockDim.x + threadIdx.x) * pack; }

}  // namespace iris
