// An MLP's first matmul with SwiGLU in its epilogue, on Hopper, so that gate and up never reach memory.
//
// A block multiplies 128 tokens by 128 rows of each half of the weight. It rounds the sums to bf16, as a matmul on its
// own would, and works them off while the matrix units are already on its next task.
#include "hopper.cuh"

namespace iris::hopper {

constexpr int kSide = 128, kTile = kSide * kLine;
constexpr int kPieces = 8;  // of the epilogue; the groups write one in turn after each of a task's first steps
constexpr int kBand = 9;    // pairs of token tiles that stay in the second-level cache while the weight passes by
using Tiles = Ring<4, 3 * kTile>;

struct Task {
  int row, col;
  bool shares_weight;
};

// The blocks of a pair take neighbouring token tiles. An odd last tile goes to both, with neighbouring columns.
struct Tasks {
  int rows, cols;  // in tiles; cols is even
  __device__ int count() const { return rows * cols / 2; }
  __device__ Task operator[](int index) const {
    const int pairs = rows / 2, first = min(index / (kBand * cols), max(pairs - 1, 0) / kBand) * kBand;
    const int height = min(kBand, pairs - first), period = 2 * height + (first + height == pairs ? rows % 2 : 0);
    const int i = (index - first * cols) % period, col = (index - first * cols) / period * 2;
    if (i == 2 * height) return {(rows - 1) * kSide, (col + rank()) * kSide, false};
    return {(2 * (first + i % height) + rank()) * kSide, (col + i / height) * kSide, true};
  }
};

__global__ __cluster_dims__(2) __launch_bounds__(kBlock, 1) void gated_kernel(
    const __grid_constant__ TileMap x, const __grid_constant__ TileMap weight, View out, View lead, Tasks tasks,
    int steps) {
  Tiles ring;
  uint32_t n = 0;
  const auto fetch = [&] {
    for (int index = first_task(); index < tasks.count(); index += task_step()) {
      const Task task = tasks[index];
      for (int step = 0; step < steps; ++step, ++n) {
        ring.claim(n);
        ring.fetch(n, 0, x, task.row, step * kWidth, false);
        for (int half = 0; half < 2; ++half) {
          if (half == rank() || !task.shares_weight)
            ring.fetch(n, (1 + half) * kTile, weight, half * out.cols + task.col, step * kWidth, task.shares_weight);
        }
      }
    }
  };
  const auto compute = [&] {
    float sums[128];
    Pair parked[64];
    int row = out.rows, col = 0;  // of what is parked
    const int own = group();

    const auto advance = [&](int step) {
      const uint32_t tile = ring.take(n);
      begin_batch();
#pragma unroll
      for (int k = 0; k < 4; ++k)
        multiply(sums, operand(tile + own * kTile / 2) + 2 * k, operand(tile + kTile) + 2 * k, step || k);
      end_batch();
      finish_batches<1>();
      if (step) ring.release(n - 1);
      ++n;
    };
    const auto write = [&](int piece) {
#pragma unroll
      for (int i = 4 * piece; i < 4 * piece + 4; ++i) {
        const float2 gate = from_pair(parked[i]), up = from_pair(parked[32 + i]);
        const Pair y = to_pair(silu(gate.x) * up.x, silu(gate.y) * up.y);
        if (row + i % 2 * 8 < out.rows) pair_at(out, row + i % 2 * 8, col + i / 2 * 8) = y;
      }
    };

    for (int index = first_task(); index < tasks.count(); index += task_step()) {
      int step = 0;
      if (own) advance(step++);  // so that the groups write in turn
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        if (piece) advance(step++);
        advance(step++);
        write(piece);
      }
#pragma unroll 1
      while (step < steps) advance(step++);
      const Task task = tasks[index];
      row = task.row + own_row(), col = task.col + own_col();
      finish_batches<0>();
      pin(sums);
      ring.release(n - 1);
#pragma unroll
      for (int i = 0; i < 64; ++i) parked[i] = to_pair(sums[2 * i], sums[2 * i + 1]);
    }
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) write(piece);
  };
  ring.run(fetch, compute, [&](int thread, int threads) {
    const int packs = lead.cols / 8;
    for (int i = thread; i < lead.rows * packs; i += threads)
      at<BFloat16, 8>(out, i / packs, i % packs * 8 - lead.cols) = load<BFloat16, 8>(lead, i / packs, i % packs * 8);
  });
}

}  // namespace iris::hopper
