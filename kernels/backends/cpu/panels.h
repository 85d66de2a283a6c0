// The micro-kernel of matmuls and attention, for processors with AVX-512's bf16 and int8 dot products.
//
// Tokens are packed into panels of 64 lanes, and the other operand is broadcast from its own row-major memory, so
// weights are used straight from their mapped files. A word is two bf16 or four bytes.
#pragma once
#include <immintrin.h>

#include "base.h"

namespace iris {

constexpr int kLanes = 64, kRows = 6;  // 24 accumulators
constexpr int kBlock = 384;            // rows, or keys, that take a panel in turn while it is in the cache

struct Line {
  __m512 part[4];  // one word for each token of a panel
};
using Lines = Buffer<Line>;

inline Lines lines(int64_t count) { return Lines(count); }
inline int64_t take(int64_t& next) { return __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED); }
inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline __mmask16 first(int64_t count) { return (1u << min<int64_t>(max<int64_t>(count, 0), 16)) - 1; }

// A matrix as words.
struct Words {
  const int32_t* data;
  int64_t rows, cols, stride;
  Words part(int64_t row, int64_t count, int64_t col, int64_t width) const {
    return {data + row * stride + col, min(count, rows - row), min(width, cols - col), stride};
  }
};

inline Words words(const View& v) {
  const int per_word = v.type == Type::Byte ? 4 : 2;
  return {static_cast<const int32_t*>(v.data), v.rows, v.cols / per_word, v.stride / per_word};
}

inline void transpose(__m512 (&v)[16]) {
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
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) v[i] = next[i];
  }
}

// Up to 64 rows become lanes. Missing rows repeat the last one.
inline void pack(Words x, Line* panel, int32_t flip = 0) {
  for (int j = 0; j < 4; ++j) {
    for (int64_t col = 0; col < x.cols; col += 16) {
      __m512 v[16];
      for (int i = 0; i < 16; ++i) {
        const int32_t* row = x.data + min<int64_t>(16 * j + i, x.rows - 1) * x.stride;
        v[i] = __m512(_mm512_maskz_loadu_epi32(first(x.cols - col), row + col) ^ _mm512_set1_epi32(flip));
      }
      transpose(v);
      for (int i = 0; i < min<int64_t>(16, x.cols - col); ++i) panel[col + i].part[j] = v[i];
    }
  }
}

// The inverse: lane t of value(i, j) goes to row `row` + 16j + t and column `col` + i.
template <class F>
void write_out(const View& out, int64_t row, int64_t col, int64_t count, F value) {
  for (int j = 0; j < 4; ++j) {
    for (int64_t start = 0; start < count; start += 16) {
      __m512 v[16];
      for (int i = 0; i < 16; ++i) v[i] = value(min(start + i, count - 1), j);
      transpose(v);
      for (int t = 0; t < min<int64_t>(16, out.rows - row - 16 * j); ++t) {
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
      rows[r] = a.data + min(start + r, a.rows - 1) * a.stride;
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) sum[r][j] = accumulate ? sums[r].part[j] : _mm512_setzero_ps();
    }
    const char* ahead = reinterpret_cast<const char*>(rows[0]);
    for (int64_t k = 0; k < a.cols; ++k) {
      // The next group's rows, one cache line at a time.
      _mm_prefetch(ahead + 4 * ((kRows + min<int64_t>(k & 7, kRows - 1)) * a.stride + (k & ~7)), _MM_HINT_T1);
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
inline __m512 power_of_two(__m512 v) {
  v = _mm512_max_ps(_mm512_set1_ps(-150), v);
  const __m512 whole = _mm512_roundscale_ps(v, _MM_FROUND_TO_NEAREST_INT), r = (v - whole) * 0.69314718f;
  return _mm512_scalef_ps(1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f)))), whole);
}

}  // namespace iris
