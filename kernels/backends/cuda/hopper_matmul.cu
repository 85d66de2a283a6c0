// `x @ weight.T` on Hopper, from bf16, int8 or FP8 to bf16, with all that follows it: scales, bias, LoRAs and activation.
//
// Each of a block's `Groups` multiplies 64 tokens by `Width` rows of the weight, which for SwiGLU are half gate and half
// up. It rounds the sums to bf16, as a matmul on its own would. Two groups have the registers to park those, and write
// them while the matrix units are already on their next task. One of three writes at once, while the others multiply.
#include "hopper.cuh"
#include "mma.cuh"

namespace iris::hopper {

constexpr int kBand = 9;  // pairs of token tiles that stay in the second-level cache while the weight passes by

struct Task {
  int row, col;  // in tiles
  bool shares_weight;
};

// The blocks of a pair take neighbouring token tiles. An odd last tile goes to both, with neighbouring columns.
struct Tasks {
  int rows, cols;  // in tiles
  __device__ int count() const { return rows / 2 * cols + rows % 2 * ((cols + 1) / 2); }
  __device__ Task operator[](int index) const {
    const int pairs = rows / 2, first = min(index / (kBand * cols), max(pairs - 1, 0) / kBand) * kBand;
    const int height = min(kBand, pairs - first), odd = first + height == pairs ? rows % 2 : 0;
    const int i = (index - first * cols) % (2 * height + odd) - odd, col = (index - first * cols) / (2 * height + odd) * 2;
    if (i < 0) return {rows - 1, col + rank(), false};
    return {2 * (first + i % height) + rank(), col + i / height, true};
  }
};

// What a group's sums are multiplied by, and what is added to them.
template <int Width>
struct Factors {
  float4 cols[Width / 2];  // for two neighbours: their scales, then their biases
  float rows[64];
};

// In the background. Past the end of the values, or without any, it writes a zero.
__device__ inline void copy_value(float& target, const View& v, int index) {
  const bool present = index < v.rows * v.cols;
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(mma::shared_address(&target)),
               "l"(static_cast<float*>(v.data) + (present ? index : 0)), "r"(4 * present) : "memory");
}

// With no branch, around which the compiler would not overlap the work on several stores.
__device__ inline void store_if(bool wanted, Pair* target, uint2 four) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.v2.b32 [%0], {%1, %2}; }"
               ::"l"(target), "r"(four.x), "r"(four.y), "r"(int(wanted)));
}

