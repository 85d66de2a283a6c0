"""The `cuda` backend: our fused kernels, cuBLAS and cuDNN. Hopper has our own attention and gated matmul too."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from iris_cli.errors import IrisError, first_line
from iris_cli.kernels.backends.native.backend import Binding, NativeOps
from iris_cli.kernels.contract import F32, Operand, Scaled, Tensor, Weight
from iris_cli.kernels.runtime import build

SCORES = 64 << 20  # attention scores held at a time, for heads too wide for a fused kernel
HOPPER = 90
GATED_ROWS = 1024  # below it, too few of our tiles fill the GPU's last wave, and cuBLAS wins
CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def nvcc() -> list[str]:
    """A compiler of torch's own major CUDA release: a newer one's output might not run on this driver."""
    major = torch.version.cuda.split(".")[0] if torch.version.cuda else ""
    roots = [Path(entry, "nvidia", f"cu{major or 13}") for entry in sys.path]
    roots += [Path(home) for home in (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")) if home]
    for folder in [*(str(root / "bin") for root in roots), None, "/usr/local/cuda/bin"]:
        found = shutil.which("nvcc", path=folder)
        if found and f"release {major}" in subprocess.run([found, "--version"], capture_output=True, text=True).stdout:
            return [found, f"-L{Path(found).parents[1] / 'lib'}"]
    extra = "run `pip install '.[nvcc]'` in the Iris checkout, or " if major in ("", "13") else ""
    raise IrisError(f"no nvcc for CUDA {major or 13} was found; {extra}install that CUDA toolkit")


def extension(arch: int) -> build.Extension:
    target, own = (f"{arch}a", ("-DIRIS_HOPPER",)) if arch == HOPPER else (str(arch), ())
    flags = (f"-gencode=arch=compute_{target},code=sm_{target}", "-DIRIS_GPU", "-Xcompiler=-fPIC,-fvisibility=hidden")
    return build.Extension("cuda", nvcc, flags + own)


class CudaOps(NativeOps):
    name = "cuda"
    library: Any

    def __init__(
        self, device: torch.device, dtype: torch.dtype, quantize: str | None, notify: Callable[[str], None]
    ) -> None:
        if not torch.version.cuda:
            raise IrisError("this torch is not built for CUDA; pass --backend torch")
        properties = torch.cuda.get_device_properties(device)
        self.arch = 10 * properties.major + properties.minor
        if self.arch < 75:
            raise IrisError(f"our kernels need sm_75 or later and this GPU is sm_{self.arch}; pass --backend torch")
        if quantize and (quantize != "fp8" or self.arch < 89 or dtype != torch.bfloat16):
            remedy = "pass --quantize fp8 with bf16" if self.arch >= 89 else "leave out --quantize on this one"
            raise IrisError(f"GPUs quantise only to FP8, from bf16, on sm_89 (RTX 40) and later; {remedy}")
        self.shares = 4 * properties.multi_processor_count
        super().__init__(device, dtype, quantize, Binding(build.load(extension(self.arch), notify), self._stream))
        try:
            with self.device.active():
                probe = self.empty(1, 8)
                self.library.swiglu(probe, probe.zero_(), None)
        except RuntimeError as error:
            raise IrisError(f"our kernels don't start ({first_line(error)}); update the NVIDIA driver") from error

    def _stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self.device.address.index)  # the public call costs more than a launch

    def operand(self, rows: int, cols: int, weight: Weight) -> Operand:
        return self.empty(rows, cols) if weight.scales is None or weight.loras else self._scaled(rows, cols)

    def _scaled(self, rows: int, cols: int) -> Scaled:
        return Scaled(self.empty(rows, cols, dtype=torch.uint8), self.empty(rows, 1, dtype=F32))

    def _quantized(self, x: Tensor) -> Scaled:
        out = self._scaled(*x.shape)
        self.library.quantize(out.data, out.scales, x, None, None)
        return out

    def _quantize_weight(self, matrix: Tensor) -> Scaled:
        if any(size % 16 for size in matrix.shape):
            raise IrisError("FP8 matmuls need widths that are multiples of 16; leave out --quantize")
        return self._quantized(matrix)

    def _scaled_matmul(self, x: Operand, weight: Scaled, out: Tensor) -> None:
        x = x if isinstance(x, Scaled) else self._quantized(x)
        a, b = (side.data.view(torch.float8_e4m3fn) for side in (x, weight))
        scales = x.scales.clone() if x.scales.data_ptr() % 16 else x.scales
        target = out if out.is_contiguous() and out.dtype == self.dtype else self.empty(*out.shape)
        try:
            torch._scaled_mm(a, b.T, scales, weight.scales.T, out_dtype=self.dtype, use_fast_accum=True, out=target)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise IrisError(f"FP8 matmuls fail here ({first_line(error)}); leave out --quantize") from error
        if target is not out:
            self.copy(target, out)

    def swiglu(self, gate: Tensor, up: Tensor | None, out: Operand, lead: Tensor | None = None) -> Operand:
        if not isinstance(out, Scaled):
            return super().swiglu(gate, up, out, lead)
        self.library.quantize(out.data, out.scales, lead, gate, up)
        return out

    def gated_linear(self, x: Operand, weight: Weight, out: Operand, lead: Tensor | None = None) -> Operand:
        if len(x) >= GATED_ROWS and weight.plain and weight.rows % 512 == 0 and len(weight.parts) == 1:
            leads = () if lead is None else (lead,)
            if self._suit_hopper(x, weight.data, out, *leads):
                self.library.gated_matmul(out, lead, x, weight.data)
                return out
        return super().gated_linear(x, weight, out, lead)

    def _suit_hopper(self, *matrices: Operand) -> bool:
        return self.arch == HOPPER and all(
            isinstance(x, Tensor)
            and x.dtype == torch.bfloat16
            and x.data_ptr() % 16 == x.stride(0) % 8 == x.shape[1] % 8 == 0
            for x in matrices
        )

    def normals(self, seed: int, drawn: tuple[int, int, int], height: int, width: int) -> Tensor:
        out = self.empty(height, width, drawn[0], dtype=F32)
        self.library.normals(out.flatten(0, 1), seed, *drawn[1:], width)
        return out

    def _widens(self) -> bool:
        return self.arch >= 80 or self.dtype == torch.float16

    def _matmul(self, x: Tensor, matrix: Tensor, out: Tensor) -> None:
        if out.dtype == x.dtype:
            torch.mm(x, matrix.T, out=out)
        else:
            torch.mm(x, matrix.T, out_dtype=F32, out=out)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, heads: int, *, causal: bool = False) -> Tensor:
        if heads == 1 and q.shape[1] > 256 and not causal and self._widens():
            return self._wide_attention(q, k, v)
        if q.shape[1] == 128 * heads and self._suit_hopper(q, k, v):
            out = self.empty(*q.shape)
            self.library.attention(out, q, k, v, causal)
            return out
        if self.arch >= HOPPER and not causal:
            with sdpa_kernel(CUDNN_FIRST, set_priority=True):
                return super().attention(q, k, v, heads)
        # cuDNN wins only from Hopper on, and compiles a plan for each shape: for the text encoder, each prompt length.
        allowed = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)
        try:
            return super().attention(q, k, v, heads, causal=causal)
        finally:
            torch.backends.cuda.enable_cudnn_sdp(allowed)

    def _wide_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, rows = self.empty(*q.shape), min(len(q), max(1, SCORES // len(k)))
        scores, weights = self.empty(rows, len(k), dtype=F32), self.empty(rows, len(k))
        for queries, target in zip(q.split(rows), out.split(rows), strict=True):
            count = len(queries)
            self._matmul(queries, k, scores[:count])
            self.library.softmax(weights[:count], scores[:count], q.shape[1] ** -0.5)
            self._matmul(weights[:count], v.T, target)
        return out
