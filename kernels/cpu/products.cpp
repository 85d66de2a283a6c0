// Products and attention for processors with AVX-512's bf16 and int8 dot products.
//
// One micro-kernel serves all three. Tokens are packed into panels of 64 lanes, and the other operand is broadcast from
// its own row-major memory, so weights are used straight from their mapped files. A word is two bf16 or four bytes.
#ifdef IRIS_PRODUCTS
#include <immintrin.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <memory>
#include <vector>

#include "ops.h"

namespace iris {
namespace {

constexpr int kLanes = 64, kRows = 6;  // 24 accumulators
constexpr int kBlock = 384;            // rows, or keys, that take a panel in turn while it is in the cache
constexpr int kDepth = 1536;           // words of a panel that fit the second-level cache with room to spare

struct Line {
  __m512 part[4];  // one word for each token of a panel
};
using Lines = std::unique_ptr<Line[]>;

Lines lines(int64_t count) { return Lines(new Line[count]); }
int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
__mmask16 first(int64_t count) { return (1u << std::clamp<int64_t>(count, 0, 16)) - 1; }

// A matrix as words.
struct Words {
  const int32_t* data;
  int64_t rows, cols, stride;
  Words part(int64_t row, int64_t count, int64_t col, int64_t width) const {
    return {data + row * stride + col, std::min(count, rows - row), std::min(width, cols - col), stride};
  }
};

Words words(const View& v) {
  const int per_word = v.type == Type::Byte ? 4 : 2;
  return {static_cast<const int32_t*>(v.data), v.rows, v.cols / per_word, v.stride / per_word};
}

void transpose(__m512 (&v)[16]) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
#pragma GCC unroll 4
  for (int pass = 0; pass < 4; ++pass) {  // four perfect shuffles
    __m512 next[16];
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      next[2 * i] = _mm512_permutex2var_ps(v[i], low, v[i + 8]);
      next[2 * i + 1] = _mm512_permutex2var_ps(v[i], high, v[i + 8]);
    }
    std::copy_n(next, 16, v);
  }
}

// Up to 64 rows become lanes. Missing rows repeat the last one.
void pack(Words x, Line* panel, int32_t flip = 0) {
  for (int j = 0; j < 4; ++j) {
    for (int64_t col = 0; col < x.cols; col += 16) {
      __m512 v[16];
      for (int i = 0; i < 16; ++i) {
        const int32_t* row = x.data + std::min<int64_t>(16 * j + i, x.rows - 1) * x.stride;
        v[i] = __m512(_mm512_maskz_loadu_epi32(first(x.cols - col), row + col) ^ _mm512_set1_epi32(flip));
      }
      transpose(v);
      for (int i = 0; i < std::min<int64_t>(16, x.cols - col); ++i) panel[col + i].part[j] = v[i];
    }
  }
}

// The inverse: lane t of value(i, j) goes to row `row` + 16j + t and column `col` + i.
template <class F>
void unpack(const View& out, int64_t row, int64_t col, int64_t count, F value) {
  for (int j = 0; j < 4; ++j) {
    for (int64_t start = 0; start < count; start += 16) {
      __m512 v[16];
      for (int i = 0; i < 16; ++i) v[i] = value(std::min(start + i, count - 1), j);
      transpose(v);
      for (int t = 0; t < std::min<int64_t>(16, out.rows - row - 16 * j); ++t) {
        const int64_t at = (row + 16 * j + t) * out.stride + col + start;
        if (out.type == Type::F32) {
          _mm512_mask_storeu_ps(static_cast<float*>(out.data) + at, first(count - start), v[t]);
        } else {
          const __m256i narrow = __m256i(_mm512_cvtneps_pbh(v[t]));
          _mm256_mask_storeu_epi16(static_cast<uint16_t*>(out.data) + at, first(count - start), narrow);
        }
      }
    }
  }
}