// `hidden @ up.T` is what the LoRAs add, and `ranks` its inner width. `lead` is copied in front of `out`.
template <class Input, int Groups, int Width, int Epilogue>
__global__ __cluster_dims__(2) __launch_bounds__((Groups + 1) * kGroup, 1) void matmul_kernel(
    const __grid_constant__ TileMap x, const __grid_constant__ TileMap weight, const __grid_constant__ TileMap hidden,
    const __grid_constant__ TileMap up, View out, View lead, View x_scales, View weight_scales, View bias, Tasks tasks,
    int steps, int ranks) {
  constexpr bool kGated = Epilogue == WITH_SWIGLU;
  constexpr int kTokens = 64 * Groups, kTokenTile = kTokens * kLine;
  constexpr int kHalf = Width / 2, kCols = kGated ? kHalf : Width, kBytes = kTokenTile + Width * kLine;
  constexpr int kTurns = Groups == 2 ? kHalf / 16 : 0;  // in which a task's results are written
  static_assert(Groups == 2 || !kGated);
  constexpr bool kScaled = sizeof(Input) == 1;
  __shared__ Factors<Width> factors[Groups][2];  // of each group, for even and odd tasks
  Ring<(196 << 10) / kBytes, kBytes, Groups> ring;
  uint32_t n = 0;
  const auto weight_row = [&](int col, int half) { return col * kCols + half * (kGated ? int(out.cols) : kHalf); };

  const auto fetch = [&] {
    for (int index = first_task(); index < tasks.count(); index += task_step()) {
      const Task task = tasks[index];
      for (int step = 0; (step - steps) * kWidth < ranks; ++step, ++n) {
        const bool own = step < steps;
        const int start = own ? step * kLine / int(sizeof(Input)) : (step - steps) * kWidth;
        ring.claim(n);
        ring.fetch(n, 0, own ? x : hidden, task.row * kTokens, start, false);
        for (int half = 0; half < 2; ++half) {
          const int offset = kTokenTile + half * kHalf * kLine;
          if (half == rank() || !task.shares_weight)
            ring.fetch(n, offset, own ? weight : up, weight_row(task.col, half), start, task.shares_weight);
        }
      }
    }
  };
  const auto compute = [&] {
    uint32_t sums[Width / 2];
    Pair parked[Width / 4] = {};
    int row = out.rows, col = 0;  // of what is parked
    const int own = group(), count = tasks.count();

    const auto start = [&](auto input, int add, int quarters = 4) {
      const uint32_t tile = ring.take(n++);
      begin_batch();
#pragma unroll
      for (int k = 0; k < quarters; ++k)
        multiply(input, sums, operand(tile + own * 64 * kLine) + 2 * k, operand(tile + kTokenTile) + 2 * k, add || k);
      end_batch();
    };
    const auto finish = [&] { finish_batches<0>(), pin(sums), ring.release(n - 1); };
    // 16 columns, which for SwiGLU have their factors four pairs on. Neighbouring lanes trade a pair, so that each
    // stores four columns and four lanes fill a whole sector.
    const auto write = [&](const Pair* piece, int first) {
      const auto result = [&](int i) {
        const float2 v = from_pair(piece[i]), times = from_pair(piece[kGated ? i + 4 : i]);
        if (kGated) return to_pair(silu(v.x) * times.x, silu(v.y) * times.y);
        return Epilogue == WITH_GELU ? to_pair(activated(GELU_TANH, v.x), activated(GELU_TANH, v.y)) : piece[i];
      };
      const bool odd = threadIdx.x % 2;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const Pair left = result(r), right = result(2 + r), traded = __shfl_xor_sync(~0u, odd ? left : right, 1);
        const bool inside = row + 8 * r < int(out.rows) && first < int(out.cols);
        store_if(inside, &pair_at(out, row + 8 * r, first), {odd ? traded : left, odd ? right : traded});
      }
    };
    // A piece of each half. They are picked without a branch, so that every turn runs the same few instructions.
    const auto write_turn = [&](int turn) {
      Pair pieces[8];
#pragma unroll
      for (int i = 0; i < Width / 4; ++i) {
        const int piece = i % (Width / 8) / 4;
        Pair& picked = pieces[i / (Width / 8) * 4 + i % 4];
        picked = piece == 0 || piece == turn ? parked[i] : picked;
      }
      write(pieces, col + 16 * turn);
      if (!kGated) write(pieces + 4, col + kHalf + 16 * turn);
    };

    for (int index = first_task(), parity = 0;; index += task_step(), parity ^= 1) {
      const int busy = index < count ? steps : 0, thread = threadIdx.x % kGroup;
      if (busy) start(Input{}, false);
      asm volatile("" : "+r"(index));  // what follows belongs after that start
      const Task task = tasks[min(index, count - 1)];
      Factors<Width>& own_factors = factors[own][parity];
      if (busy && (kScaled || bias.data)) {
        for (int i = thread; i < Width; i += kGroup) {
          float* const target = &own_factors.cols[i / 2].x + i % 2;
          const int source = weight_row(task.col, i / kHalf) + i % kHalf;
          if (kScaled) copy_value(target[0], weight_scales, source);
          if (bias.data) copy_value(target[2], bias, source);
          else target[2] = 0;
        }
        if (kScaled && thread < 64) copy_value(own_factors.rows[thread], x_scales, task.row * kTokens + 64 * own + thread);
        mma::end_copies();
      }
#pragma unroll 1
      for (int step = 0; step < max(busy, 2 * kTurns); ++step) {
        if (step && step < busy) start(Input{}, true), finish_batches<1>(), ring.release(n - 2);
        if (step < 2 * kTurns && step % 2 == own) write_turn(step / 2);  // the groups write in turn
      }
      if (kScaled || bias.data) {
        mma::finish_copies<0>();
        asm volatile("bar.sync %0, 128;" ::"r"(1 + own) : "memory");
      }
      finish_batches<0>(), pin(sums);
      if (!busy) break;
      ring.release(n - 1);
      if (kScaled || bias.data) {
        const float by_row[2] = {own_factors.rows[own_row() % 64], own_factors.rows[own_row() % 64 + 8]};
#pragma unroll
        for (int i = 0; i < Width / 2; ++i) {
          const float4 by_col = own_factors.cols[i / 4 * 4 + own_col() / 2];
          const float sum = value_of(Input{}, sums[i]), offset = i % 2 ? by_col.w : by_col.z;
          sums[i] = __float_as_uint(kScaled ? sum * by_row[i / 2 % 2] * (i % 2 ? by_col.y : by_col.x) + offset : sum + offset);
        }
        pin(sums);
      }
#pragma unroll 1
      for (int left = ranks; left > kWidth / 2; left -= kWidth) start(BFloat16{}, true), finish();
      if (const int last = ranks % kWidth; last && last <= kWidth / 2) start(BFloat16{}, true, 2), finish();  // half a tile
      row = task.row * kTokens + own_row(), col = task.col * kCols + threadIdx.x % 2 * 8 + threadIdx.x % 4 / 2 * 4;
#pragma unroll
      for (int i = 0; i < Width / 4; ++i) {
        parked[i] = to_pair(__uint_as_float(sums[2 * i]), __uint_as_float(sums[2 * i + 1]));
        if (kTurns == 0 && i % 4 == 3) write(parked + i - 3, col + i / 4 * 16);
      }
    }
  };
  ring.run(fetch, compute, [&](int thread, int threads) {
    const int packs = lead.cols / 8;
    for (int i = thread; i < lead.rows * packs; i += threads)
      at<BFloat16, 8>(out, i / packs, i % packs * 8 - lead.cols) = load<BFloat16, 8>(lead, i / packs, i % packs * 8);
  });
}

}  // namespace iris::hopper
