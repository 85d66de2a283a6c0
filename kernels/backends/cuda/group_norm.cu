// Channels-last GroupNorm. A thread keeps to the same channels and strides down the pixels.
#include "common.cuh"

namespace iris {

// Sums are taken about one of the group's own values, so that a large mean doesn't cancel the variance.
template <class T>
__device__ float origin(const View& x, int channel, int group_size) {
  return load<T, 1>(x, 0, channel / group_size * group_size)[0];
}

template <class T, int N>
__global__ void channel_sums_kernel(View scratch, View x, int group_size) {
  __shared__ float shared[2 * N][kThreads];
  const int col = tile_col(N), thread = threadIdx.y * blockDim.x + threadIdx.x;
  float about[N], sums[2 * N] = {};
  if (col < x.cols) {
#pragma unroll
    for (int i = 0; i < N; ++i) about[i] = origin<T>(x, col + i, group_size);
#pragma unroll 4
    for (int64_t row = tile_row(); row < x.rows; row += int64_t(gridDim.x) * blockDim.y) {
      const auto v = load<T, N>(x, row, col);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float d = v[i] - about[i];
        sums[2 * i] += d, sums[2 * i + 1] += d * d;
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * N; ++i) shared[i][thread] = sums[i];
  __syncthreads();
  for (int i = threadIdx.y; i < 2 * N && col < x.cols; i += blockDim.y) {
    float total = 0;
    for (int y = 0; y < blockDim.y; ++y) total += shared[i][y * blockDim.x + threadIdx.x];
    at<float, 1>(scratch, blockIdx.x, 2 * col + i).item[0] = total;
  }
}

template <class T>
__global__ void group_totals_kernel(View stats, View x, View prior, View scratch, int group_size) {
  __shared__ float partial[2][kLanes];
  const int group = blockIdx.x;
  float sum = 0, squares = 0;
  for (int i = threadIdx.x; i < scratch.rows * group_size; i += blockDim.x) {
    const auto v = load<float, 2>(scratch, i / group_size, 2 * (group * group_size + i % group_size));
    sum += v[0], squares += v[1];
  }
  sum = reduce_block(sum, partial[0], Sum{});
  squares = reduce_block(squares, partial[1], Sum{});
  if (threadIdx.x == 0) {
    pool_stats(at<float, 1>(stats, group, 0).item, prior.data ? at<float, 1>(prior, group, 0).item : nullptr,
               double(x.rows) * group_size, origin<T>(x, group * group_size, group_size), sum, squares);
  }
}

constexpr int kPixels = 4;  // per thread

// The block works out each of its channels' factor and offset once, while its pixels are on their way.
template <class T, int N>
__global__ void __launch_bounds__(kThreads, 4)
    group_norm_kernel(View out, View x, View stats, View weight, View bias, int group_size, float eps, bool activate) {
  __shared__ float2 affine[N][kTileWidth];
  const int col = tile_col(N);
  const int64_t first = int64_t(blockIdx.x) * blockDim.y * kPixels + threadIdx.y;
  Pack<T, N> v[kPixels];
#pragma unroll
  for (int p = 0; p < kPixels; ++p)
    if (col < x.cols && first + p * blockDim.y < x.rows) v[p] = load<T, N>(x, first + p * blockDim.y, col);

  for (int i = threadIdx.y; i < N && col < x.cols; i += blockDim.y) {
    const int group = (col + i) / group_size;
    const float factor = load<float, 1>(weight, 0, col + i)[0] * rsqrtf(load<float, 1>(stats, group, 2)[0] + eps);
    affine[i][threadIdx.x] = {factor, load<float, 1>(bias, 0, col + i)[0] - factor * load<float, 1>(stats, group, 1)[0]};
  }
  __syncthreads();
#pragma unroll
  for (int p = 0; p < kPixels; ++p) {
    if (col >= x.cols || first + p * blockDim.y >= x.rows) break;
    store<T, N>(out, first + p * blockDim.y, col, [&](int i) {
      const float y = v[p][i] * affine[i][threadIdx.x].x + affine[i][threadIdx.x].y;
      return activate ? silu(y) : y;
    });
  }
}

}  // namespace iris
