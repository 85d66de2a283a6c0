"""The checks and launches of the kernels that CUDA and HIP share, for every route: NVRTC, nvcc and hipcc."""

import struct
from collections.abc import Iterator
from itertools import product

import torch

from iris_cli.kernels.backends.cuda.launch import Arguments, Kernel, Launch, Launcher, launches
from iris_cli.kernels.backends.cuda.shapes import LANES, NORM_VALUES, aligned, ceil, holding_rows
from iris_cli.kernels.backends.native import check
from iris_cli.kernels.backends.native.check import BF16, FLOATS
from iris_cli.kernels.backends.native.library import ACTIVATION_NUMBERS, FORMAT_NUMBERS, Optional
from iris_cli.kernels.contract import F32, Activation, Tensor
from iris_cli.kernels.runtime import xoshiro

THREADS, TILE_WIDTH = 256, 128  # as in common.cuh
PACKS = (8, 1)  # the values that a thread moves at once: 8 where every matrix is aligned for it


def all_kernels() -> list[Kernel]:
    """Every instantiation that a launch below may name."""
    of, typed = Kernel.of, list(product(FLOATS, PACKS))
    files = {"elementwise": "upsample rescale", "rows": "softmax", "group_norm": "channel_sums group_norm"}
    return [
        *(of(file, name, *each) for file, names in files.items() for name in names.split() for each in typed),
        *(of("elementwise", "combine", *each) for each in product(FLOATS, FLOATS, PACKS)),
        *(of("elementwise", "activate", *each) for each in product(FLOATS, PACKS, ACTIVATION_NUMBERS.values())),
        *(of("normalize", "normalize", *each) for each in typed),
        *(of("rows", "rope", *each) for each in product(FLOATS, (4, 1), (False, True))),
        *(of("rows", "norm", *each, False) for each in product(FLOATS, (4, 1))),
        *(of("group_norm", "group_totals", dtype) for dtype in FLOATS),
        *(of("dequantize", "dequantize", *each) for each in product(FLOATS, FORMAT_NUMBERS.values())),
        of("xoshiro", "normals"),
    ]


def usual_kernels(dtype: torch.dtype) -> list[Kernel]:
    """Those that nearly every image needs, about in the order that it does."""
    of = Kernel.of
    return [
        *(of("elementwise", "combine", *types, 8) for types in product((F32, dtype), repeat=2)),
        of("rows", "norm", dtype, 4, False),
        *(of("rows", "rope", dtype, 4, halves) for halves in (True, False)),
        of("elementwise", "activate", dtype, 8, ACTIVATION_NUMBERS["silu"]),
        of("elementwise", "upsample", dtype, 8),
        of("xoshiro", "normals"),
        *(of("group_norm", name, dtype, 8) for name in ("channel_sums", "group_norm")),
        of("group_norm", "group_totals", dtype),
        of("rows", "softmax", dtype, 8),
        of("elementwise", "combine", dtype, dtype, 1),
    ]


