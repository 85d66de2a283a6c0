"""The alignment and the launch shapes that several kernels share."""

from iris_cli.kernels.backends.cuda.launch import Arguments, Kernel, Launch
from iris_cli.kernels.backends.native import check
from iris_cli.kernels.contract import Tensor

LANES = 32  # as in platform.cuh
# The values of a row that a thread holds: in a norm, by the size of its packs, and in the quantiser.
NORM_VALUES, QUANTIZER_VALUES = {4: 16, 1: 8}, 32
HOPPER_GROUP, HOPPER_LINE = 128, 128  # kGroup and kLine in hopper.cuh


def ceil(a: int, b: int) -> int:
    return -(-a // b)


def aligned(*matrices: Tensor | None) -> bool:
    """Whether all rows start on 16-byte boundaries and are whole packs: of 8 values, or of 16 if those are bytes."""
    for x in matrices:
        if x is not None:
            (rows, cols), pack = x.shape, 16 if x.itemsize == 1 else 8
            if x.data_ptr() % 16 or cols % pack or (rows > 1 and x.stride(0) % pack):
                return False
    return True


def holding_rows(x: Tensor, values: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The grid and the block, with a block for each row and a thread for that many of its values."""
    check.require(x.shape[1] <= 1024 * values, "shorter rows")
    return (len(x), 1), (ceil(x.shape[1], values * LANES) * LANES, 1)


def on_hopper(kernel: Kernel, tasks: int, arguments: Arguments, ring_lines: int, groups: int = 2) -> Launch:
    shared = ring_lines * HOPPER_LINE + 1024
    return Launch(
        kernel, (2 * tasks, 1), ((groups + 1) * HOPPER_GROUP, 1), arguments, shared, persistent=True, overlaps=True
    )
