// Registers the native ops as torch.ops.<IRIS_LIBRARY>.*, through torch's stable ABI, and checks their arguments.
// The stream is an integer argument, so no CUDA header is needed here.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "formats.h"
#include "ops.h"

namespace {

using iris::Type;
using iris::View;
using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Optional = std::optional<Tensor>;

View view(const Tensor& t, bool bytes = false) {
#ifdef IRIS_GPU
  STD_TORCH_CHECK(t.is_cuda(), "iris: expected a tensor on the GPU");
#else
  STD_TORCH_CHECK(t.is_cpu(), "iris: expected a tensor on the CPU");
#endif
  STD_TORCH_CHECK(t.dim() == 2 && t.numel() > 0 && (t.size(1) == 1 || t.stride(1) == 1),
                  "iris: expected a matrix with contiguous rows");
  const ScalarType s = t.scalar_type();
  STD_TORCH_CHECK(
      bytes ? s == ScalarType::Byte : s == ScalarType::Float || s == ScalarType::BFloat16 || s == ScalarType::Half,
      "iris: an argument has an unsupported type");
  const Type type = bytes ? Type::Byte : s == ScalarType::Float ? Type::F32 : s == ScalarType::Half ? Type::F16 : Type::BF16;
  return {t.data_ptr(), t.size(0), t.size(1), t.size(0) == 1 ? 0 : t.stride(0), type};
}

// An argument of a known shape and type. One row may stand for many.
View view(const Optional& t, int64_t rows, int64_t cols, Type type = Type::F32) {
  if (!t) return {};
  const View v = view(*t);
  STD_TORCH_CHECK((v.rows == rows || v.rows == 1) && v.cols == cols && v.type == type,
                  "iris: an argument has the wrong shape or type");
  return v;
}

View like(const Optional& t, View v) { return view(t, v.rows, v.cols, v.type); }
View floats(const Optional& t, View v) { return view(t, v.rows, v.cols); }
iris::Stream stream(int64_t handle) { return reinterpret_cast<iris::Stream>(handle); }

void combine(Tensor out, Optional base, Tensor value, Optional gate, Optional bias, double alpha, int64_t s) {
  const View o = view(out);
  iris::combine(o, like(base, o), view(value, o.rows, o.cols, view(value).type), floats(gate, o), floats(bias, o),
                alpha, stream(s));
}

void norm(Tensor out, Optional scales, Tensor x, Optional value, Optional gate, Optional value_weight,
          double value_eps, Optional weight, Optional scale, Optional shift, double eps, bool center, int64_t s) {
#ifndef IRIS_GPU
  STD_TORCH_CHECK(!scales, "iris: only the GPU's norm quantises");
#endif
  const View o = view(out, scales.has_value());
  const iris::Update update = {view(value, o.rows, o.cols, scales ? Type::BF16 : o.type), view(gate, 1, o.cols),
                               view(value_weight, 1, o.cols), float(value_eps)};
  iris::norm(o, view(scales, o.rows, 1), floats(x, o), update, floats(weight, o), floats(scale, o), floats(shift, o),
             eps, center, stream(s));
}

void quantize(Tensor out, Tensor scales, Optional lead, Optional gate, Optional up, int64_t s) {
  const View o = view(out, true);
#ifdef IRIS_GPU
  const Type type = Type::BF16;
  const int64_t rest = gate ? view(*gate).cols : 0;
#else
  const Type type = view(lead.value()).type;
  const int64_t rest = 0;
#endif
  STD_TORCH_CHECK(lead || rest == o.cols, "iris: the inputs don't fill the output");
  iris::quantize(o, view(scales, o.rows, 1), view(lead, o.rows, o.cols - rest, type), view(gate, o.rows, rest, type),
                 view(up, o.rows, rest, type), stream(s));
}

void dequantize(Tensor out, Tensor data, Optional scales, Optional run_scales, int64_t format, int64_t s) {
  const View o = view(out), bytes = view(data, true), runs = run_scales ? view(*run_scales, true) : View{};
  int64_t size = 0;
  iris::with_format(format, [&](auto f) { size = iris::Size<decltype(f)::value>::value; });
  STD_TORCH_CHECK(o.rows == bytes.rows && o.cols % 16 == 0 && o.cols * size == 256 * bytes.cols &&
                      (format != iris::NVFP4 || (runs.rows == o.rows && 16 * runs.cols == o.cols)),
                  "iris: an argument has the wrong shape or type");
  iris::dequantize(o, bytes, view(scales, o.rows, 1), runs, format, stream(s));
}

void head_norm_rope(Tensor qk, Tensor q_weight, Tensor k_weight, Tensor rope, int64_t q_heads, double eps, bool halves,
                    int64_t s) {
  const View x = view(qk);
  const int64_t size = view(rope).cols;
  STD_TORCH_CHECK(size % 2 == 0 && x.cols % size == 0, "iris: the columns are not whole heads of pairs");
  iris::head_norm_rope(x, view(q_weight, 1, size), view(k_weight, 1, size), view(rope, x.rows, size), q_heads, eps,
                       halves, stream(s));
}

void swiglu(Tensor out, Tensor gate, Optional up, int64_t s) {
  const View o = view(out);
  iris::swiglu(o, like(gate, o), like(up, o), stream(s));
}

View group_rows(const Tensor& stats, View x) {
  const View v = view(stats, stats.size(0), 3);
  STD_TORCH_CHECK(x.cols % v.rows == 0, "iris: the channels are not whole groups");
  return v;
}

void group_stats(Tensor stats, Tensor x, Optional prior, Tensor scratch, int64_t s) {
  const View v = view(x), o = group_rows(stats, v);
  iris::group_stats(o, v, like(prior, o), view(scratch, scratch.size(0), 2 * v.cols), stream(s));
}

void group_norm(Tensor out, Tensor x, Tensor stats, Tensor weight, Tensor bias, double eps, bool silu, int64_t s) {
  const View o = view(out);
  iris::group_norm(o, like(x, o), group_rows(stats, o), view(weight, 1, o.cols), view(bias, 1, o.cols), eps, silu,
                   stream(s));
}

void upsample(Tensor out, Tensor phases, Optional bias, int64_t width, int64_t s) {
  const View o = view(out);
  STD_TORCH_CHECK(width > 0 && o.rows % (4 * width) == 0, "iris: the output is not twice a whole picture");
  const int64_t height = o.rows / (4 * width);
  iris::upsample(o, view(phases, (height + 1) * (width + 1), 4 * o.cols, o.type), view(bias, 1, o.cols), width,
                 stream(s));
}

#ifdef IRIS_MATMULS
// A matrix of bf16 or bytes whose rows are whole 32-bit words.
View word_rows(const Tensor& t, bool bytes = false) {
  const View v = view(t, bytes);
  const int per_word = bytes ? 4 : 2;
  STD_TORCH_CHECK((bytes || v.type == Type::BF16) && v.cols % per_word == 0 && v.stride % per_word == 0,
                  "iris: expected rows of whole words");
  return v;
}

void matmul(Tensor out, Tensor x, Optional x_scales, Tensor weight, Optional weight_scales, Optional up,
             Optional up_scales) {
  const View o = view(out);
  const auto factor = [&](const Tensor& t, const Optional& scales, int64_t rows) -> iris::Factor {
    const View v = word_rows(t, x_scales.has_value());
    STD_TORCH_CHECK(o.type != Type::F16 && v.rows == rows && v.cols == x.size(1) && !scales == !x_scales,
                    "iris: an argument has the wrong shape or type");
    return {v, static_cast<float*>(view(scales, rows, 1).data)};
  };
  iris::matmul(o, factor(x, x_scales, o.rows), factor(weight, weight_scales, o.cols),
                up ? factor(*up, up_scales, o.cols) : iris::Factor{});
}

void attention(Tensor out, Tensor q, Tensor k, Tensor v, int64_t heads, bool causal) {
  const View a = word_rows(q), b = word_rows(k);
  STD_TORCH_CHECK(heads > 0 && a.cols % (2 * heads) == 0 && a.cols % b.cols == 0,
                  "iris: an argument has the wrong shape or type");
  iris::attention(like(out, a), a, b, like(v, b), heads, causal);
}
#endif

#ifdef IRIS_GPU
void softmax(Tensor out, Tensor x, double scale, int64_t s) {
  const View o = view(out);
  iris::softmax(o, floats(x, o), scale, stream(s));
}

void normals(Tensor out, int64_t seed, int64_t rows, int64_t cols, int64_t width, int64_t s) {
  const View o = floats(out, view(out));
  STD_TORCH_CHECK(width > 0 && width <= cols && o.rows % width == 0 && o.rows / width <= rows,
                  "iris: the picture is larger than what is drawn");
  iris::normals(o, seed, rows, cols, width, stream(s));
}
#endif

#ifdef IRIS_HOPPER
View aligned(const Tensor& t, int64_t rows, int64_t cols, int64_t multiple = 1) {
  const View v = view(t, rows, cols, Type::BF16);
  STD_TORCH_CHECK(v.rows == rows && cols % multiple == 0 && (reinterpret_cast<uintptr_t>(v.data) | 2 * v.stride) % 16 == 0,
                  "iris: expected aligned rows of whole tiles");
  return v;
}

void gated_matmul(Tensor out, Optional lead, Tensor x, Tensor weight, int64_t s) {
  const View a = aligned(x, x.size(0), x.size(1), 8), w = aligned(weight, weight.size(0), a.cols);
  const View first = lead ? aligned(*lead, a.rows, lead->size(1), 8) : View{};
  STD_TORCH_CHECK(w.rows % 512 == 0, "iris: expected aligned rows of whole tiles");
  iris::hopper::gated_matmul(aligned(out, a.rows, first.cols + w.rows / 2), first, a, w, stream(s));
}

void attention(Tensor out, Tensor q, Tensor k, Tensor v, bool causal, int64_t s) {
  const View keys = aligned(k, k.size(0), k.size(1), 128), a = aligned(q, q.size(0), q.size(1), keys.cols);
  iris::hopper::attention(aligned(out, a.rows, a.cols), a, keys, aligned(v, keys.rows, keys.cols), causal, stream(s));
}
#endif

}  // namespace

