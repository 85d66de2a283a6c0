"""The `cuda` backend's matmuls: our own for int8 and on Hopper, with their epilogues, and cuBLAS for the rest."""

from dataclasses import replace
from functools import cached_property

import torch
from torch.utils.weak import WeakIdKeyDictionary

from iris_cli.errors import IrisError, first_line
from iris_cli.kernels.backends.cuda.cuda_library import CudaLibrary
from iris_cli.kernels.backends.cuda.gpu import GpuOps
from iris_cli.kernels.backends.cuda.matmul_library import RUN, WIDEST, Epilogue, usual_8bit_kernels
from iris_cli.kernels.backends.cuda.shapes import aligned
from iris_cli.kernels.backends.cuda.sources import HOPPER
from iris_cli.kernels.backends.native.backend import NO_UPDATE
from iris_cli.kernels.backends.native.check import BF16
from iris_cli.kernels.contract import F32, Activation, Operand, Scaled, Tensor, Update, Weight
from iris_cli.kernels.quant.quantize import ROTATIONS
from iris_cli.kernels.runtime.device import is_out_of_memory
from iris_cli.kernels.weights import Lora, Patch, Stacked

HOPPER_ROWS = 1024  # below it, too few of our tiles fill the GPU's last wave in bf16, and cuBLAS wins
NARROW_BIASES = WeakIdKeyDictionary()


