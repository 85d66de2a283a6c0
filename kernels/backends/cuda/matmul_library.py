"""The checks and launches of our own matmuls, and of the kernels that write their 8-bit inputs. NVIDIA's GPUs only."""

import struct
from collections.abc import Iterator
from functools import cached_property
from itertools import product
from typing import Literal, get_args

import torch

from iris_cli.kernels.backends.cuda.launch import Arguments, Kernel, Launch, Launcher, Rest, TileMap, launches
from iris_cli.kernels.backends.cuda.shapes import NORM_VALUES, QUANTIZER_VALUES, aligned, ceil, holding_rows, on_hopper
from iris_cli.kernels.backends.cuda.sources import HOPPER
from iris_cli.kernels.backends.native import check
from iris_cli.kernels.backends.native.check import BF16, FLOATS
from iris_cli.kernels.backends.native.library import ACTIVATION_NUMBERS, Optional, View
from iris_cli.kernels.contract import F32, Activation, Tensor
from iris_cli.kernels.quant.quantize import KINDS, ROTATIONS

Epilogue = Literal["plain", "gelu_tanh", "swiglu"]  # in the order of their numbers in mma.cuh
INT8, FP8 = KINDS["int8"], KINDS["fp8"]
RUN = 16  # rows of 8-bit values are whole runs of this many
WIDEST = 1024 * QUANTIZER_VALUES  # row that can be quantised
TOKENS = 128  # in a tile of the int8 matmul
Tile = tuple[int, int]  # on Hopper: its tokens, and its rows of the weight
GATED_TILE = (128, 256)  # its epilogue is long, and this tile's is hidden behind the next one's steps
HOPPER_TILES = ((192, 192), GATED_TILE, (128, 128), (64, 64))
# The cycles that a step takes. The small tiles wait for their data, and the wide one has gaps in its multiplying.
CYCLES = {(192, 192): 1152, (128, 256): 1070, (128, 128): 640, (64, 64): 320}


def matmul_kernels(arch: int) -> list[Kernel]:
    """Every instantiation that a launch below may name."""
    found = [*(each for dtype in FLOATS for each in _quantizers(dtype)), *_int8_kernels(arch)]
    types = (BF16, INT8, FP8) if arch == HOPPER else ()
    return found + [each for dtype in types for each in _hopper_kernels(dtype, "plain", "gelu_tanh")]


def usual_8bit_kernels(arch: int, dtype: torch.dtype, kind: str) -> list[Kernel]:
    if arch == HOPPER and dtype == BF16:
        return [*_quantizers(dtype), *_hopper_kernels(KINDS[kind], "plain")]
    return [*_quantizers(dtype), *(_int8_kernels(arch) if kind == "int8" else ())]


