// Decodes the quantised formats of quant/formats.py, a few neighbouring values at a time. It needs only integer and
// float arithmetic, so the same text serves the CPU and the GPUs.
#pragma once
#include "prelude.h"

namespace iris {

enum Format { E4M3, E5M2, INT8, NVFP4, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, FORMATS };

// The bytes that 256 values take.
template <int F>
struct Size {
  static constexpr int value = F <= INT8 ? 256 : F == NVFP4 ? 128 : F == Q8_0 ? 272 : F == Q4_1 ? 160 : F == Q5_1 ? 192
                             : F == Q5_0 || F == Q5_K ? 176 : F == Q2_K ? 84 : F == Q3_K ? 110 : F == Q6_K ? 210
                             : F == IQ4_XS ? 136 : 144;
};

// A float of a sign, E bits of exponent and M of mantissa, taken as finite.
template <int E, int M>
IRIS_INLINE float minifloat(int bits) {
  const int exponent = bits >> M & ((1 << E) - 1), mantissa = bits & ((1 << M) - 1);
  const float unit = 1.0f / float(1 << ((1 << (E - 1)) - 1 + M));
  const float size = float(exponent ? mantissa + (1 << M) : 2 * mantissa) * float(1 << (exponent < 30 ? exponent : 30));
  return size * (bits >> (E + M) ? -unit : unit);
}

IRIS_INLINE float from_half(int bits) { return minifloat<5, 10>(bits) + ((bits & 0x7c00) == 0x7c00 ? IRIS_NAN : 0.0f); }
IRIS_INLINE float from_e4m3(int bits) { return minifloat<4, 3>(bits) + ((bits & 0x7f) == 0x7f ? IRIS_NAN : 0.0f); }

IRIS_INLINE int iq4_level(int code) {
  const uint32_t four = code < 4 ? 0xbfad9881u : code < 8 ? 0xf6eaddcfu : code < 12 ? 0x26190d01u : 0x71594535u;
  return int8_t(four >> 8 * (code & 3));
}

template <class Bytes>
IRIS_INLINE float half_at(Bytes b) { return from_half(b[0] | b[1] << 8); }

// Field `index + i` of W bits, where the lowest fields of Run bytes come first, then their next ones, and so on.
template <int W, int Run, class Bytes>
IRIS_INLINE int field(Bytes b, unsigned index, int i = 0) {
  return b[index / (8 / W * Run) * Run + index % Run + i] >> index / Run % (8 / W) * W & ((1 << W) - 1);
}

// Writes `factor` times values `col` to `col + N - 1` of a row. N is 8 or 16, and divides `col`.
template <int F, int N, class Bytes, class Floats>
IRIS_INLINE void decode(Bytes row, unsigned col, float factor, Floats out) {
  constexpr int kValues = F < Q8_0 ? 16 : F <= Q5_1 || F == IQ4_NL ? 32 : 256, kBytes = Size<F>::value * kValues / 256;
  const Bytes b = row + col / kValues * kBytes;
  const unsigned at = col % kValues;

  float scale = 1, offset = 0;
  if (F >= Q8_0) scale = half_at(b + (F == Q2_K ? 80 : F == Q3_K ? 108 : F == Q6_K ? 208 : 0));
  if (F == Q4_1 || F == Q5_1) offset = half_at(b + 2);
  if (F == Q2_K) scale *= b[at / 16] & 15, offset = -half_at(b + 82) * (b[at / 16] >> 4);
  if (F == Q3_K) scale *= field<4, 8>(b + 96, at / 16) + 16 * field<2, 4>(b + 104, at / 16) - 32;
  if (F == Q6_K) scale *= int8_t(b[192 + at / 16]);
  if (F == IQ4_XS) scale *= field<4, 1>(b + 4, at / 32) + 16 * field<2, 1>(b + 2, at / 32) - 32;
  if (F == Q4_K || F == Q5_K) {
    const int first = b[4 + at / 32 % 4], second = b[8 + at / 32 % 4], rest = b[12 + at / 32 % 4];
    scale *= at < 128 ? first & 63 : (rest & 15) | first >> 6 << 4;
    offset = -half_at(b + 2) * (at < 128 ? second & 63 : rest >> 4 | second >> 6 << 4);
  }
  int fifths = 0;
  if (F == Q5_0 || F == Q5_1) fifths = b[kBytes - 20 + at / 8] | b[kBytes - 20 + (at + N - 1) / 8] << 8;

  for (int i = 0; i < N; ++i) {
    float code = 0;
    if (F == E4M3) code = from_e4m3((b + at)[i]);
    if (F == E5M2) code = from_half((b + at)[i] << 8);
    if (F == INT8 || F == Q8_0) code = int8_t((b + kBytes - kValues + at)[i]);
    if (F == NVFP4) code = minifloat<2, 1>((b + at / 2)[i / 2] >> (i % 2 ? 0 : 4) & 15);
    if (F >= Q4_0 && F <= Q5_1)
      code = field<4, 16>(b + kBytes - 16, at, i) + 16 * (fifths >> i & 1) - (F == Q4_0 ? 8 : F == Q5_0 ? 16 : 0);
    if (F == Q2_K) code = field<2, 32>(b + 16, at, i);
    if (F == Q3_K) code = field<2, 32>(b + 32, at, i) + 4 * field<1, 32>(b, at, i) - 4;
    if (F == Q4_K) code = field<4, 32>(b + 16, at, i);
    if (F == Q5_K) code = field<4, 32>(b + 48, at, i) + 16 * field<1, 32>(b + 16, at, i);
    if (F == Q6_K) code = field<4, 64>(b, at, i) + 16 * field<2, 32>(b + 128, at, i) - 32;
    if (F == IQ4_NL || F == IQ4_XS) code = iq4_level(field<4, 16>(b + kBytes - kValues / 2, at, i));
    out[i] = (code * scale + offset) * factor;
  }
}

template <int F>
struct Tag {
  static constexpr int value = F;
};

// Calls call(Tag<format>{}).
template <int F = 0, class Call>
void with_format(int format, Call call) {
  if constexpr (F < FORMATS) format == F ? call(Tag<F>{}) : with_format<F + 1>(format, call);
}

}  // namespace iris
