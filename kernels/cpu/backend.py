"""The `cpu` backend: our fused C++ ops, with products and convolution in oneDNN."""

import os
import shlex
import shutil
from collections.abc import Callable

import torch

from iris_cli.errors import IrisError
from iris_cli.kernels.contract import F32, Tensor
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

    def __init__(self, device: torch.device, dtype: torch.dtype, notify: Callable[[str], None]) -> None:
        super().__init__(device, dtype, build.load(extension(), notify))
        self.onednn = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in VECTOR_FLAGS

    def _product(self, x: Tensor, matrix: Tensor, out: Tensor) -> None:
        # torch.mm sends bf16 to oneDNN but f32 to MKL, which is under half as fast on AMD processors.
        if self.onednn and x.dtype == F32 and len(x) > 1:
            self.copy(torch.ops.mkldnn._linear_pointwise(x.contiguous(), matrix, None, "none", [], ""), out)
        else:
            super()._product(x, matrix, out)
