// `x @ weight.T` in int8 on sm_75 and later, with all that follows it: scales, bias, LoRAs and activation.
//
// A block multiplies 128 tokens by `Width` rows of the weight, and each of its warps 64 by 64. The weight's rows lie in
// shared memory in such an order that a lane ends up with eight neighbouring results, which it stores at once.
#include "mma.cuh"

namespace iris::mma {

constexpr int kTokens = 128, kLine = 64;  // a tile's rows have so many bytes
constexpr int kBand = 8;                  // token tiles that stay in the second-level cache while the weight passes by

// Of 16 bytes in a tile. They are shuffled within each row, so that eight rows' fall in different banks.
__device__ inline uint32_t place(int row, int chunk) { return row * kLine + (chunk ^ row / (128 / kLine) % (kLine / 16)) * 16; }

// d += a @ b.T for 8 columns of 16 bits. d holds the bits of floats, and the layouts are those of `multiply`.
__device__ inline void multiply_halves(int (&d)[4], uint32_t a0, uint32_t a1, uint32_t b, bool bf16) {
#define IRIS_MMA(types)                                                                                           \
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32." types ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
               : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]) : "r"(a0), "r"(a1), "r"(b))
  if (!bf16) IRIS_MMA("f16.f16");
#if __CUDA_ARCH__ >= 800
  else IRIS_MMA("bf16.bf16");
#endif
#undef IRIS_MMA
}

// `hidden @ up.T` is what the LoRAs add, if there are any. The first `skipped` tiles of tokens are another launch's.
template <int Width, int Stages>
__global__ __launch_bounds__(Width, 1) void int8_matmul_kernel(View out, View x, View x_scales, View weight,
                                                                View weight_scales, View bias, View hidden, View up,
                                                                int epilogue, int skipped) {
  constexpr int kBytes = (kTokens + Width) * kLine, kChunks = kLine / 16, kPass = Width / kChunks;  // rows copied at once
  constexpr int kCopies = (kTokens + Width) / kPass, kSlices = kLine / 32;
  extern __shared__ uint4 tile_storage[];
  const uint32_t tiles = shared_address(tile_storage);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, rows = out.rows, cols = out.cols;
  const bool gated = epilogue == WITH_SWIGLU;

  const int span = gated ? Width / 2 : Width, across = (cols + span - 1) / span, down = gridDim.x / across;
  const int band = blockIdx.x / (kBand * across) * kBand, height = min(kBand, down - band);
  const int first_row = (skipped + band + (blockIdx.x - band * across) % height) * kTokens;
  const int first_col = (blockIdx.x - band * across) / height * span;
  const auto out_col = [&](int group) { return first_col + (gated ? group / 2 : group) * 32; };  // of 32 of a tile's rows
  const auto weight_row = [&](int row) {
    const int col = min(out_col(row / 32) + row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2, cols - 1);
    return col + (gated && row / 32 % 2 ? cols : 0);
  };

  const int chunk = threadIdx.x % kChunks, steps = (x.cols + kLine - 1) / kLine;
  const char* sources[kCopies];
#pragma unroll
  for (int i = 0; i < kCopies; ++i) {
    const int row = i * kPass + threadIdx.x / kChunks;
    const View& side = i < kTokens / kPass ? x : weight;
    const int source = i < kTokens / kPass ? min(first_row + row, rows - 1) : weight_row(row - kTokens);
    sources[i] = static_cast<const char*>(side.data) + source * side.stride + 16 * chunk;
  }
  const auto target = [&](int stage, int i) { return tiles + stage * kBytes + i * kPass * kLine + place(threadIdx.x / kChunks, chunk); };
  const auto present = [&](int step) { return step * kLine + 16 * chunk < int(x.cols); };
#if __CUDA_ARCH__ >= 800
  const auto fetch = [&](int step, int stage) {
    const bool there = present(step);
#pragma unroll
    for (int i = 0; i < kCopies; ++i) copy_16(target(stage, i), sources[i] + step * kLine, there);
    end_copies();
  };
  const auto land = [&](int) { finish_copies<Stages - 2>(); };
#else
  static_assert(Stages == 2, "without background copies, one tile waits in registers");
  uint4 coming[kCopies];
  const auto fetch = [&](int step, int) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) coming[i] = present(step) ? __ldg(reinterpret_cast<const uint4*>(sources[i] + step * kLine)) : uint4{};
  };
  const auto land = [&](int stage) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) tile_storage[(target(stage, i) - tiles) / 16] = coming[i];
  };