// sums[r] (+)= row r of `a` times the panel. `sums` has room for a whole number of groups of kRows.
template <bool Bytes>
void multiply(Words a, const Line* panel, Line* sums, bool accumulate) {
  for (int64_t start = 0; start < a.rows; start += kRows, sums += kRows) {
    const int32_t* rows[kRows];
    __m512 sum[kRows][4];
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      rows[r] = a.data + std::min(start + r, a.rows - 1) * a.stride;
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) sum[r][j] = accumulate ? sums[r].part[j] : _mm512_setzero_ps();
    }
    const char* ahead = reinterpret_cast<const char*>(rows[0]);
    for (int64_t k = 0; k < a.cols; ++k) {
      // The next group's rows, one cache line at a time.
      _mm_prefetch(ahead + 4 * ((kRows + std::min<int64_t>(k & 7, kRows - 1)) * a.stride + (k & ~7)), _MM_HINT_T1);
#pragma GCC unroll 6
      for (int r = 0; r < kRows; ++r) {
        const __m512i word = _mm512_set1_epi32(rows[r][k]);
#pragma GCC unroll 4
        for (int j = 0; j < 4; ++j) {
          const __m512 lanes = panel[k].part[j];
          if constexpr (Bytes) sum[r][j] = __m512(_mm512_dpbusd_epi32(__m512i(sum[r][j]), word, __m512i(lanes)));
          else sum[r][j] = _mm512_dpbf16_ps(sum[r][j], __m512bh(word), __m512bh(lanes));
        }
      }
    }
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) sums[r].part[j] = sum[r][j];
    }
  }
}

// 2^v for v <= 0, to 1e-4: the results are rounded to bf16 anyway.
__m512 power_of_two(__m512 v) {
  v = _mm512_max_ps(_mm512_set1_ps(-150), v);
  const __m512 whole = _mm512_roundscale_ps(v, _MM_FROUND_TO_NEAREST_INT), r = (v - whole) * 0.69314718f;
  return _mm512_scalef_ps(1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f)))), whole);
}

__m512 silu(__m512 v) {
  const __m512 small = power_of_two(_mm512_abs_ps(v) * -1.44269504f);
  return (v < 0 ? v * small : v) / (1 + small);
}

template <bool Bytes>
void product(View out, Factor tokens, Factor weight, Factor up) {
  // Bytes are stored plus 128. The tokens are made signed; the weights' offset is taken out by a row of zeros.
  const Words x = words(tokens.values);
  const Factor factors[] = {weight, up};
  const int parts = up.values.data ? 2 : 1, width = kBlock / parts;
  const int64_t panels = ceil_div(x.rows, kLanes), blocks = ceil_div(out.cols, width);
  const Lines packed = lines(panels * x.cols), offsets = lines(panels * kRows);
  const std::vector<int32_t> zeros(Bytes ? x.cols : 0, 0x80808080);
  torch::stable::parallel_for(0, panels, 1, [&](int64_t begin, int64_t end) {
    for (int64_t p = begin; p < end; ++p) {
      pack(x.part(p * kLanes, kLanes, 0, x.cols), &packed[p * x.cols], Bytes ? 0x80808080 : 0);
      if (Bytes) multiply<true>({zeros.data(), 1, x.cols, 0}, &packed[p * x.cols], &offsets[p * kRows], false);
    }
  });
  std::atomic<int64_t> next = 0;  // threads take tasks as they come free, since cores are seldom equally fast
  torch::stable::parallel_for(0, blocks * panels, 1, [&](int64_t, int64_t) {
    const Lines sums = lines(kBlock);
    for (int64_t task; (task = next++) < blocks * panels;) {
      const int64_t col = task / panels * width, p = task % panels, row = p * kLanes;
      for (int64_t k = 0; k < x.cols; k += kDepth) {
        for (int part = 0; part < parts; ++part) {
          const Words w = words(factors[part].values).part(col, width, k, kDepth);
          multiply<Bytes>(w, &packed[p * x.cols + k], &sums[part * width], k > 0);
        }
      }
      const auto value = [&](int part, int64_t i, int j) {
        const __m512 sum = sums[part * width + i].part[j];
        if constexpr (!Bytes) return sum;
        const __m512i exact = _mm512_sub_epi32(__m512i(sum), __m512i(offsets[p * kRows].part[j]));
        const __m512 scales = _mm512_maskz_loadu_ps(first(x.rows - row - 16 * j), tokens.scales + row + 16 * j);
        return _mm512_cvtepi32_ps(exact) * scales * factors[part].scales[col + i];
      };
      unpack(out, row, col, std::min<int64_t>(width, out.cols - col),
             [&](int64_t i, int j) { return parts == 1 ? value(0, i, j) : silu(value(0, i, j)) * value(1, i, j); });
    }
  });
}

// Row i of `to` becomes column col + i of the values, for 16 columns. It has whole runs of 32 keys, ending in zeros.
void transpose_values(const View& values, int64_t col, int32_t* to, int64_t stride) {
  const auto read = [&](int64_t key) {
    const uint16_t* from = static_cast<uint16_t*>(values.data) + key * values.stride + col;
    return _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(key < values.rows ? first(values.cols - col) : 0, from));
  };
  for (int64_t key = 0; key < values.rows; key += 32) {
    __m512 v[16];
    for (int i = 0; i < 16; ++i) v[i] = __m512(read(key + 2 * i) | _mm512_slli_epi32(read(key + 2 * i + 1), 16));
    transpose(v);
    for (int i = 0; i < 16; ++i) _mm512_storeu_ps(to + i * stride + key / 2, v[i]);
  }
}