class GpuLibrary(Launcher):
    @launches
    def combine(
        self, out: Tensor, base: Optional, value: Tensor, gate: Optional, bias: Optional, alpha: float
    ) -> Iterator[Launch]:
        check.combine(out, base, value, gate, bias)
        matrices = (out, base, value, gate, bias)
        kernel = Kernel.of("elementwise", "combine", out.dtype, value.dtype, pack := _pack(*matrices))
        yield Launch(kernel, *_tiles(out, pack), (*matrices, float(alpha)))

    @launches
    def activate(self, out: Tensor, x: Tensor, times: Optional, function: Activation) -> Iterator[Launch]:
        check.activate(out, x, times)
        pack = _pack(*(matrices := (out, x, times)))
        kernel = Kernel.of("elementwise", "activate", out.dtype, pack, ACTIVATION_NUMBERS[function])
        yield Launch(kernel, *_tiles(out, pack), matrices)

    @launches
    def normalize(self, out: Tensor, x: Tensor, like: Optional, weight: Optional, silu: bool) -> Iterator[Launch]:
        check.normalize(out, x, like, weight)
        pack = _pack(*(matrices := (out, x, like, weight)))
        lanes = _power_of_two(out.shape[1] // (5 * pack), LANES)  # a few packs each, so that hardly a lane idles
        grid, block = (ceil(len(out), THREADS // lanes), 1), (lanes, THREADS // lanes)
        yield Launch(Kernel.of("normalize", "normalize", out.dtype, pack), grid, block, (*matrices, bool(silu)))

    @launches
    def upsample(
        self, out: Tensor, phases: Tensor, bias: Optional, skip: Optional, width: int, frames: int
    ) -> Iterator[Launch]:
        check.upsample(out, phases, bias, skip, width, frames)
        kernel = Kernel.of("elementwise", "upsample", out.dtype, pack := _pack(out, phases, bias))
        yield Launch(kernel, *_tiles(out, pack), (out, phases, bias, skip, width, frames))

    @launches
    def rescale(self, out: Tensor, x: Tensor, row_scales: Tensor, col_scales: Tensor) -> Iterator[Launch]:
        """`out = x * row_scales * col_scales`, where x is bf16 and may be `out` itself."""
        rows, cols = check.matrix(out)
        check.shaped(rows, cols, BF16, x)
        check.shaped(rows, 1, F32, row_scales)
        check.shaped(1, cols, F32, col_scales)
        matrices, pack = (out, x, row_scales, col_scales), _pack(out, x, col_scales)
        yield Launch(Kernel.of("elementwise", "rescale", out.dtype, pack), *_tiles(out, pack), matrices)

    @launches
    def dequantize(
        self, out: Tensor, data: Tensor, scales: Optional, run_scales: Optional, form: str
    ) -> Iterator[Launch]:
        check.dequantize(out, data, scales, run_scales, form)
        matrices = (out, data, scales, run_scales)
        check.require(_pack(out) == 8, "aligned rows to dequantise into")
        yield Launch(Kernel.of("dequantize", "dequantize", out.dtype, FORMAT_NUMBERS[form]), *_tiles(out, 8), matrices)

    @launches
    def norm(
        self,
        out: Tensor,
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
    ) -> Iterator[Launch]:
        check.norm(out, x, value, gate, value_weight, weight, scale, shift)
        update, affine = (value, gate, value_weight), (weight, scale, shift)
        kernel = Kernel.of("rows", "norm", out.dtype, pack := 4 if aligned(out, x, *update, *affine) else 1, False)
        arguments: Arguments = (out, None, x, *update, float(value_eps), *affine, float(eps), bool(center), 0, False)
        yield Launch(kernel, *holding_rows(out, NORM_VALUES[pack]), arguments, overlaps=True)

    @launches
    def head_norm_rope(
        self, qk: Tensor, q_weight: Tensor, k_weight: Tensor, rope: Tensor, q_heads: int, eps: float, halves: bool
    ) -> Iterator[Launch]:
        check.head_norm_rope(qk, q_weight, k_weight, rope)
        matrices, size = (qk, q_weight, k_weight, rope), rope.shape[1]
        pairs = 4 if _pack(*matrices) == 8 else 1
        lanes = _power_of_two(size // (2 * pairs), LANES)
        grid, block = (len(qk), ceil(qk.shape[1] // size, THREADS // lanes)), (lanes, THREADS // lanes)
        kernel = Kernel.of("rows", "rope", qk.dtype, pairs, halves)
        yield Launch(kernel, grid, block, (*matrices, q_heads, float(eps)), overlaps=True)

    @launches
    def softmax(self, out: Tensor, x: Tensor, scale: float) -> Iterator[Launch]:
        """`out = softmax(scale * x)` along each row."""
        check.shaped(*check.matrix(out), F32, x)
        pack = _pack(*(matrices := (out, x)))
        grid, block = (len(out), 1), (min(512, ceil(out.shape[1] // pack, LANES) * LANES), 1)
        yield Launch(Kernel.of("rows", "softmax", out.dtype, pack), grid, block, (*matrices, float(scale)))

    @launches
    def group_stats(self, stats: Tensor, x: Tensor, prior: Optional, scratch: Tensor) -> Iterator[Launch]:
        check.group_stats(stats, x, prior, scratch)
        pack, size = _pack(x), x.shape[1] // len(stats)
        (_, across), block = _tiles(x, pack)
        sums = Kernel.of("group_norm", "channel_sums", x.dtype, pack)
        yield Launch(sums, (len(scratch), across), block, (scratch, x, size))
        totals = Kernel.of("group_norm", "group_totals", x.dtype)
        yield Launch(totals, (len(stats), 1), (1024, 1), (stats, x, prior, scratch, size))

    @launches
    def group_norm(
        self, out: Tensor, x: Tensor, stats: Tensor, weight: Tensor, bias: Optional, eps: float, silu: bool
    ) -> Iterator[Launch]:
        check.group_norm(out, x, stats, weight, bias)
        pack = _pack(out, x, weight, bias)
        arguments: Arguments = (out, x, stats, weight, bias, x.shape[1] // len(stats), float(eps), bool(silu))
        yield Launch(Kernel.of("group_norm", "group_norm", out.dtype, pack), *_tiles(out, pack, 4), arguments)

    @launches
    def normals(self, out: Tensor, seed: int, rows: int, cols: int, width: int) -> Iterator[Launch]:
        """A picture of that width, picked from a draw of `rows` by `cols` for each channel."""
        pixels, channels = check.matrix(out, (F32,))
        check.require(
            0 < width <= cols and pixels % width == 0 and pixels // width <= rows, "a picture within the draw"
        )
        arguments: Arguments = out, struct.pack("4Q", *xoshiro.first_state(seed)), rows, cols, width
        yield Launch(Kernel.of("xoshiro", "normals"), (ceil(pixels // width * channels, 64), 1), (64, 1), arguments)


def _pack(*matrices: Optional) -> int:
    return 8 if aligned(*matrices) else 1


def _power_of_two(at_least: int, cap: int) -> int:
    return min(cap, 1 << max(0, at_least - 1).bit_length())


def _tiles(x: Tensor, pack: int, rows_per_thread: int = 1) -> tuple[tuple[int, int], tuple[int, int]]:
    """The grid and the block, with a thread for each pack."""
    packs = x.shape[1] // pack
    across = _power_of_two(packs, TILE_WIDTH)
    down = THREADS // across
    return (ceil(len(x), down * rows_per_thread), ceil(packs, across)), (across, down)
