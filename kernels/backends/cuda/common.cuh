// What the kernels share: wide loads and stores, reductions, launch shapes and dispatch on type.
// Lanes cooperate in groups of at most 32 through `exchange` alone, so the width of the hardware's warp never matters.
#pragma once
#include <algorithm>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "ops.h"
#include "platform.cuh"

namespace iris {

constexpr int kThreads = 256, kTileWidth = 128;

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};
struct Max {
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
  v = partial[0];
  for (int i = 1; i < blockDim.x / kLanes; ++i) v = op(v, partial[i]);
  return v;
}

__device__ inline float silu(float v) { return __fdividef(v, 1.0f + __expf(-v)); }

// N neighbouring elements, moved in accesses of up to 16 bytes.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T item[N];
  __device__ float operator[](int i) const { return float(item[i]); }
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

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline int power_of_two(int64_t at_least, int cap) {
  int n = 1;
  while (n < at_least && n < cap) n *= 2;
  return n;
}

// One thread a pack: threadIdx.x runs along a row and threadIdx.y down the rows.
struct Tiles {
  dim3 grid, block;
  Tiles(View v, int pack, int rows_per_thread = 1) {
    const int packs = v.cols / pack, across = power_of_two(packs, kTileWidth);
    block = dim3(across, kThreads / across);
    grid = dim3(ceil_div(v.rows, block.y * rows_per_thread), ceil_div(packs, across));
  }
};
__device__ inline int64_t tile_row() { return int64_t(blockIdx.x) * blockDim.y + threadIdx.y; }
__device__ inline int tile_col(int pack) { return (blockIdx.y * blockDim.x + threadIdx.x) * pack; }

// One block a row.
inline int row_threads(View v, int pack) {
  return std::min<int64_t>(512, ceil_div(v.cols / pack, kLanes) * kLanes);
}

template <class F>
void with_type(Type type, F f) {
  if (type == Type::F32) f(float{});
  if (type == Type::BF16 || type == Type::Byte) f(BFloat16{});  // FP8 is made from bf16
  if (type == Type::F16) f(__half{});
}

inline void check_launch() {
  const cudaError_t error = cudaGetLastError();
  if (error != cudaSuccess) throw std::runtime_error(std::string("iris kernel: ") + cudaGetErrorString(error));
}

// Calls launch(T{}, N): T is the first view's type, and N is 8 where every view can move in packs of 8, or else 1.
template <class F>
void dispatch(std::initializer_list<View> views, Stream stream, F launch) {
  const bool wide = std::all_of(views.begin(), views.end(), [](const View& v) {
    return reinterpret_cast<uintptr_t>(v.data) % 16 == 0 && v.cols % 8 == 0 && v.stride % 8 == 0;
  });
  with_type(views.begin()->type, [&](auto t) {
    if (wide) launch(t, std::integral_constant<int, 8>{}, static_cast<cudaStream_t>(stream));
    else launch(t, std::integral_constant<int, 1>{}, static_cast<cudaStream_t>(stream));
  });
  check_launch();
}

}  // namespace iris
