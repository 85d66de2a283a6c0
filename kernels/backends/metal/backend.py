"""The `metal` backend: our fused kernels, with products, attention and convolution in torch's MPS."""

import platform
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from iris_cli.errors import IrisError
from iris_cli.kernels import bounded
from iris_cli.kernels.contract import Operand, Tensor, Weight
from iris_cli.kernels.metal.library import Library
from iris_cli.kernels.native.backend import NativeOps
from iris_cli.kernels.reference import TorchOps


class MpsOps(TorchOps):
    """The `torch` backend on MPS."""

    def mark(self) -> Any:
        """Marks are few, so it waits, and needs no events."""
        torch.mps.synchronize()
        return time.perf_counter()

    def wait(self, mark: Any) -> None:
        pass

    def seconds(self, start: Any, end: Any) -> float:
        return float(end - start)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, heads: int, *, causal: bool = False) -> Tensor:
        # MPS's own may hold every score, and some releases are silently wrong with strided inputs or a causal mask.
        return bounded.attention(q, k, v, heads, causal)

    def linear(self, x: Operand, weight: Weight, out: Tensor | None = None) -> Tensor:
        out = super().linear(x, replace(weight, adapters=()), out)
        for adapter in weight.adapters:  # each in a buffer of its own, as in `_product`
            assert isinstance(x, Tensor)
            change = out.new_zeros(len(x), adapter.shape[0])
            replace(adapter, start=0).add_to(change, x)
            self.add(out[:, adapter.start : adapter.start + adapter.shape[0]], change)
        return out

    def _product(self, x: Tensor, matrix: Tensor, out: Tensor) -> None:
        if out.is_contiguous() and not out.storage_offset():
            torch.mm(x, matrix.T, out=out)
        else:  # MPS's graphs can't be relied on to write into a view
            self.copy(torch.mm(x, matrix.T), out)


class MetalOps(NativeOps, MpsOps):
    name = "metal"
    shares = 2048

    def __init__(
        self, device: torch.device, dtype: torch.dtype, quantize: str | None, notify: Callable[[str], None]
    ) -> None:
        if quantize:
            raise IrisError("the metal backend has no 8-bit products; leave out --quantize")
        self.hardware = f"{torch.cpu.get_capabilities().get('cpu_name')}, {platform.platform()}"
        super().__init__(device, dtype, None, Library())