def hopper_kernel(dtype: torch.dtype, tile: Tile, epilogue: Epilogue) -> Kernel:
    number = get_args(Epilogue).index(epilogue)
    return Kernel.of("hopper_matmul", "hopper::matmul", dtype, tile[0] // 64, tile[1], number)


def _hopper_kernels(dtype: torch.dtype, *ungated: Epilogue) -> list[Kernel]:
    return [hopper_kernel(dtype, *each) for each in (*product(HOPPER_TILES, ungated), (GATED_TILE, "swiglu"))]


def _quantizers(dtype: torch.dtype) -> list[Kernel]:
    plain, activating = (Kernel.of("quantize", "quantize", dtype, each) for each in (False, True))
    return [plain, activating, Kernel.of("rows", "norm", dtype, 4, True)]


def _int8_stages(arch: int) -> dict[int, int]:
    """By the tile's width: as many as fit a GeForce card's shared memory.

    On sm_75 the next tile waits in registers, and the narrow tile's fewer threads would have too few of those.
    """
    return {256: 4, 128: 6} if arch >= 80 else {256: 2}


def _int8_kernels(arch: int) -> list[Kernel]:
    return [Kernel.of("int8_matmul", "mma::int8_matmul", *tile) for tile in _int8_stages(arch).items()]


class MatmulLibrary(Launcher):
    arch: int

    @cached_property
    def processors(self) -> int:
        return torch.cuda.get_device_properties(self.device).multi_processor_count

    @launches
    def quantize(
        self,
        out: Tensor,
        scales: Tensor,
        rotation: int,
        lead: Optional,
        x: Optional,
        times: Optional,
        function: Activation | None,
    ) -> Iterator[Launch]:
        """`lead` and then `function(x) * times`, in the 8 bits of `out`'s type. Any but one of those may be absent."""
        _check_target(out, scales, rotation)
        first = x if lead is None else lead
        check.require(first is not None, "an input")
        assert first is not None
        check.require(View.of(lead).cols % RUN == 0 and aligned(lead, x, times), "inputs in aligned runs")
        rest = out.shape[1] - View.of(lead).cols
        check.require(View.of(x).cols == rest, "inputs that fill the output")
        check.shaped(len(out), check.matrix(first)[1], first.dtype, lead, broadcast=False)
        check.shaped(len(out), rest, first.dtype, x, times, broadcast=False)
        kernel = Kernel.of("quantize", "quantize", first.dtype, function is not None)
        number = 0 if function is None else ACTIVATION_NUMBERS[function]
        arguments: Arguments = (out, scales, lead, x, times, number, rotation, out.dtype == FP8)
        yield Launch(kernel, *holding_rows(out, QUANTIZER_VALUES), arguments, overlaps=True)

    @launches
    def quantized_norm(
        self,
        out: Tensor,
        scales: Tensor,
        rotation: int,
        x: Tensor,
        value: Optional,
        gate: Optional,
        value_weight: Optional,
        value_eps: float,
        weight: Optional,
        scale: Optional,
        shift: Optional,
        eps: float,
        center: bool,
        dtype: torch.dtype,
    ) -> Iterator[Launch]:
        """`norm`, in the 8 bits of `out`'s type. `dtype` is that of `value`."""
        rows, cols = _check_target(out, scales, rotation)
        update, affine = (value, gate, value_weight), (weight, scale, shift)
        check.shaped(rows, cols, dtype, value)
        check.shaped(1, cols, F32, gate, value_weight)
        check.shaped(rows, cols, F32, x, *affine)
        check.require(aligned(x, *update, *affine), "rows on 16-byte boundaries")
        arguments: Arguments = (out, scales, x, *update, float(value_eps), *affine, float(eps), bool(center))
        arguments += (rotation, out.dtype == FP8)
        kernel = Kernel.of("rows", "norm", dtype, 4, True)
        yield Launch(kernel, *holding_rows(out, NORM_VALUES[4]), arguments, overlaps=True)

    @launches
    def int8_matmul(
        self,
        out: Tensor,
        x: Tensor,
        x_scales: Tensor,
        weight: Tensor,
        weight_scales: Tensor,
        bias: Optional,
        hidden: Optional,
        up: Optional,
        epilogue: Epilogue,
    ) -> Iterator[Launch]:
        """The epilogue of `x @ weight.T + bias + hidden @ up.T`. SwiGLU takes the first half of that as its gate."""
        check.matrix(x, (INT8,))
        cols = _check_matmul(out, 0, x, x_scales, weight, weight_scales, bias, hidden, up, epilogue)
        check.require(View.of(hidden).cols % 32 == 0, "a rank that is a multiple of 32")
        check.require(hidden is None or hidden.dtype == torch.float16 or self.arch >= 80, "f16 LoRAs before sm_80")

        down, number, stages = ceil(len(x), TOKENS), get_args(Epilogue).index(epilogue), _int8_stages(self.arch)
        across = {width: ceil(cols, width // 2 if epilogue == "swiglu" else width) for width in stages}

        def shares(wide: int) -> dict[int, range]:
            """The tiles of tokens that each width takes. Narrow ones fill a last wave better."""
            return dict(zip(stages, (range(wide), range(wide, down)), strict=False))

        def time(wide: int) -> int:
            """A narrow tile takes half as long as a wide one, and a tenth more for what it reads twice."""
            return sum(ceil(len(own) * across[w], self.processors) * (w + 32) for w, own in shares(wide).items())

        wide = min(range(down, -1, -1), key=time) if len(stages) > 1 else down
        for width, own in shares(wide).items():
            if own:
                grid = (len(own) * across[width], 1)
                arguments: Arguments = (out, x, x_scales, weight, weight_scales, bias, hidden, up, number, own.start)
                kernel = Kernel.of("int8_matmul", "mma::int8_matmul", width, stages[width])
                yield Launch(kernel, grid, (width, 1), arguments, stages[width] * (TOKENS + width) * 64)

    @launches
    def hopper_matmul(
        self,
        out: Tensor,
        lead: Optional,
        x: Tensor,
        x_scales: Optional,
        weight: Tensor,
        weight_scales: Optional,
        bias: Optional,
        hidden: Optional,
        up: Optional,
        epilogue: Epilogue,
    ) -> Iterator[Launch]:
        """`lead`, if any, and then what `int8_matmul` gives, in bf16. x may also be FP8, or bf16 without scales."""
        check.matrix(x, (BF16, INT8, FP8))
        first, gated = View.of(lead).cols, epilogue == "swiglu"
        cols = _check_matmul(out, first, x, x_scales, weight, weight_scales, bias, hidden, up, epilogue)
        check.shaped(len(x), first, BF16, lead, broadcast=False)
        check.require(aligned(lead) and out.dtype == BF16 == (out if up is None else up).dtype, "aligned bf16")

        def tiles(tile: Tile) -> tuple[int, int]:
            return ceil(len(x), tile[0]), ceil(cols, tile[1] // 2 if gated else tile[1])

        def tasks(tile: Tile) -> int:
            down, across = tiles(tile)
            return down // 2 * across + down % 2 * ceil(across, 2)

        def time(tile: Tile) -> int:
            return ceil(tasks(tile), self.processors // 2) * CYCLES[tile]

        tokens, width = tile = GATED_TILE if gated else min(HOPPER_TILES, key=time)
        maps = TileMap(x, tokens), TileMap(weight, width // 2), TileMap(hidden, tokens), TileMap(up, width // 2)
        sizes = struct.pack("2i", *tiles(tile)), ceil(x.shape[1] * x.itemsize, 128), View.of(hidden).cols
        arguments: Arguments = (*maps, Rest(out, first), lead, x_scales, weight_scales, bias, *sizes)
        kernel, lines = hopper_kernel(x.dtype, tile, epilogue), (196 << 10) // 128 // sum(tile) * sum(tile)
        yield on_hopper(kernel, tasks(tile), arguments, lines, tokens // 64)


def _check_target(out: Tensor, scales: Tensor, rotation: int) -> tuple[int, int]:
    """Its rows and columns."""
    rows, cols = check.matrix(out, (INT8, FP8))
    check.shaped(rows, 1, F32, scales, broadcast=False)
    check.require(rotation == 0 or (rotation in ROTATIONS and out.dtype == INT8), "a known rotation")
    check.require(aligned(out) and cols % max(rotation, RUN) == 0, "rows of whole groups")
    return rows, cols


def _check_matmul(
    out: Tensor,
    first: int,
    x: Tensor,
    x_scales: Optional,
    weight: Tensor,
    weight_scales: Optional,
    bias: Optional,
    hidden: Optional,
    up: Optional,
    epilogue: Epilogue,
) -> int:
    """The columns that it writes, from the `first` on."""
    (rows, inner), cols = x.shape, check.matrix(out)[1] - first
    sums = 2 * cols if epilogue == "swiglu" else cols
    check.shaped(rows, first + cols, out.dtype, out, broadcast=False)
    check.shaped(sums, inner, x.dtype, weight, broadcast=False)
    check.shaped(1, sums, F32, bias)
    for scales, count in ((x_scales, rows), (weight_scales, sums)):
        check.require((scales is not None) == (x.itemsize == 1), "scales with 8 bits, and only there")
        check.shaped(count, 1, F32, scales, broadcast=False)
        check.require(scales is None or scales.is_contiguous(), "contiguous scales")
    check.require((hidden is None) == (up is None), "both halves of a LoRA")
    if hidden is not None:
        rank = check.matrix(hidden, (BF16, torch.float16))[1]
        check.shaped(rows, rank, hidden.dtype, hidden, broadcast=False)
        check.shaped(sums, rank, hidden.dtype, up, broadcast=False)
    check.require(aligned(out, x, weight, hidden, up), "rows on 16-byte boundaries")
    return cols
