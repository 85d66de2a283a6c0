// Attention on Hopper, in bf16, for heads of 128. Unlike cuDNN's, it compiles nothing for a new shape.
//
// A block keeps 128 queries of one head in registers, and takes keys and values in tiles. A group's softmax of one tile
// overlaps its product with the tile before, and the other group's products.
#ifdef IRIS_HOPPER
#include <cmath>

#include "hopper.cuh"

namespace iris::hopper {
namespace {

constexpr int kHead = 128, kQueries = 128, kKeys = 144;
constexpr int kHalf = kKeys * kLine;  // a tile is two of the copy engine's, side by side
constexpr float kScale = 0.12751743f;  // log2(e) / sqrt(kHead)
constexpr float kSlack = 8;            // weights may reach 2^8 before a row's sums are scaled down
using Tiles = Ring<6, 2 * kHalf>;

__device__ float power_of_two(float v) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(v));
  return v;
}

// The running softmax of a thread's two rows.
struct Softmax {
  float origin[2] = {-INFINITY, -INFINITY}, total[2] = {}, decay[2];

  // Turns scores into weights. Returns whether what has been summed so far must be multiplied by `decay`.
  __device__ bool weigh(float (&scores)[kKeys / 2]) {
    float peak[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) peak[i / 2 % 2] = fmaxf(peak[i / 2 % 2], scores[i]);
    const bool moved = __any_sync(~0u, fmaxf(peak[0] * kScale - origin[0], peak[1] * kScale - origin[1]) > kSlack);
    if (moved) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float top = fmaxf(origin[r], reduce_lanes(peak[r], 4, Max{}) * kScale);
        decay[r] = power_of_two(origin[r] - top), origin[r] = top, total[r] *= decay[r];
      }
    }
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      scores[i] = power_of_two(scores[i] * kScale - origin[i / 2 % 2]);
      total[i / 2 % 2] += scores[i];
    }
    return moved;
  }
};

// The groups take turns at the matrix units.
__device__ void await_turn(int own) { asm volatile("bar.sync %0, 256;" ::"r"(1 + own) : "memory"); }
__device__ void pass_turn(int own) { asm volatile("bar.arrive %0, 256;" ::"r"(2 - own) : "memory"); }

__global__ __cluster_dims__(2) __launch_bounds__(kBlock, 1) void attention_kernel(
    const __grid_constant__ CUtensorMap k, const __grid_constant__ CUtensorMap v, View out, View q, int keys,
    int per_head, int tasks) {
  const int tiles = (keys + kKeys - 1) / kKeys;
  // The blocks of a pair take neighbouring tiles of queries, and share keys and values where those are of one head.
  const auto first_col = [&](int task, int block) { return (2 * task + block) / per_head * kHead; };
  const auto first_row = [&](int task) {
    return first_col(task, rank()) < q.cols ? (2 * task + rank()) % per_head * kQueries : int(q.rows);
  };
  Tiles ring;
  uint32_t n = 0;
  const auto fetch = [&] {
    for (int task = first_task(); task < tasks; task += task_step()) {
      const int col = first_col(task, rank());
      const bool shared = col == first_col(task, 1 - rank());
      for (int item = 2 * tiles - 1; item >= 0; --item, ++n) {  // backwards, so that only the first tile needs a mask
        ring.claim(n);
        for (int half = 0; half < 2; ++half) {
          if (half == rank() || !shared)
            ring.fetch(n, half * kHalf, item % 2 ? k : v, item / 2 * kKeys, col + half * kWidth, shared);
        }
      }
    }
  };
  ring.run(fetch, [&] {
    float scores[kKeys / 2], sums[kHead / 2];
    uint32_t queries[kHead / 4], weights[kKeys / 4];
    const int own = group();

    const auto read_queries = [&](int task) {
      if (first_row(task) >= q.rows) return;
#pragma unroll
      for (int i = 0; i < kHead / 4; ++i) {
        const int row = min(first_row(task) + own_row() + i % 2 * 8, int(q.rows) - 1);
        const Pair& first = pair_at(q, row, first_col(task, rank()) + own_col());
        queries[i] = __ldg(reinterpret_cast<const uint32_t*>(&first) + i / 2 * 4);
      }
    };
    const auto score = [&](uint32_t tile) {
      begin_batch();
#pragma unroll
      for (int i = 0; i < kHead / 16; ++i)
        multiply(scores, queries + 4 * i, operand(tile + i / 4 * kHalf) + i % 4 * 2, i);
      end_batch();
    };
    const auto sum = [&](uint32_t tile) {
      begin_batch();
#pragma unroll
      for (int i = 0; i < kKeys / 16; ++i) multiply(sums, weights + 4 * i, operand(tile, kHalf) + i * kLine, true);
      end_batch();
    };
    const auto narrow = [&] {
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i)
        reinterpret_cast<Pair&>(weights[i]) = __floats2bfloat162_rn(scores[2 * i], scores[2 * i + 1]);
    };

    if (own) pass_turn(own);
    read_queries(first_task());
    for (int task = first_task(); task < tasks; task += task_step()) {
      if (first_row(task) + own * kQueries / 2 >= q.rows) {  // no rows for this group, but the others wait for it
        for (int item = 0; item < 2 * tiles; ++item, ++n) {
          ring.take(n), ring.release(n);
          if (item % 2 == 0) await_turn(own), pass_turn(own);
        }
        read_queries(task + task_step());
        continue;
      }
      Softmax softmax;
      await_turn(own);
      score(ring.take(n));
      pass_turn(own);
#pragma unroll
      for (float& each : sums) each = 0;
      finish_batches<0>(), pin(scores), ring.release(n);
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i)
        if (i / 4 * 8 + i % 2 >= keys - (tiles - 1) * kKeys - own_col()) scores[i] = -INFINITY;
      softmax.weigh(scores);
      narrow();
#pragma unroll 1
      for (int tile = 1; tile < tiles; ++tile, n += 2) {
        const uint32_t values = ring.take(n + 1), next = ring.take(n + 2);
        pin(sums);
        await_turn(own);
        score(next);
        sum(values);
        pass_turn(own);
        finish_batches<1>(), pin(scores), ring.release(n + 2);
        const bool moved = softmax.weigh(scores);
        pin(scores), finish_batches<0>(), pin(sums), ring.release(n + 1);
        if (moved) {
#pragma unroll
          for (int i = 0; i < kHead / 2; ++i) sums[i] *= softmax.decay[i / 2 % 2];
        }
        narrow();
      }
      read_queries(task + task_step());
      pin(sums);
      sum(ring.take(n + 1));
      finish_batches<0>(), pin(sums), ring.release(n + 1);
      n += 2;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float factor = 1 / reduce_lanes(softmax.total[r], 4, Sum{});
        const int row = first_row(task) + own_row() + 8 * r, col = first_col(task, rank()) + own_col();
#pragma unroll
        for (int i = 2 * r; i < kHead / 2; i += 4) {
          const Pair y = __floats2bfloat162_rn(sums[i] * factor, sums[i + 1] * factor);
          if (row < out.rows) pair_at(out, row, col + i / 4 * 8) = y;
        }
      }
    }
    if (!own) await_turn(own);
  });
}

}  // namespace

void attention(View out, View q, View k, View v, Stream stream) {
  const int per_head = ceil_div(q.rows, kQueries), tasks = ceil_div(per_head * (q.cols / kHead), 2);
  launch<attention_kernel, Tiles>(tasks, stream, tiles_of(k, kKeys), tiles_of(v, kKeys), out, q, int(k.rows),
                                  per_head, tasks);
}

}  // namespace iris::hopper
#endif
