// What our kernels for Hopper's matrix units share: the matrix instructions, and a ring of tiles that feeds them.
//
// Blocks work in pairs and stay for the whole launch. Each has up to three groups of 128 threads that multiply, and one
// thread that orders tiles from the copy engine. A tile that both blocks need is read once and lands in both.
#pragma once
#include "common.cuh"

namespace iris::hopper {

constexpr int kGroup = 128;
constexpr int kWidth = 64, kLine = 2 * kWidth;  // a row of a tile, in bf16 and in bytes. 8 rows are swizzled together.

// How the copy engine cuts a matrix into tiles, as the driver encodes it. What lies past the edges reads as zeros.
struct alignas(64) TileMap {
  uint64_t opaque[16];
};

__device__ inline int rank() { return blockIdx.x % 2; }
__device__ inline int first_task() { return blockIdx.x / 2; }
__device__ inline int task_step() { return gridDim.x / 2; }
__device__ inline int group() { return __shfl_sync(~0u, threadIdx.x / kGroup, 0); }  // so that it is known to be uniform

// Of a block's rows of results, a thread holds this row and the one 8 below it; of every 8 columns, this and the
// next. Its sum i is in the lower row if i & 2, and in column i / 4 * 8 + own_col() + i % 2.
__device__ inline int own_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }
__device__ inline int own_col() { return threadIdx.x % 4 * 2; }

// Two bf16 values in a word, the first one low.
using Pair = uint32_t;
__device__ inline Pair to_pair(float first, float second) {
  Pair pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}
__device__ inline float2 from_pair(Pair pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)}; }
__device__ inline Pair& pair_at(const View& v, int row, int col) {
  return reinterpret_cast<Pair&>(at<BFloat16, 2>(v, row, col));
}

// Item n of a launch goes through slot n % Slots. A slot is refilled once all multiplying warps of the pair let go.
// A launch gives it Slots * Bytes of shared memory, and 1024 more for alignment.
template <int Slots, int Bytes, int Groups = 2>
class Ring {
 public:
  // Runs the roles. Several multiplying groups take most of the last one's registers. Its other warps call `help`, with
  // their thread's number among all such, and how many there are.
  template <class Fetch, class Multiply, class Help>
  __device__ void run(Fetch fetch, Multiply multiply, Help help) {
    extern __shared__ uint8_t tile_storage[];
    __shared__ uint64_t barriers[2 * Slots];
    tiles_ = (__cvta_generic_to_shared(tile_storage) + 1023) & ~1023, barriers_ = __cvta_generic_to_shared(barriers);
    if (threadIdx.x == 0) {
      for (int i = 0; i < Slots; ++i)
        asm volatile("mbarrier.init.shared.b64 [%0], 1; mbarrier.init.shared.b64 [%1], %2;"
                     ::"r"(full(i)), "r"(empty(i)), "n"(8 * Groups));
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    meet();
    await_inputs();
    if (group() == Groups) {
      if (Groups > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Groups == 2 ? 40 : 56));
      const int helper = threadIdx.x - Groups * kGroup - 32, helpers = kGroup - 32;
      if (threadIdx.x == Groups * kGroup) fetch();
      if (helper >= 0) help(blockIdx.x * helpers + helper, gridDim.x * helpers);
    } else {
      if (Groups > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Groups == 2 ? 232 : 152));
      multiply();
    }
    meet();  // the other block may still be signalling to this one
  }

  __device__ void claim(uint32_t n) const {
    await(empty(n), (n / Slots + 1) % 2);
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full(n)), "n"(Bytes) : "memory");
  }

  __device__ void fetch(uint32_t n, int offset, const TileMap& map, int row, int col, bool for_both) const {
#define IRIS_FETCH(how, ...)                                                                      \
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes" how \
               ::"r"(slot(n) + offset), "l"(&map), "r"(col), "r"(row), "r"(full(n)), "h"(uint16_t(3)) : "memory")
    if (for_both) IRIS_FETCH(".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;");
    else IRIS_FETCH(" [%0], [%1, {%2, %3}], [%4];");
  }

  // The item's address, once it is whole.
  __device__ uint32_t take(uint32_t n) const { return await(full(n), n / Slots % 2), slot(n); }

  __device__ void release(uint32_t n, bool held = true) const {
    asm volatile("{ .reg .b32 a; .reg .pred p; setp.lt.u32 p, %1, %2; mapa.shared::cluster.u32 a, %0, %1;"
                 "@p mbarrier.arrive.shared::cluster.b64 _, [a]; }"
                 ::"r"(empty(n)), "r"(threadIdx.x % 32), "r"(2 * held) : "memory");
  }

 private:
  __device__ uint32_t slot(uint32_t n) const { return tiles_ + n % Slots * Bytes; }
  __device__ uint32_t full(uint32_t n) const { return barriers_ + n % Slots * 16; }
  __device__ uint32_t empty(uint32_t n) const { return full(n) + 8; }
  __device__ static void meet() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
  __device__ static void await(uint32_t barrier, uint32_t phase) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }"
                 ::"r"(barrier), "r"(phase) : "memory");
  }

  uint32_t tiles_, barriers_;
};

