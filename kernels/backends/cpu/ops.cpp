// The fused ops on the CPU. Each widens a row to f32 in the first-level cache, works on it in loops that the compiler
// vectorises, and narrows it again. Rows are shared out over torch's own threads.
#include "ops.h"

#include <torch/csrc/stable/ops.h>
#include <torch/headeronly/util/Half.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <vector>

#include "formats.h"

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

#define SIMD _Pragma("omp simd")

namespace iris {
namespace {

using Half = torch::headeronly::Half;
using Row = std::vector<float>;

template <class T>
T* row_of(const View& v, int64_t row) {
  return static_cast<T*>(v.data) + row * v.stride;
}

// One argument's rows, as f32. An absent argument reads as a constant.
class Reader {
 public:
  Reader(View v, int64_t cols, float absent = 0) : v_(v), buffer_(cols, absent) {}

  const float* operator[](int64_t row) {
    float* out = buffer_.data();
    const int64_t n = v_.cols;
    if (!v_.data) return out;
    if (v_.type == Type::F32) return row_of<float>(v_, row);
    if (v_.type == Type::F16) {
      std::copy_n(row_of<Half>(v_, row), n, out);
    } else {
      const uint16_t* in = row_of<uint16_t>(v_, row);
      SIMD for (int64_t i = 0; i < n; ++i) out[i] = std::bit_cast<float>(uint32_t(in[i]) << 16);
    }
    return out;
  }

