// What the C++ and CUDA kernels share: a matrix as Python passes it, and the pooling of statistics.
#pragma once
#include "prelude.h"

namespace iris {

enum class Type { F32, BF16, F16, Byte };

// A matrix with strided rows. An absent argument has no data; a single row has stride 0, so it broadcasts.
struct View {
  void* data = nullptr;
  int64_t rows = 0, cols = 0, stride = 0;
  Type type = Type::F32;
};

// Writes (count, mean, variance) from sums taken about `origin`, pooled with `prior` if there is one.
IRIS_INLINE void pool_stats(float* stats, const float* prior, double count, double origin, double sum, double squares) {
  double mean = sum / count, variance = squares / count - mean * mean;
  if (variance < 0) variance = 0;
  mean += origin;
  if (prior) {
    const double share = count / (count + prior[0]), step = mean - prior[1];
    variance = prior[2] + share * (variance - prior[2]) + share * (1 - share) * step * step;
    mean = prior[1] + share * step;
    count += prior[0];
  }
  stats[0] = float(count), stats[1] = float(mean), stats[2] = float(variance);
}

}  // namespace iris