// A tile as an operand. Adding 1 moves it on by 16 bytes. A transposed one continues in a tile `apart` bytes on.
__device__ inline uint64_t operand(uint32_t address, uint32_t apart = 16) {
  return 1ull << 62 | 1024ull / 16 << 32 | apart / 16 << 16 | (address & 0x3ffff) / 16;
}

// Matmuls run in the background, in batches.
__device__ inline void begin_batch() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void end_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the last `Left` batches.
template <int Left>
__device__ void finish_batches() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Left) : "memory");
}

// Keeps the compiler from moving any use of these sums across this point.
template <int N>
__device__ void pin(float (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}
template <int N>
__device__ void pin(uint32_t (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(sums[i])::"memory");
}

#define IRIS_8(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define IRIS_32(c, i) IRIS_8(c, i), IRIS_8(c, i + 8), IRIS_8(c, i + 16), IRIS_8(c, i + 24)
#define IRIS_TEN(n) "%" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, %" #n "5, %" #n "6, %" #n "7, %" #n "8, %" #n "9, "
#define IRIS_MULTIPLY(form, add) \
  "{ .reg .pred p; setp.ne.b32 p, " add ", 0; wgmma.mma_async.sync.aligned." form " {" IRIS_TEN() IRIS_TEN(1) IRIS_TEN(2)
#define IRIS_TO_60 IRIS_TEN(3) IRIS_TEN(4) IRIS_TEN(5)

// d (+)= a @ b.T, for 64 rows of a, `rows` of b and 32 bytes of each. d holds the bits of ints for int8, and else of floats.
#define IRIS_FORM(Input, rows, form, options, rest, add, ...)                                              \
  __device__ inline void multiply(Input, uint32_t (&d)[rows / 2], uint64_t a, uint64_t b, int adds) {      \
    asm volatile(IRIS_MULTIPLY("m64n" #rows form, add) rest ", p" options "; }"                            \
                 : __VA_ARGS__ : "l"(a), "l"(b), "r"(adds));                                               \
  }
#define IRIS_FORMS(rows, ...)                                                 \
  IRIS_FORM(BFloat16, rows, "k16.f32.bf16.bf16", ", 1, 1, 0, 0", __VA_ARGS__) \
  IRIS_FORM(Float8, rows, "k32.f32.e4m3.e4m3", ", 1, 1", __VA_ARGS__)         \
  IRIS_FORM(int8_t, rows, "k32.s32.s8.s8", "", __VA_ARGS__)
IRIS_FORMS(64, "%30, %31}, %32, %33", "%34", IRIS_32("+r", 0))
IRIS_FORMS(128, IRIS_TO_60 "%60, %61, %62, %63}, %64, %65", "%66", IRIS_32("+r", 0), IRIS_32("+r", 32))
IRIS_FORMS(192, IRIS_TO_60 IRIS_TEN(6) IRIS_TEN(7) IRIS_TEN(8) "%90, %91, %92, %93, %94, %95}, %96, %97", "%98",
           IRIS_32("+r", 0), IRIS_32("+r", 32), IRIS_32("+r", 64))
IRIS_FORMS(256, IRIS_TO_60 IRIS_TEN(6) IRIS_TEN(7) IRIS_TEN(8) IRIS_TEN(9) IRIS_TEN(10) IRIS_TEN(11)
           "%120, %121, %122, %123, %124, %125, %126, %127}, %128, %129", "%130",
           IRIS_32("+r", 0), IRIS_32("+r", 32), IRIS_32("+r", 64), IRIS_32("+r", 96))

__device__ inline float value_of(int8_t, uint32_t sum) { return int(sum); }
template <class Input>
__device__ float value_of(Input, uint32_t sum) {
  return __uint_as_float(sum);
}

// d (+)= a @ b.T, for 144 rows of b and 16 columns of bf16, with a in four registers that are laid out like pairs of sums.
__device__ inline void multiply(float (&d)[72], const uint32_t* a, uint64_t b, int add) {
  asm volatile(IRIS_MULTIPLY("m64n144k16.f32.bf16.bf16", "%77") IRIS_TO_60 IRIS_TEN(6)
               "%70, %71}, {%72, %73, %74, %75}, %76, p, 1, 1, 0; }"
               : IRIS_32("+f", 0), IRIS_32("+f", 32), IRIS_8("+f", 64)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add));
}

// d (+)= a @ b, for 16 rows and 128 columns of b.
__device__ inline void multiply(float (&d)[64], const uint32_t* a, uint64_t b, int add) {
  asm volatile(IRIS_MULTIPLY("m64n128k16.f32.bf16.bf16", "%69") IRIS_TO_60
               "%60, %61, %62, %63}, {%64, %65, %66, %67}, %68, p, 1, 1, 1; }"
               : IRIS_32("+f", 0), IRIS_32("+f", 32) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add));
}

}  // namespace iris::hopper