 private:
  View v_;
  Row buffer_;
};

void write(const View& v, int64_t row, const Row& values) {
  const float* in = values.data();
  const int64_t n = v.cols;
  if (v.type == Type::F32) {
    std::copy_n(in, n, row_of<float>(v, row));
  } else if (v.type == Type::F16) {
    std::copy_n(in, n, row_of<Half>(v, row));
  } else {
    uint16_t* out = row_of<uint16_t>(v, row);
    int64_t done = 0;
#ifdef __AVX512BF16__
    for (; done + 32 <= n; done += 32)
      _mm512_storeu_si512(out + done, __m512i(_mm512_cvtne2ps_pbh(_mm512_loadu_ps(in + done + 16), _mm512_loadu_ps(in + done))));
#endif
    SIMD for (int64_t i = done; i < n; ++i) {
      const uint32_t bits = std::bit_cast<uint32_t>(in[i]), nearest = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
      out[i] = (bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : nearest;
    }
  }
}

// exp(-v) is 2^k times a Taylor series on |r| <= ln(2) / 2, since libm's exp doesn't vectorise. A NaN stays one.
inline float silu(float v) {
  float t = -v < 87.0f ? -v : 87.0f;
  t = t > -87.0f ? t : -87.0f;
  const int k = int(t * 1.44269504f + 127.5f) - 127;
  const float r = t - k * 0.693359375f + k * 2.12194440e-4f;
  const float series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
  return v / (1 + series * std::bit_cast<float>((k + 127) << 23));
}

// The lanes are summed as a tree: the compiler's own reduction adds them one by one, which is most of a head's time.
float mean_square(const float* x, int64_t n, float about) {
  float sums[16] = {};
  for (int64_t start = 0; start + 16 <= n; start += 16) {
    SIMD for (int i = 0; i < 16; ++i) sums[i] += (x[start + i] - about) * (x[start + i] - about);
  }
  SIMD for (int i = 0; i < 8; ++i) sums[i] += sums[i + 8];
  SIMD for (int i = 0; i < 4; ++i) sums[i] += sums[i + 4];
  float sum = (sums[0] + sums[2]) + (sums[1] + sums[3]);
  for (int64_t i = n - n % 16; i < n; ++i) sum += (x[i] - about) * (x[i] - about);
  return sum / n;
}

// One pass of the Hadamard transform, within runs of 2 * Half values. A constant distance becomes one shuffle.
template <int Half>
void butterflies(float* x, int64_t n) {
  for (int64_t start = 0; start < n; start += 2 * Half) {
    for (int i = 0; i < Half; ++i) {
      const float a = x[start + i], b = x[start + Half + i];
      x[start + i] = a + b, x[start + Half + i] = a - b;
    }
  }
}

// In place, within runs of `run` values, which is a power of two up to 256.
template <int Half = 1>
void hadamard(float* x, int64_t n, int run) {
  if (Half >= run) return;
  butterflies<Half>(x, n);
  if constexpr (Half < 128) hadamard<2 * Half>(x, n, run);
}

template <class F>
void over_rows(const View& v, const F& f) {
  torch::stable::parallel_for(0, v.rows, std::max<int64_t>(1, 32768 / v.cols), f);
}

}  // namespace

void combine(View out, View base, View value, View gate, View bias, float alpha, Stream) {
  const int64_t n = out.cols;
  over_rows(out, [=](int64_t begin, int64_t end) {
    Reader bases(base, n), values(value, n), gates(gate, n, 1), biases(bias, n);
    Row y(n);
    for (int64_t row = begin; row < end; ++row) {
      const float *x = bases[row], *v = values[row], *g = gates[row], *b = biases[row];
      SIMD for (int64_t i = 0; i < n; ++i) y[i] = x[i] + alpha * g[i] * v[i] + b[i];
      write(out, row, y);
    }
  });
}

void norm(View out, View, View x, Update update, View weight, View scale, View shift, float eps, bool center, Stream) {
  const int64_t n = out.cols;
  View gate = update.gate;
  Row bounded(n);
  if (update.weight.data) {
    for (int64_t i = 0; i < n; ++i)
      bounded[i] = row_of<float>(update.weight, 0)[i] * (gate.data ? std::tanh(row_of<float>(gate, 0)[i]) : 1);
    gate = {bounded.data(), 1, n};
  }
  over_rows(out, [=](int64_t begin, int64_t end) {
    Reader values(update.value, n), gates(gate, n, 1), weights(weight, n, 1), scales(scale, n), shifts(shift, n);
    Row y(n);
    for (int64_t row = begin; row < end; ++row) {
      float* v = row_of<float>(x, row);
      if (update.value.data) {
        const float *a = values[row], *g = gates[row];
        const float factor = update.weight.data ? 1 / std::sqrt(mean_square(a, n, 0) + update.eps) : 1;
        SIMD for (int64_t i = 0; i < n; ++i) v[i] += g[i] * a[i] * factor;
      }
      float mean = 0;
      if (center) {
#pragma omp simd reduction(+ : mean)
        for (int64_t i = 0; i < n; ++i) mean += v[i];
        mean /= n;
      }
      const float factor = 1 / std::sqrt(mean_square(v, n, mean) + eps);
      const float *w = weights[row], *a = scales[row], *b = shifts[row];
      SIMD for (int64_t i = 0; i < n; ++i) y[i] = (v[i] - mean) * factor * w[i] * (1 + a[i]) + b[i];
      write(out, row, y);
    }
  });
}

void head_norm_rope(View qk, View q_weight, View k_weight, View rope, int q_heads, float eps, bool halves, Stream) {
  const int64_t size = rope.cols, pairs = size / 2;
  over_rows(qk, [=](int64_t begin, int64_t end) {
    Reader rows(qk, qk.cols);
    Row y(qk.cols);
    for (int64_t row = begin; row < end; ++row) {
      const float *all = rows[row], *turn = row_of<float>(rope, row);
      for (int64_t head = 0; head < qk.cols / size; ++head) {
        const float *v = all + head * size, *w = row_of<float>(head < q_heads ? q_weight : k_weight, 0);
        const float factor = 1 / std::sqrt(mean_square(v, size, 0) + eps);
        float* out = y.data() + head * size;
        const auto rotate = [&](int64_t pair, int64_t a, int64_t b) {
          const float first = v[a] * w[a] * factor, second = v[b] * w[b] * factor;
          out[a] = first * turn[2 * pair] - second * turn[2 * pair + 1];
          out[b] = second * turn[2 * pair] + first * turn[2 * pair + 1];
        };
        if (halves) {
          SIMD for (int64_t i = 0; i < pairs; ++i) rotate(i, i, i + pairs);
        } else {
          SIMD for (int64_t i = 0; i < pairs; ++i) rotate(i, 2 * i, 2 * i + 1);
        }
      }
      write(qk, row, y);
    }
  });
}

void swiglu(View out, View gate, View up, Stream) {
  const int64_t n = out.cols;
  over_rows(out, [=](int64_t begin, int64_t end) {
    Reader gates(gate, n), ups(up, n, 1);
    Row y(n);
    for (int64_t row = begin; row < end; ++row) {
      const float *g = gates[row], *u = ups[row];
      SIMD for (int64_t i = 0; i < n; ++i) y[i] = silu(g[i]) * u[i];
      write(out, row, y);
    }
  });
}

void group_stats(View stats, View x, View prior, View scratch, Stream) {
  const int64_t n = x.cols, group_size = n / stats.rows;
  // Sums are taken about one of the group's own values, so that a large mean doesn't cancel the variance.
  Row origin(n);
  Reader first(x, n);
  const float* corner = first[0];
  for (int64_t i = 0; i < n; ++i) origin[i] = corner[i / group_size * group_size];

  torch::stable::parallel_for(0, scratch.rows, 4, [&](int64_t begin, int64_t end) {
    Reader pixels(x, n);
    for (int64_t share = begin; share < end; ++share) {
      float *sums = row_of<float>(scratch, share), *squares = sums + n;
      std::fill_n(sums, 2 * n, 0.0f);
      for (int64_t row = x.rows * share / scratch.rows; row < x.rows * (share + 1) / scratch.rows; ++row) {
        const float* v = pixels[row];
        SIMD for (int64_t i = 0; i < n; ++i) {
          const float d = v[i] - origin[i];
          sums[i] += d, squares[i] += d * d;
        }
      }
    }
  });
  for (int64_t group = 0; group < stats.rows; ++group) {
    double sum = 0, squares = 0;
    for (int64_t share = 0; share < scratch.rows; ++share) {
      const float* sums = row_of<float>(scratch, share) + group * group_size;
      for (int64_t i = 0; i < group_size; ++i) sum += sums[i], squares += sums[n + i];
    }
    pool_stats(row_of<float>(stats, group), prior.data ? row_of<float>(prior, group) : nullptr,
               double(x.rows) * group_size, origin[group * group_size], sum, squares);
  }
}

void group_norm(View out, View x, View stats, View weight, View bias, float eps, bool activate, Stream) {
  const int64_t n = x.cols;
  const float* b = row_of<float>(bias, 0);
  Row mean(n), factor(n);
  for (int64_t i = 0; i < n; ++i) {
    const float* group = row_of<float>(stats, i / (n / stats.rows));
    mean[i] = group[1], factor[i] = row_of<float>(weight, 0)[i] / std::sqrt(group[2] + eps);
  }
  over_rows(out, [&](int64_t begin, int64_t end) {
    Reader pixels(x, n);
    Row y(n);
    for (int64_t row = begin; row < end; ++row) {
      const float* v = pixels[row];
      SIMD for (int64_t i = 0; i < n; ++i) y[i] = (v[i] - mean[i]) * factor[i] + b[i];
      if (activate) {
        SIMD for (int64_t i = 0; i < n; ++i) y[i] = silu(y[i]);
      }
      write(out, row, y);
    }
  });
}

void upsample(View out, View phases, View bias, int width, Stream) {
  const int64_t n = out.cols;
  View parts = phases;  // one row for each of a pixel's four parts
  parts.cols = parts.stride = n;
  over_rows(out, [=](int64_t begin, int64_t end) {
    Reader values(parts, n), biases(bias, n);
    Row y(n);
    for (int64_t pixel = begin; pixel < end; ++pixel) {
      const int64_t row = pixel / (2 * width), col = pixel % (2 * width);
      const float *v = values[4 * ((row + 1) / 2 * (width + 1) + (col + 1) / 2) + row % 2 * 2 + col % 2], *b = biases[0];
      SIMD for (int64_t i = 0; i < n; ++i) y[i] = v[i] + b[i];
      write(out, pixel, y);
    }
  });
}

void quantize(View out, View scales, View x, View, View, Stream) {
  const int64_t n = x.cols, run = std::gcd<int64_t>(n, 256);
  over_rows(out, [=](int64_t begin, int64_t end) {
    Reader rows(x, n);
    Row y(n);
    for (int64_t row = begin; row < end; ++row) {
      std::copy_n(rows[row], n, y.data());
      // A few runs at a time, so that all the passes stay in the first-level cache.
      for (int64_t start = 0; start < n; start += 1024) hadamard(&y[start], std::min<int64_t>(1024, n - start), run);
      // Magnitudes order as their bits do, and that way a NaN wins and reaches the scale.
      int32_t peak = std::bit_cast<int32_t>(1e-20f);
      for (int64_t i = 0; i < n; ++i) peak = std::max(peak, std::bit_cast<int32_t>(y[i]) & 0x7fffffff);
      const float factor = 127 / std::bit_cast<float>(peak), *v = y.data();
      *row_of<float>(scales, row) = 1 / (factor * std::sqrt(float(run)));
      uint8_t* bytes = row_of<uint8_t>(out, row);
      SIMD for (int64_t i = 0; i < n; ++i) bytes[i] = int32_t(v[i] * factor + 128.5f);
    }
  });
}

void dequantize(View out, View data, View scales, View run_scales, int format, Stream) {
  with_format(format, [&](auto f) {
    constexpr int F = decltype(f)::value;
    over_rows(out, [=](int64_t begin, int64_t end) {
      Row y(out.cols);
      for (int64_t row = begin; row < end; ++row) {
        const float scale = scales.data ? *row_of<float>(scales, row) : 1;
        for (int col = 0; col < out.cols; col += 16) {
          float run[16];  // apart from y, so that the compiler knows that the bytes aren't being written
          const float factor = F == NVFP4 ? scale * from_e4m3(row_of<uint8_t>(run_scales, row)[col / 16]) : scale;
          decode<F, 16>(row_of<const uint8_t>(data, row), col, factor, run);
          std::copy_n(run, 16, y.data() + col);
        }
        write(out, row, y);
      }
    });
  });
}

}  // namespace iris