#endif

  int sums[4][8][4] = {};
  uint32_t a[2][4][4], b[2][4][4];
  const int warp_row = warp % 2 * 64, warp_col = warp / 2 * 64;
  const auto load_slice = [&](int stage, int slice) {
    const uint32_t tokens = tiles + stage * kBytes + place(warp_row + lane % 16, 2 * slice + lane / 16);
    const uint32_t weights = tiles + stage * kBytes + place(kTokens + warp_col + lane / 16 * 8 + lane % 8, 2 * slice + lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      load_matrices(a[slice % 2][i], tokens + 16 * i * kLine);
      load_matrices(b[slice % 2][i], weights + 16 * i * kLine);
    }
  };
#pragma unroll
  for (int stage = 0; stage < Stages - 1; ++stage) fetch(stage, stage);
  land(0);
  __syncthreads();
  load_slice(0, 0);
#pragma unroll 1
  for (int step = 0, stage = 0; step < steps; ++step) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      if (slice == kSlices - 1) {
        stage = stage == Stages - 1 ? 0 : stage + 1;
        land(stage);
        __syncthreads();
      }
      load_slice(stage, (slice + 1) % kSlices);
      if (slice == 0) fetch(step + Stages - 1, stage ? stage - 1 : Stages - 1);
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int m = i / 8, n = m % 2 ? 7 - i % 8 : i % 8;  // back and forth, so that each shares an operand with the last
        multiply(sums[m][n], a[slice % 2][m], b[slice % 2][n / 2][n % 2 * 2], b[slice % 2][n / 2][n % 2 * 2 + 1]);
      }
    }
  }
  finish_copies<0>();

  const auto token = [&](int i) { return first_row + warp_row + 8 * i + lane / 4; };  // sums[i / 2][][i % 2 * 2] and the next
  float by_row[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) by_row[i] = load<float, 1>(x_scales, min(token(i), rows - 1), 0)[0];
#pragma unroll
  for (int j = 0; j < 16; ++j) {
    const int row = weight_row(warp_col + j / 2 * 8 + lane % 4 * 2 + j % 2);
    const float by_col = load<float, 1>(weight_scales, row, 0)[0], offset = load_or<float, 1>(bias, 0, row, 0)[0];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      int& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
      sum = __float_as_int(sum * by_row[i] * by_col + offset);
    }
  }

  const auto add_loras = [&](bool bf16) {
#pragma unroll 1
    for (int col = lane % 4 * 8; col < hidden.cols; col += 32) {  // any order of the columns serves, if both sides share it
      Pack<uint32_t, 4> left[8];
      const auto words = [&](const View& v, int row) { return reinterpret_cast<Pack<uint32_t, 4>&>(at<uint16_t, 8>(v, row, col)); };
#pragma unroll
      for (int i = 0; i < 8; ++i) left[i] = words(hidden, min(token(i), rows - 1));
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const auto right = words(up, weight_row(warp_col + 8 * n + lane / 4));
#pragma unroll
        for (int i = 0; i < 16; ++i)
          multiply_halves(sums[i % 4][n], left[i % 4 * 2].item[i / 4], left[i % 4 * 2 + 1].item[i / 4], right.item[i / 4], bf16);
      }
    }
  };
  if (hidden.type == Type::BF16) add_loras(true);
  else add_loras(false);

  const auto sum = [&](int i, int group, int j) -> int& { return sums[i / 2][4 * group + j / 2][i % 2 * 2 + j % 2]; };
  const auto value = [&](int i, int group, int j) { return __int_as_float(sum(i, group, j)); };
  if (gated) {
#pragma unroll
    for (int i = 0; i < 64; ++i) sum(i / 8, 0, i % 8) = __float_as_int(silu(value(i / 8, 0, i % 8)) * value(i / 8, 1, i % 8));
  } else if (epilogue == WITH_GELU) {
#pragma unroll
    for (int i = 0; i < 128; ++i) sum(i / 16, i / 8 % 2, i % 8) = __float_as_int(activated(GELU_TANH, value(i / 16, i / 8 % 2, i % 8)));
  }
  const auto write = [&](auto type) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int group = i % 2, col = out_col(warp_col / 32 + group) + lane % 4 * 8;
      if (token(i / 2) < rows && col < cols && !(gated && group))
        store<decltype(type), 8>(out, token(i / 2), col, [&](int j) { return value(i / 2, group, j); });
    }
  };
  if (out.type == Type::BF16) write(BFloat16{});
  else if (out.type == Type::F16) write(Half{});
  else write(0.0f);
}

}  // namespace iris::mma
