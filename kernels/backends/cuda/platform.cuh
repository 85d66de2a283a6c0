// All that differs between CUDA and HIP, beyond the names that torch's hipify changes.
#pragma once
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

#ifdef __HIPCC__
#include <hip/hip_bfloat16.h>
#else
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#endif

namespace iris {

constexpr int kLanes = 32;  // that cooperate: on AMD a whole wave of 32, or half a wave of 64

#ifdef __HIPCC__
using BFloat16 = hip_bfloat16;  // unlike __hip_bfloat16, it converts to and from float in every release

__device__ inline float exchange(float v, int distance) { return __shfl_xor(v, distance, kLanes); }

// The hip backend refuses FP8, whose formats differ between AMD's generations.
__device__ inline uint8_t to_fp8(float) { __builtin_trap(); }
__device__ inline uint16_t to_fp8(float2) { __builtin_trap(); }
#else
using BFloat16 = __nv_bfloat16;

__device__ inline float exchange(float v, int distance) { return __shfl_xor_sync(0xffffffffu, v, distance, kLanes); }

__device__ inline uint8_t to_fp8(float v) { return __nv_cvt_float_to_fp8(v, __NV_SATFINITE, __NV_E4M3); }
__device__ inline uint16_t to_fp8(float2 v) { return __nv_cvt_float2_to_fp8x2(v, __NV_SATFINITE, __NV_E4M3); }
#endif

}  // namespace iris
