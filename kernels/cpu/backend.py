"""The `cpu` backend: our fused C++ ops, with products and convolution in oneDNN."""

import os
import shlex
import shutil
from collections.abc import Callable
from dataclasses import replace

import torch

from iris_cli.errors import IrisError
from iris_cli.kernels.contract import F32, Operand, Scaled, Tensor, Weight
from iris_cli.kernels.native import build
from iris_cli.kernels.native.backend import NativeOps

VECTOR_FLAGS = {
    "AVX512": ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c", "-mprefer-vector-width=512"),
    "AVX2": ("-mavx2", "-mfma", "-mf16c"),
}


def compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise IrisError(f"the C++ compiler `{command[0]}` was not found; install g++ or clang, or set CXX")
    return command


def extension() -> build.Extension:
    # Named instruction sets, never -march=native: they are the cache key, and machines may share a cache.
    vectors = VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), ())
    flags = ("-fPIC", "-fvisibility=hidden", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math", *vectors)
    return build.Extension("cpu", compiler, flags)


class CpuOps(NativeOps):
    name = "cpu"
    shares = 1024

    def __init__(
        self, device: torch.device, dtype: torch.dtype, quantize: str | None, notify: Callable[[str], None]
    ) -> None:
        if quantize == "fp8":
            raise IrisError("CPUs have no FP8 products; pass --quantize int8")
        # Without these instructions oneDNN's sums of products saturate at 16 bits.
        if quantize and not any(torch.cpu.get_capabilities().get(name) for name in ("avx512_vnni", "avx_vnni")):
            raise IrisError("this processor lacks VNNI, which int8 products need; leave out --quantize")
        super().__init__(device, dtype, quantize, build.load(extension(), notify))
        self.onednn = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in VECTOR_FLAGS

    def _product(self, x: Tensor, matrix: Tensor, out: Tensor) -> None:
        # torch.mm sends bf16 to oneDNN but f32 to MKL, which is under half as fast on AMD processors.
        if self.onednn and x.dtype == F32 and len(x) > 1:
            self.copy(torch.ops.mkldnn._linear_pointwise(x.contiguous(), matrix, None, "none", [], ""), out)
        else:
            super()._product(x, matrix, out)

    def _quantize_weight(self, matrix: Tensor) -> Scaled:
        unsigned = self._quantized(matrix)
        return Scaled(unsigned.data.bitwise_xor_(128).view(torch.int8), unsigned.scales)

    def place(self, weight: Weight, *, lossy: bool = False) -> Weight:
        placed = super().place(weight, lossy=lossy)
        if placed.scales is None:
            return placed
        return replace(placed, parts=(torch.ops.onednn.qlinear_prepack(placed.data, None),))

    def _scaled_product(self, x: Operand, weight: Scaled, out: Tensor) -> None:
        # oneDNN is fast only with unsigned activations, and takes one scale for all of them: ours follow afterwards.
        assert isinstance(x, Tensor)
        unsigned, dtype = self._quantized(x), torch.bfloat16 if out.dtype == torch.bfloat16 else F32
        operands = unsigned.data, 1.0, 128, weight.data, weight.scales[:, 0], torch.zeros(1, dtype=torch.int64)
        y = torch.ops.onednn.qlinear_pointwise(*operands, None, 1.0, 0, dtype, "none", [], "")
        torch.mul(y, unsigned.scales.to(dtype), out=out)
