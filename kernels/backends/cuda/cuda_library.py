"""All of the `cuda` backend's kernels: those that HIP shares, and those for NVIDIA's matrix units."""

import struct
from collections.abc import Iterator

import torch

from iris_cli.kernels.backends.cuda import library
from iris_cli.kernels.backends.cuda.int8_attention_library import DTYPES, Int8AttentionLibrary, int8_attention_kernels
from iris_cli.kernels.backends.cuda.launch import Arguments, Kernel, Launch, Route, TileMap, launches
from iris_cli.kernels.backends.cuda.matmul_library import GATED_TILE, MatmulLibrary, hopper_kernel, matmul_kernels
from iris_cli.kernels.backends.cuda.shapes import aligned, ceil, on_hopper
from iris_cli.kernels.backends.cuda.sources import HOPPER
from iris_cli.kernels.backends.native import check
from iris_cli.kernels.backends.native.check import BF16
from iris_cli.kernels.contract import Tensor

HOPPER_ATTENTION = {causal: Kernel.of("attention", "hopper::attention", causal) for causal in (True, False)}


def all_kernels(arch: int) -> list[Kernel]:
    """Every instantiation that a launch may name."""
    rounded = dict.fromkeys(each for dtype in DTYPES for each in int8_attention_kernels(arch, dtype))
    exact = HOPPER_ATTENTION.values() if arch == HOPPER else ()
    return [*library.all_kernels(), *matmul_kernels(arch), *rounded, *exact]


def usual_kernels(arch: int, dtype: torch.dtype) -> list[Kernel]:
    """Those that nearly every image needs. Hopper's take the longest to compile, so they come first."""
    own = [*HOPPER_ATTENTION.values(), hopper_kernel(BF16, GATED_TILE, "swiglu")]
    return (own if arch == HOPPER and dtype == BF16 else []) + library.usual_kernels(dtype)


class CudaLibrary(library.GpuLibrary, MatmulLibrary, Int8AttentionLibrary):
    def __init__(self, route: Route, device: torch.device, arch: int) -> None:
        super().__init__(route, device)
        self.arch, self.overlaps = arch, arch == HOPPER

    @launches
    def hopper_attention(self, out: Tensor, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Iterator[Launch]:
        """For heads that are 128 wide."""
        (rows, cols), (keys, key_cols) = check.matrix(q), check.matrix(k)
        check.require(key_cols % 128 == 0 and cols % key_cols == 0, "whole heads of 128")
        check.shaped(rows, cols, BF16, out, q, broadcast=False)
        check.shaped(keys, key_cols, BF16, k, v, broadcast=False)
        check.require(aligned(out, q, k, v), "rows on 16-byte boundaries")
        tasks = struct.pack("3i", rows, cols // 128, cols // key_cols)
        arguments: Arguments = (TileMap(k, 144), TileMap(v, 144), out, q, keys, tasks)
        halves = 2 * ceil(cols // 128 * ceil(rows, 128), 2)  # a task may be given out twice
        yield on_hopper(HOPPER_ATTENTION[causal], halves, arguments, 6 * 2 * 144)
