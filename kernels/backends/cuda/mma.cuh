// The warp-wide int8 matrix instruction and the copies that feed it, for sm_75 and later. Not for HIP.
//
// Lane 4 * g + t of a warp holds these parts of d += a @ b.T, where a word is four neighbouring bytes of a row:
//   a, 16 rows of 32 bytes   a[i]: row g + 8 * (i % 2), from byte 16 * (i / 2) + 4 * t
//   b, 8 rows of 32 bytes    b[i]: row g, from byte 16 * i + 4 * t
//   d, 16 rows of 8 sums     d[i]: row g + 8 * (i / 2), column 2 * t + i % 2
#pragma once
#include "common.cuh"

namespace iris {

// What follows a matmul. With SwiGLU, the weight's rows are the gate's and then as many others.
enum { PLAIN, WITH_GELU, WITH_SWIGLU };

}  // namespace iris

namespace iris::mma {

// d = a @ b.T + c. The bytes of b are signed, and those of a too unless `Unsigned`.
template <bool Unsigned = false>
__device__ void multiply(int (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, const int (&c)[4]) {
#if __CUDA_ARCH__ >= 800
#define IRIS_MMA(type)                                                                                              \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." type ".s8.s32 "                                                      \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"                                         \
      : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])                                                              \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]))
#else
#define IRIS_MMA(type)                                                                                              \
  _Pragma("unroll") for (int i = 0; i < 4; ++i)                                                                     \
    asm("mma.sync.aligned.m8n8k16.row.col.s32." type ".s8.s32 {%0, %1}, {%2}, {%3}, {%4, %5};"                      \
        : "=r"(d[i % 2 * 2]), "=r"(d[i % 2 * 2 + 1])                                                                \
        : "r"(a[i]), "r"(i < 2 ? b0 : b1), "r"(i < 2 ? c[2 * i] : d[2 * i - 4]), "r"(i < 2 ? c[2 * i + 1] : d[2 * i - 3]))
#endif
  if constexpr (Unsigned) IRIS_MMA("u8");
  else IRIS_MMA("s8");
#undef IRIS_MMA
}

// d += a @ b.T
template <bool Unsigned = false>
__device__ void multiply(int (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  multiply<Unsigned>(d, a, b0, b1, d);
}

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Four matrices of 8 rows of 16 bytes, from shared memory. Lane 8 * i + r gives the address of row r of matrix i, and
// lane 4 * g + t gets word t of its row g in words[i].
__device__ inline void load_matrices(uint32_t (&words)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
}

// Copies 16 aligned bytes to shared memory: in the background from sm_80 on, and at once before it. Unless `present`,
// it reads nothing and writes zeros.
__device__ inline void copy_16(uint32_t address, const void* source, bool present = true) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               ::"r"(address), "l"(source), "r"(present ? 16 : 0) : "memory");
#else
  const uint4 v = present ? __ldg(static_cast<const uint4*>(source)) : uint4{};
  *static_cast<uint4*>(__cvta_shared_to_generic(address)) = v;
#endif
}

// Closes the batch of this thread's copies since the last call, even an empty one.
__device__ inline void end_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but this thread's last `Left` batches. Other threads see them after a __syncthreads().
template <int Left>
__device__ void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Left) : "memory");
#endif
}

}  // namespace iris::mma
