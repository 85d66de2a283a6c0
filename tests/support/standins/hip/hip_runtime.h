// Enough of HIP for a C++ compiler to build the hipified kernels, with AMD's meaning of a shuffle.
#pragma once
#include <math.h>
#include <string.h>

#include <functional>
#include <tuple>

#include "../lanes.h"

#define __global__
#define __device__
#define __host__
#define __launch_bounds__(...)
#define __shared__ thread_local  // a block's threads are coroutines of one thread
#define warpSize lanes::width()

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
using hip_bfloat16 = lanes::BFloat;
using __half = _Float16;

inline dim3 gridDim, blockDim, blockIdx;
#define threadIdx dim3(lanes::self() % blockDim.x, lanes::self() / blockDim.x)

inline void __syncthreads() { lanes::barrier(); }

// A lane whose partner lies beyond its own segment of `width` lanes reads itself.
inline float __shfl_xor(float value, int mask, int width = warpSize) {
  const int lane = lanes::self() % warpSize, partner = lane ^ mask;
  const float* all = lanes::gather(value);
  return partner >= ((lane + width) & ~(width - 1)) ? value : all[partner % warpSize];
}

#define __expf expf
inline float __fdividef(float a, float b) { return a / b; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float rsqrtf(float v) { return 1 / sqrtf(v); }
inline int __clz(unsigned v) { return v ? __builtin_clz(v) : 32; }

using hipStream_t = void*;
enum hipError_t { hipSuccess };
inline const char* hipGetErrorString(hipError_t) { return ""; }

// The extension's table holds these in place of the kernels' addresses.
using Entry = std::function<void(void**)>;
template <class... Arguments>
const void* entry(void (*kernel)(Arguments...)) {
  return new Entry([kernel](void** pointers) {
    std::apply(kernel, std::tuple<Arguments...>{*static_cast<Arguments*>(*pointers++)...});
  });
}

inline hipError_t hipLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t, hipStream_t) {
  gridDim = grid, blockDim = block;
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y)
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x)
      lanes::run(block.x * block.y, [&] { (*static_cast<const Entry*>(kernel))(arguments); });
  return hipSuccess;
}