// The extra level expands IRIS_LIBRARY before torch's macro pastes it.
#define IRIS_REGISTER(name) STABLE_TORCH_LIBRARY(name, m)
#define IRIS_IMPLEMENT(name) STABLE_TORCH_LIBRARY_IMPL(name, CompositeExplicitAutograd, m)

IRIS_REGISTER(IRIS_LIBRARY) {
  m.def("combine(Tensor(a!) out, Tensor? base, Tensor value, Tensor? gate, Tensor? bias, float alpha, int s) -> ()");
  m.def("norm(Tensor(a!) out, Tensor(b!)? scales, Tensor(c!) x, Tensor? value, Tensor? gate, "
        "Tensor? value_weight, float value_eps, Tensor? weight, Tensor? scale, Tensor? shift, float eps, bool center, "
        "int s) -> ()");
  m.def("head_norm_rope(Tensor(a!) qk, Tensor q_weight, Tensor k_weight, Tensor rope, int q_heads, float eps, "
        "bool halves, int s) -> ()");
  m.def("swiglu(Tensor(a!) out, Tensor gate, Tensor? up, int s) -> ()");
  m.def("group_stats(Tensor(a!) stats, Tensor x, Tensor? prior, Tensor(b!) scratch, int s) -> ()");
  m.def("group_norm(Tensor(a!) out, Tensor x, Tensor stats, Tensor weight, Tensor bias, float eps, bool silu, "
        "int s) -> ()");
  m.def("upsample(Tensor(a!) out, Tensor phases, Tensor? bias, int width, int s) -> ()");
  m.def("quantize(Tensor(a!) out, Tensor(b!) scales, Tensor? lead, Tensor? gate, Tensor? up, int s) -> ()");
  m.def("dequantize(Tensor(a!) out, Tensor data, Tensor? scales, Tensor? run_scales, int format, int s) -> ()");
#ifdef IRIS_MATMULS
  m.def("matmul(Tensor(a!) out, Tensor x, Tensor? x_scales, Tensor weight, Tensor? weight_scales, Tensor? up=None, "
        "Tensor? up_scales=None) -> ()");
  m.def("attention(Tensor(a!) out, Tensor q, Tensor k, Tensor v, int heads, bool causal) -> ()");
#endif
#ifdef IRIS_GPU
  m.def("softmax(Tensor(a!) out, Tensor x, float scale, int s) -> ()");
  m.def("normals(Tensor(a!) out, int seed, int rows, int cols, int width, int s) -> ()");
#endif
#ifdef IRIS_HOPPER
  m.def("gated_matmul(Tensor(a!) out, Tensor? lead, Tensor x, Tensor weight, int s) -> ()");
  m.def("attention(Tensor(a!) out, Tensor q, Tensor k, Tensor v, bool causal, int s) -> ()");
#endif
}

IRIS_IMPLEMENT(IRIS_LIBRARY) {
  m.impl("combine", TORCH_BOX(&combine));
  m.impl("norm", TORCH_BOX(&norm));
  m.impl("head_norm_rope", TORCH_BOX(&head_norm_rope));
  m.impl("swiglu", TORCH_BOX(&swiglu));
  m.impl("group_stats", TORCH_BOX(&group_stats));
  m.impl("group_norm", TORCH_BOX(&group_norm));
  m.impl("upsample", TORCH_BOX(&upsample));
  m.impl("quantize", TORCH_BOX(&quantize));
  m.impl("dequantize", TORCH_BOX(&dequantize));
#ifdef IRIS_MATMULS
  m.impl("matmul", TORCH_BOX(&matmul));
  m.impl("attention", TORCH_BOX(&attention));
#endif
#ifdef IRIS_GPU
  m.impl("softmax", TORCH_BOX(&softmax));
  m.impl("normals", TORCH_BOX(&normals));
#endif
#ifdef IRIS_HOPPER
  m.impl("gated_matmul", TORCH_BOX(&gated_matmul));
  m.impl("attention", TORCH_BOX(&attention));
#endif
}