// Turns a block of scores into packed weights, and rescales what has been summed so far to the new peaks.
void soften(Line* scores, int64_t keys, float scale, Line& peak, Line& total, Line* sums, int64_t size, Line* weights) {
  for (int j = 0; j < 4; ++j) {
    __m512 top = peak.part[j];
    for (int64_t i = 0; i < keys; ++i) top = _mm512_max_ps(top, scores[i].part[j]);
    const __m512 decay = power_of_two((peak.part[j] - top) * scale);
    __m512 sum = total.part[j] * decay;
    for (int64_t i = 0; i < size; ++i) sums[i].part[j] *= decay;
    for (int64_t i = 0; i < keys; i += 2) {
      const __m512 a = power_of_two((scores[i].part[j] - top) * scale);
      const __m512 b = i + 1 < keys ? power_of_two((scores[i + 1].part[j] - top) * scale) : _mm512_setzero_ps();
      const __m512i lower = _mm512_cvtepu16_epi32(__m256i(_mm512_cvtneps_pbh(a)));
      const __m512i upper = _mm512_cvtepu16_epi32(__m256i(_mm512_cvtneps_pbh(b)));
      weights[i / 2].part[j] = __m512(lower | _mm512_slli_epi32(upper, 16));
      sum += a + b;
    }
    peak.part[j] = top, total.part[j] = sum;
  }
}

}  // namespace

void product(View out, Factor x, Factor weight, Factor up) {
  (x.values.type == Type::Byte ? product<true> : product<false>)(out, x, weight, up);
}

void attention(View out, View q, View k, View v, int heads, bool causal) {
  const int64_t size = q.cols / heads, shared = q.cols / k.cols, panels = ceil_div(q.rows, kLanes);
  const int64_t stride = 16 * (ceil_div(v.rows, 32) | 1), runs = ceil_div(v.cols, 16);  // odd, to spread over the cache
  const Lines storage = lines(runs * stride / 4);
  int32_t* transposed = reinterpret_cast<int32_t*>(storage.get());
  torch::stable::parallel_for(0, runs, 1, [&](int64_t begin, int64_t end) {
    for (int64_t run = begin; run < end; ++run) transpose_values(v, 16 * run, transposed + 16 * run * stride, stride);
  });
  const __m512i lane = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  std::atomic<int64_t> next = 0;
  torch::stable::parallel_for(0, heads * panels, 1, [&](int64_t, int64_t) {
    const Lines queries = lines(size / 2), scores = lines(kBlock), weights = lines(kBlock / 2), sums = lines(size + kRows);
    for (int64_t task; (task = next++) < heads * panels;) {
      const int64_t head = task / panels, group = head / shared, row = task % panels * kLanes;
      const int64_t seen = causal ? std::min(k.rows, row + kLanes) : k.rows;
      pack(words(q).part(row, kLanes, head * size / 2, size / 2), queries.get());
      Line peak, total = {};
      std::fill_n(peak.part, 4, _mm512_set1_ps(-3e38f));
      std::fill_n(sums.get(), size + kRows, Line{});
      for (int64_t key = 0; key < seen; key += kBlock) {
        const int64_t keys = std::min<int64_t>(kBlock, seen - key);
        multiply<false>(words(k).part(key, keys, group * size / 2, size / 2), queries.get(), scores.get(), false);
        for (int64_t i = std::max<int64_t>(0, row - key); causal && i < keys; ++i) {
          for (int j = 0; j < 4; ++j) {
            const __mmask16 future = _mm512_cmplt_epi32_mask(lane, _mm512_set1_epi32(key + i - row - 16 * j));
            scores[i].part[j] = _mm512_mask_mov_ps(scores[i].part[j], future, _mm512_set1_ps(-INFINITY));
          }
        }
        soften(scores.get(), keys, 1.44269504f / std::sqrt(float(size)), peak, total, sums.get(), size, weights.get());
        const Words values = {transposed + group * size * stride + key / 2, size, ceil_div(keys, 2), stride};
        multiply<false>(values, weights.get(), sums.get(), true);
      }
      unpack(out, row, head * size, size, [&](int64_t i, int j) { return sums[i].part[j] / total.part[j]; });
    }
  });
}

}  // namespace iris
#endif
