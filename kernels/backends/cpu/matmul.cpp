// Matmuls of bf16 or int8, alone or with SwiGLU in their epilogue.
#ifdef IRIS_MATMULS
#include "panels.h"

namespace iris {
namespace {

constexpr int kDepth = 1536;  // words of a panel that fit the second-level cache with room to spare

// A matrix of bf16, or of `quantize`'s bytes with a scale for each row.
struct Factor {
  View values;
  const float* scales;
};

__m512 silu(__m512 v) {
  const __m512 small = power_of_two(_mm512_abs_ps(v) * -1.44269504f);
  return (v < 0 ? v * small : v) / (1 + small);
}

template <bool Bytes>
bool matmul(View out, Factor tokens, Factor weight, Factor up) {
  // Bytes are stored plus 128. The tokens are made signed; the weights' offset is taken out by a row of zeros.
  const Words x = words(tokens.values);
  const Factor factors[] = {weight, up};
  const int parts = up.values.data ? 2 : 1, width = kBlock / parts;
  const int64_t panels = ceil_div(x.rows, kLanes), blocks = ceil_div(out.cols, width);
  const Lines packed = lines(panels * x.cols), offsets = lines(panels * kRows);
  const Buffer<int32_t> zeros(Bytes ? x.cols : 0, 0x80808080);
  if (!allocated(packed, offsets, zeros)) return false;
  const bool ready = parallel_for(0, panels, 1, [&](int64_t begin, int64_t end) {
    for (int64_t p = begin; p < end; ++p) {
      pack(x.part(p * kLanes, kLanes, 0, x.cols), &packed[p * x.cols], Bytes ? 0x80808080 : 0);
      if (Bytes) multiply<true>({zeros.data(), 1, x.cols, 0}, &packed[p * x.cols], &offsets[p * kRows], false);
    }
    return true;
  });
  int64_t next = 0;  // threads take tasks as they come free, since cores are seldom equally fast
  return ready && parallel_for(0, blocks * panels, 1, [&](int64_t, int64_t) {
    const Lines sums = lines(kBlock);
    if (!allocated(sums)) return false;
    for (int64_t task; (task = take(next)) < blocks * panels;) {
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
      write_out(out, row, col, min<int64_t>(width, out.cols - col),
             [&](int64_t i, int j) { return parts == 1 ? value(0, i, j) : silu(value(0, i, j)) * value(1, i, j); });
    }
    return true;
  });
}

}  // namespace

IRIS_ENTRY iris_matmul(const View& out, const View& x, const View& x_scales, const View& weight,
                       const View& weight_scales, const View& up, const View& up_scales) {
  const auto factor = [](View values, View scales) { return Factor{values, static_cast<float*>(scales.data)}; };
  const auto run = x.type == Type::Byte ? matmul<true> : matmul<false>;
  return run(out, factor(x, x_scales), factor(weight, weight_scales), factor(up, up_scales));
}

}  // namespace iris
#endif
