"""The fused ops of the contract, as calls into a native extension. The `cuda` and `cpu` backends share them."""

from typing import Any

import torch

from iris_cli.kernels.contract import F32, Tensor, Update, Weight
from iris_cli.kernels.reference import TorchOps


class NativeOps(TorchOps):
    shares: int  # how many parts a picture's statistics are summed in, at most

    def __init__(self, device: torch.device, dtype: torch.dtype, library: Any) -> None:
        super().__init__(device, dtype)
        self.library = library

    def _stream(self) -> int:
        return 0

    def _finish(self, x: Tensor, bias: Tensor | None, residual: Tensor | None) -> None:
        self.library.combine(x, residual, x, None, bias, 1.0, self._stream())

    def norm(
        self,
        x: Tensor,
        out: Tensor,
        eps: float,
        *,
        center: bool,
        weight: Tensor | None = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        update: Update | None = None,
    ) -> Tensor:
        value, gate = update or (None, None)
        self.library.norm(out, x, value, gate, weight, scale, shift, eps, center, self._stream())
        return out

    def add(self, x: Tensor, value: Tensor, gate: Tensor | None = None, alpha: float = 1.0) -> None:
        self.library.combine(x, x, value, gate, None, alpha, self._stream())

    def copy(self, x: Tensor, out: Tensor) -> Tensor:
        self.library.combine(out, None, x, None, None, 1.0, self._stream())
        return out

    def head_norm_rope(
        self, qk: Tensor, q_heads: int, q_weight: Tensor, k_weight: Tensor, rope: Tensor, eps: float, *, halves: bool
    ) -> None:
        self.library.head_norm_rope(qk, q_weight, k_weight, rope, q_heads, eps, halves, self._stream())

    def swiglu(self, gate: Tensor, up: Tensor | None, out: Tensor) -> Tensor:
        self.library.swiglu(out, gate, up, self._stream())
        return out

    def group_stats(self, x: Tensor, groups: int, prior: Tensor | None = None) -> Tensor:
        height, width, channels = x.shape
        stats = self.empty(groups, 3, dtype=F32)
        scratch = self.empty(min(self.shares, -(-height * width // 64)), 2 * channels, dtype=F32)
        self.library.group_stats(stats, x.flatten(0, 1), prior, scratch, self._stream())
        return stats

    def group_norm(self, x: Tensor, stats: Tensor, weight: Weight, eps: float, *, silu: bool) -> Tensor:
        out = self.empty(*x.shape)
        self.library.group_norm(
            out.flatten(0, 1), x.flatten(0, 1), stats, weight.data, weight.bias, eps, silu, self._stream()
        )
        return out

    def upsample(self, x: Tensor) -> Tensor:
        height, width, channels = x.shape
        out = self.empty(2 * height, 2 * width, channels)
        self.library.upsample(out.flatten(0, 1), x.flatten(0, 1), width, self._stream())
        return out
