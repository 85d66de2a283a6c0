"""A kernel's launch as plain data, and the cache that spares describing the same one twice."""

import ctypes
import struct
from collections.abc import Callable, Iterator
from functools import wraps
from itertools import accumulate
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

import torch

from iris_cli.kernels.backends.native import check
from iris_cli.kernels.backends.native.library import View
from iris_cli.kernels.contract import Tensor
from iris_cli.kernels.runtime import cuda_driver

CACHED = 8192  # calls. An image makes a few hundred different ones.
TYPE_NAMES = {torch.float32: "float", torch.bfloat16: "BFloat16", torch.float16: "Half"}
Start = Callable[[], None]
P = ParamSpec("P")
L = TypeVar("L", bound="Launcher")


class Kernel(NamedTuple):
    file: str  # without .cu
    name: str  # in the namespace iris, with its template arguments

    @staticmethod
    def of(file: str, name: str, *template: torch.dtype | int) -> "Kernel":
        words = [TYPE_NAMES[each] if isinstance(each, torch.dtype) else str(each).lower() for each in template]
        return Kernel(file, f"{name}_kernel" + (f"<{', '.join(words)}>" if words else ""))


class TileMap(NamedTuple):
    """A bf16 matrix for Hopper's copy engine, which cuts it into tiles of 64 columns and this many rows."""

    matrix: View
    rows: int


Argument = View | TileMap | bool | int | float | bytes  # an int has 32 bits, and bytes are a struct
Arguments = tuple[Argument, ...]


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int]
    block: tuple[int, int]
    arguments: Arguments
    shared: int = 0  # bytes, besides what the kernel declares
    persistent: bool = False  # blocks work in pairs and share out the tasks, so only those that fit at once start


def encode(argument: Argument) -> bytes:
    match argument:
        case View():
            return struct.pack("Qqqqi4x", *argument)
        case TileMap(matrix=x):
            return cuda_driver.tile_map(x.data, x.rows, x.cols, max(x.stride, x.cols), argument.rows, 64)
        case bytes():
            return argument
        case _:
            return struct.pack({bool: "?", int: "i", float: "f"}[type(argument)], argument)


class PackedLaunch:
    """A launch as the driver and the extension take it. It owns the memory that `pointers` point into."""

    def __init__(self, launch: Launch, stream: int) -> None:
        self.config = cuda_driver.LaunchConfig((*launch.grid, 1), (*launch.block, 1), launch.shared, stream)
        values = [value + bytes(-len(value) % 8) for value in map(encode, launch.arguments)]
        self.values = ctypes.create_string_buffer(b"".join(values))
        starts = accumulate(map(len, values[:-1]), initial=ctypes.addressof(self.values))
        self.pointers = (ctypes.c_void_p * len(values))(*starts)


class Route(Protocol):
    """A way to get the kernels built and started."""

    name: str

    def function(self, kernel: Kernel) -> ctypes.c_void_p:
        """NVIDIA's driver's handle of the kernel."""

    def starter(self, kernel: Kernel, packed: PackedLaunch) -> Start: ...


class Launcher:
    def __init__(self, route: Route, device: torch.device) -> None:
        self.route, self.device = route, device
        self.known: dict[tuple[Any, ...], list[Start]] = {}

    def stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self.device.index)  # the public call costs more than a launch

    def prepare(self, launch: Launch, stream: int) -> Start:
        if torch.version.hip:
            return self.route.starter(launch.kernel, PackedLaunch(launch, stream))
        cuda_driver.enter(self.device.index)
        function, packed = self.route.function(launch.kernel), PackedLaunch(launch, stream)
        if launch.shared:
            cuda_driver.allow_shared(function, launch.shared)
        if launch.persistent:
            packed.config.grid[0] = min(launch.grid[0], 2 * cuda_driver.resident_clusters(function, packed.config))
        return self.route.starter(launch.kernel, packed)


def launches(describe: Callable[Concatenate[L, P], Iterator[Launch]]) -> Callable[Concatenate[L, P], None]:
    """Turn a method that checks its arguments and yields launches into one that starts them.

    Describing costs more than a small kernel's own time. But torch's allocator hands out the same addresses at every
    step, so nearly every call has been seen before.
    """

    @wraps(describe)
    def run(self: L, /, *arguments: P.args, **named: P.kwargs) -> None:
        assert not named
        stream = self.stream()
        values = [(x.data_ptr(), x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in arguments]
        key = (describe, stream, *values)
        if (starts := self.known.get(key)) is None:
            check.require(all(x.device == self.device for x in arguments if isinstance(x, Tensor)), "the GPU's tensors")
            starts = [self.prepare(launch, stream) for launch in describe(self, *arguments, **named)]
            if len(self.known) >= CACHED:
                self.known.clear()
            self.known[key] = starts
        for start in starts:
            start()

    return run
