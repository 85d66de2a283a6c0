// The native ops, free of torch. binding.cpp registers them; cuda/ and cpu/ each implement them.
// kernels/contract.py says what they compute.
#pragma once
#include "view.h"

namespace iris {

using Stream = void*;

// out = base + alpha * gate * value + bias. `base` has out's type and may be out itself.
void combine(View out, View base, View value, View gate, View bias, float alpha, Stream stream);
struct Update {
  View value, gate, weight;
  float eps;
};
// On the GPU, `out` may be FP8 bytes with their `scales`.
void norm(View out, View scales, View x, Update update, View weight, View scale, View shift, float eps, bool center,
          Stream stream);
void head_norm_rope(View qk, View q_weight, View k_weight, View rope, int q_heads, float eps, bool halves,
                    Stream stream);
void swiglu(View out, View gate, View up, Stream stream);
// The backend's 8-bit format, as kernels/quantize.py defines it. The GPU writes FP8, of `lead` and then of
// silu(gate) * up; either may be absent. The CPU writes int8 plus 128, of `lead` alone.
void quantize(View out, View scales, View lead, View gate, View up, Stream stream);
// A packed matrix of a `Format` in formats.h, without its rotation.
void dequantize(View out, View data, View scales, View run_scales, int format, Stream stream);

// Pictures arrive as one row a pixel. Each row of `scratch` takes the sums and squared sums of one share of the
// pixels; adding them in a fixed order makes the statistics the same on every run.
void group_stats(View stats, View x, View prior, View scratch, Stream stream);
void group_norm(View out, View x, View stats, View weight, View bias, float eps, bool silu, Stream stream);
void upsample(View out, View phases, View bias, int width, Stream stream);

#ifdef IRIS_MATMULS
// A matrix of bf16, or of `quantize`'s bytes with a scale for each row.
struct Factor {
  View values;
  const float* scales = nullptr;
};
// out = x @ weight.T, or with `up`, silu(x @ weight.T) * (x @ up.T) to the precision of bf16.
void matmul(View out, Factor x, Factor weight, Factor up);
// In bf16.
void attention(View out, View q, View k, View v, int heads, bool causal);
#endif

#ifdef IRIS_GPU
// out = softmax(scale * x) along each row.
void softmax(View out, View x, float scale, Stream stream);
void normals(View out, uint64_t seed, int rows, int cols, int width, Stream stream);
#endif

#ifdef IRIS_HOPPER
// In bf16, with every row on a 16-byte boundary.
namespace hopper {
// out = `lead`, if any, and then silu(gate) * up: the halves of x @ weight.T, each a multiple of 256 wide.
void gated_matmul(View out, View lead, View x, View weight, Stream stream);
// For heads that are 128 wide.
void attention(View out, View q, View k, View v, bool causal, Stream stream);
}  // namespace hopper
#endif

}  // namespace iris
