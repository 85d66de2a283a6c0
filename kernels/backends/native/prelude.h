// The little that the kernels need of the standard library, which NVRTC lacks and zig would have to build.
#pragma once

#ifdef __CUDACC_RTC__
using int8_t = signed char;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;
#define IRIS_NAN __int_as_float(0x7fc00000)
#else
#include <stdint.h>
#define IRIS_NAN __builtin_nanf("")
#endif

#if defined(__CUDACC__) || defined(__HIPCC__)
#define IRIS_INLINE __device__ inline
#else
#define IRIS_INLINE inline __attribute__((always_inline))
#endif