class MatmulOps(GpuOps):
    library: CudaLibrary
    arch: int
    quantizes_as_it_writes = True

    # Weights

    def _multiplies(self, kind: str, rotation: int, rows: int, cols: int) -> bool:
        if kind == "fp8":
            return self.arch >= 89 and self.dtype == BF16 and rows % 16 == cols % 16 == 0 and cols <= WIDEST
        return rotation in (0, *ROTATIONS) and rows % 8 == cols % RUN == 0 and cols <= WIDEST

    def _in_8_bits(self, scaled: Scaled, bias: Tensor | None, loras: tuple[Lora, ...]) -> Weight:
        """Its kernels start to compile while the other weights load."""
        self.library.route.expect(usual_8bit_kernels(self.arch, self.dtype, scaled.kind))
        return super()._in_8_bits(scaled, bias, loras)

    def place_patch(self, patch: Patch, weight: Weight) -> Patch:
        """Ordinary LoRAs become one, which our matmuls add in their epilogue."""
        placed = super().place_patch(patch, weight)
        if not Stacked.takes(patch) or not (weight.kind or (self._on_hopper and _dense(weight))):
            return placed
        lora = Stacked.of(placed.loras, weight.rows)
        if weight.kind:
            right = self._quantized(lora.right, weight.kind, weight.rotation)
            lora = replace(lora, right=right.data, scales=right.scales)
        return replace(placed, loras=(lora,))

    def patch_footprint(self, patch: Patch, weight: Weight) -> int:
        stacked = Stacked.rank(patch.loras) * (weight.rows + weight.parts[0].shape[1]) if Stacked.takes(patch) else 0
        return max(self.dtype.itemsize * stacked, super().patch_footprint(patch, weight))

    # 8-bit inputs

    def _quantized(self, x: Tensor, kind: str, rotation: int) -> Scaled:
        return self._quantize_into(self._scaled(len(x), x.shape[1], kind, rotation), None, x)

    def _quantize_into(
        self,
        out: Scaled,
        lead: Tensor | None,
        x: Tensor,
        times: Tensor | None = None,
        function: Activation | None = None,
    ) -> Scaled:
        if x.shape[1] % RUN or not aligned(lead, x, times):
            whole = self.empty(*out.data.shape, dtype=x.dtype)
            if function is None:
                self.copy(x, self._after(lead, whole))
            else:
                super().activate(function, x, whole, times, lead)
            lead, x, times, function = None, whole, None, None
        self.library.quantize(out.data, out.scales, out.rotation, lead, x, times, function)
        return out

    def activate(
        self, function: Activation, x: Tensor, out: Operand, times: Tensor | None = None, lead: Tensor | None = None
    ) -> Operand:
        if isinstance(out, Scaled):
            return self._quantize_into(out, lead, x, times, function)
        return super().activate(function, x, out, times, lead)

    def _quantized_norm(
        self,
        x: Tensor,
        out: Scaled,
        update: Update | None,
        vectors: tuple[Tensor | None, Tensor | None, Tensor | None],
        eps: float,
        center: bool,
    ) -> None:
        target, (value, gate, value_weight, value_eps) = (out.data, out.scales, out.rotation), update or NO_UPDATE
        self.library.quantized_norm(*target, x, value, gate, value_weight, value_eps, *vectors, eps, center, self.dtype)

    # Matmuls

    def linear(self, x: Operand, weight: Weight, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = self.empty(len(x), weight.rows)
        if weight.scales is None and not weight.loras:
            assert isinstance(x, Tensor)
            if weight.bias is not None and _suits_cublas_epilogue(x, weight, out):
                return torch.addmm(_narrow_bias(weight.bias, x.dtype), x, weight.data.T, out=out)
        elif self._fuses(x, weight, out):
            self._fused(x, weight, out, "plain")
            return out
        elif isinstance(lora := weight.loras and weight.loras[0], Stacked) and weight.kind:
            self._scaled_matmul(x := self._input(x, weight), weight, out)
            return out.addmm_(self._hidden(x, lora).to(out.dtype), lora.left.T.to(out.dtype))
        return super().linear(x, weight, out)

    def activated_linear(self, function: Activation, x: Operand, weight: Weight, out: Operand) -> Operand:
        if function == "gelu_tanh":  # the one that runs at every step
            if self._fuses(x, weight, out):
                return self._fused(x, weight, out, function)
            plain = isinstance(x, Tensor) and isinstance(out, Tensor) and _suits_cublas_epilogue(x, weight, out)
            if plain and weight.bias is not None:
                assert isinstance(x, Tensor) and isinstance(out, Tensor)
                bias = _narrow_bias(weight.bias, x.dtype)
                return torch._addmm_activation(bias, x, weight.data.T, use_gelu=True, out=out)
        return super().activated_linear(function, x, weight, out)

    def gated_linear(self, x: Operand, weight: Weight, out: Operand, lead: Tensor | None = None) -> Operand:
        if weight.rows % 16 == 0 and self._fuses(x, weight, out) and aligned(lead):
            return self._fused(x, weight, out, "swiglu", lead)
        return super().gated_linear(x, weight, out, lead)

    @property
    def _on_hopper(self) -> bool:
        return self.arch == HOPPER and self.dtype == BF16

    def _fuses(self, x: Operand, weight: Weight, out: Operand) -> bool:
        """Whether one of our kernels does the whole layer."""
        if weight.loras and not (isinstance(weight.loras[0], Stacked) and self._adds_loras):
            return False
        if isinstance(out, Tensor) and not (aligned(out) and (out.dtype == self.dtype or weight.kind == "int8")):
            return False
        if weight.scales is not None:
            return self._on_hopper or weight.kind == "int8"
        assert isinstance(x, Tensor)
        large = len(x) >= HOPPER_ROWS or bool(weight.loras)
        return self._on_hopper and large and _dense(weight) and x.dtype == BF16 and aligned(x) and weight.rows % 8 == 0

    @property
    def _adds_loras(self) -> bool:
        """Whether the matrix units multiply this type."""
        return self.dtype == torch.float16 or (self.dtype == BF16 and self.arch >= 80)

    def _fused(
        self, x: Operand, weight: Weight, out: Operand, epilogue: Epilogue, lead: Tensor | None = None
    ) -> Operand:
        if isinstance(out, Scaled):  # a row's scale needs all of the row, which no tile has
            whole = self.empty(len(x), weight.rows // 2 if epilogue == "swiglu" else weight.rows)
            self._fused(x, weight, whole, epilogue)
            return self._quantize_into(out, lead, whole)
        x = x if weight.scales is None else self._input(x, weight)
        data, scales = (x.data, x.scales) if isinstance(x, Scaled) else (x, None)
        lora = weight.loras[0] if weight.loras else None
        assert lora is None or isinstance(lora, Stacked)
        hidden, up = (None, None) if lora is None else (self._hidden(x, lora), lora.left)
        after = weight.bias, hidden, up, epilogue
        if self._on_hopper and out.dtype == BF16:
            self.library.hopper_matmul(out, lead, data, scales, weight.data, weight.scales, *after)
        else:
            assert scales is not None and weight.scales is not None
            self.library.int8_matmul(self._after(lead, out), data, scales, weight.data, weight.scales, *after)
        return out

    def _hidden(self, x: Operand, lora: Stacked) -> Tensor:
        """x in the LoRA's few dimensions."""
        right, out = Weight((lora.right,), scales=lora.scales), self.empty(len(x), len(lora.right))
        if self._on_hopper:
            self._fused(x, right, out, "plain")
            return out
        return self.linear(x, right, out)

    def _scaled_matmul(self, x: Operand, weight: Weight, out: Tensor) -> None:
        weight = replace(weight, loras=(), gains=())
        if self._fuses(x, weight, out):
            self._fused(x, weight, out, "plain")
        elif self._fuses(x, weight, whole := self.empty(*out.shape)):
            self._fused(x, weight, whole, "plain")
            self.copy(whole, out)
        else:
            self._fp8_matmul(self._input(x, weight), weight, whole, out)

    def _fp8_matmul(self, x: Scaled, weight: Weight, sums: Tensor, out: Tensor) -> None:
        """torch for Windows has none that takes a scale for each row and column, so those follow on every system."""
        assert weight.scales is not None
        try:
            torch._scaled_mm(x.data, weight.data.T, self._one, self._one, out_dtype=BF16, use_fast_accum=True, out=sums)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise IrisError(f"FP8 matmuls fail here ({first_line(error)}); pass --quantize int8 or none") from error
        self.library.rescale(out, sums, x.scales, weight.scales.view(1, -1))
        if weight.bias is not None:
            self._finish(out, weight.bias, None)

    @cached_property
    def _one(self) -> Tensor:
        return self.empty(1, 1, dtype=F32).fill_(1)

    def _widens(self) -> bool:
        return self.arch >= 80 or self.dtype == torch.float16

    def _matmul(self, x: Tensor, matrix: Tensor, out: Tensor) -> None:
        if out.dtype == x.dtype:
            torch.mm(x, matrix.T, out=out)
        else:
            torch.mm(x, matrix.T, out_dtype=F32, out=out)


def _dense(weight: Weight) -> bool:
    """Whether it is one matrix of plain values."""
    return len(weight.parts) == 1 and isinstance(weight.parts[0], Tensor)


def _narrow_bias(bias: Tensor, dtype: torch.dtype) -> Tensor:
    """As cuBLAS takes it. It is cast once, and kept for as long as the bias is."""
    if dtype == F32:
        return bias[0]
    narrow: Tensor | None = NARROW_BIASES.get(bias)
    if narrow is None or narrow.dtype != dtype:
        NARROW_BIASES[bias] = narrow = bias[0].to(dtype)
    return narrow


def _suits_cublas_epilogue(x: Tensor, weight: Weight, out: Tensor) -> bool:
    """Whether cuBLAS can add the bias as it writes the product. It takes one of x's type."""
    whole = out.dtype == x.dtype and out.is_contiguous()
    return _dense(weight) and weight.data.dtype == x.dtype and whole and len(x) > 1 and not weight.loras
