"""A Vulkan device through wgpu: its buffers, its limits, and the launch of a shader.

A tensor here is a torch meta tensor, which has a shape and strides but no values, with a buffer tied to its storage. So
every view that a model takes just works, and the buffer is let go with the last of them.

A shader declares no bindings. `launch` writes them from its arguments: a number `n` becomes `p.n`, and a matrix `x`
becomes `x(row, col)`, with `set_x(row, col, value)` if it is written. An axis of length 1 broadcasts, and a third axis
makes the elements vectors.
"""

import struct
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from iris_cli.errors import IrisError
from iris_cli.kernels.backends.vulkan.heap import spare_bytes
from iris_cli.kernels.contract import F32, Device, Tensor

SHADERS = Path(__file__).parent
SLAB = 32 << 20  # bytes staged at a time
IDLE = 3 << 29  # bytes of unused buffers kept for reuse: about one block's activations at 1024x1024
USABLE = 0.9  # of the spare memory: wgpu allocates in large blocks, and stages what it sends


@dataclass(frozen=True)
class Limits:
    buffer: int  # bytes
    binding: int  # bytes of a buffer that one launch may see
    groups: int  # along one axis of a launch
    work: int  # FLOP in one launch: Windows resets a GPU that is busy for two seconds
    memory: int  # bytes in all

    @classmethod
    def of(cls, adapter: Any) -> "Limits":
        limits, most = adapter.limits, 2**31 - 1  # shaders index with i32
        buffer = min(limits["max-buffer-size"], most) // 16 * 16
        return cls(
            buffer,
            min(limits["max-storage-buffer-binding-size"], buffer),
            limits["max-compute-workgroups-per-dimension"],
            (400 if adapter.info["adapter_type"] == "DiscreteGPU" else 40) * 10**9,
            int(spare_bytes(adapter) * USABLE),
        )


class Lease:
    """A tensor's hold on a buffer, which then goes to a pool. The queue runs in order, so it may be reused at once."""

    def __init__(self, buffer: Any, held: set[Any], pool: list[Any] | None) -> None:
        self.buffer, self.held, self.pool = buffer, held, pool
        held.add(buffer)

    def __del__(self) -> None:
        self.held.remove(self.buffer)
        if self.pool is not None:
            self.pool.append(self.buffer)


def buffer_size(x: Tensor) -> int:
    return x.nbytes + -x.nbytes % 16


def buffer_of(x: Tensor) -> Any:
    # torch would do its arithmetic on a meta tensor without a word, and without an effect.
    lease = getattr(x.untyped_storage(), "lease", None)
    assert lease and (x.is_inference() or not x._version), "torch can't compute with a Vulkan tensor"
    return lease.buffer


def extent(x: Tensor) -> int:
    """The elements from a view's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))


@contextmanager
def reporting_errors() -> Iterator[None]:
    import wgpu

    try:
        yield
    except wgpu.GPUError as error:
        if isinstance(error, MemoryError):
            raise
        cause = " ".join(str(error).split())[:300]
        raise IrisError(f"Vulkan failed ({cause}); update the GPU's driver, or pass --backend cpu") from error


class VulkanDevice(Device):
    def __init__(self, address: torch.device, adapter: Any, limits: Limits) -> None:
        super().__init__(address)
        self.limits, self.largest = limits, limits.buffer
        self.gpu = adapter.request_device_sync(
            required_limits={
                "max-compute-workgroup-storage-size": adapter.limits["max-compute-workgroup-storage-size"],
                "max-buffer-size": limits.buffer,
                "max-storage-buffer-binding-size": limits.binding,
                "max-compute-workgroups-per-dimension": limits.groups,
            }
        )
        self.alignment: int = self.gpu.limits["min-storage-buffer-offset-alignment"]
        self.numbers = self.gpu.create_buffer(size=256, usage="UNIFORM|COPY_DST|COPY_SRC")
        self.held: set[Any] = set()
        self.idle: list[Any] = []
        self.pipelines: dict[tuple[object, ...], tuple[Any, Any]] = {}

    def active(self) -> AbstractContextManager[None]:
        return reporting_errors()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype = F32, *, pooled: bool = True) -> Tensor:
        x = torch.empty(shape, dtype=dtype, device="meta")
        size = buffer_size(x)
        if size > self.limits.buffer:
            raise IrisError(f"{_over(size, self.limits.buffer)}; pass --vae-tiling or a smaller size")
        fitting = [each for each in self.idle if pooled and size <= each.size <= 1.25 * size]
        if fitting:
            self.idle.remove(buffer := min(fitting, key=lambda each: each.size))
        else:
            self._trim(min(IDLE, self.free_memory() - size))
            buffer = self._allocate(size)
        vars(x.untyped_storage())["lease"] = Lease(buffer, self.held, self.idle if pooled else None)
        return x

    def _allocate(self, size: int) -> Any:
        try:
            return self.gpu.create_buffer(size=size, usage="STORAGE|COPY_SRC|COPY_DST")
        except Exception as error:
            if "enough memory" not in str(error):  # wgpu may call it a validation error
                raise
            self._trim(0)
            raise MemoryError from error

    def free_memory(self) -> int:
        return self.limits.memory - sum(int(each.size) for each in self.held.copy())

    def _trim(self, keep: int) -> None:
        """Free the buffers that have been idle longest."""
        excess = sum(each.size for each in self.idle) - keep
        if excess > 0 and self.idle:
            while excess > 0 and self.idle:
                excess -= self.idle.pop(0).size
            self.synchronize()

    def write(self, host: Tensor, *, pooled: bool = True) -> Tensor:
        out, raw = self.empty(host.shape, host.dtype, pooled=pooled), host.contiguous().view(-1).view(torch.uint8)
        for start in range(0, len(raw), SLAB):
            slab = raw[start : start + SLAB]
            slab = torch.cat([slab, slab.new_zeros(-len(slab) % 4)]) if len(slab) % 4 else slab
            self.gpu.queue.write_buffer(buffer_of(out), start, slab.numpy())
            if len(raw) > SLAB // 8:  # the staged copy lives until the device has taken it
                self.synchronize()
        return out

    def upload(self, host: Tensor, dtype: torch.dtype) -> Tensor:
        return self.write(host.to(dtype))

    def download(self, x: Tensor) -> Tensor:
        raw = self.gpu.queue.read_buffer(buffer_of(x), x.storage_offset() * x.itemsize, extent(x) * x.itemsize)
        return torch.frombuffer(raw, dtype=x.dtype).as_strided(x.shape, x.stride()).contiguous()

    def synchronize(self) -> None:
        self.gpu.queue.read_buffer(self.numbers, 0, 4)

    def rows_that_fit(self, *views: Tensor) -> int:
        """How many rows of each of these one launch can see."""
        room = self.limits.binding - self.alignment - 16
        return min(
            ((room // x.itemsize - extent(x[0])) // x.stride(0) + 1 for x in views if len(x) > 1),
            default=2**31,
        )

    def launch(
        self,
        shader: tuple[str, ...],
        groups: tuple[int, int],
        written: Mapping[str, Tensor],
        read: Mapping[str, Tensor],
        numbers: Mapping[str, int | float],
    ) -> None:
        """`shader` lists files of this folder and lines of code. No buffer may be both written and read."""
        numbers, entries, kinds = dict(numbers), [], []
        for name, x in (*written.items(), *read.items()):
            lanes, start = x.shape[2] if x.ndim == 3 else 1, int(x.storage_offset()) * 4
            skipped = start % self.alignment
            size = skipped + extent(x) * 4
            if size > self.limits.binding:
                raise IrisError(f"{_over(size, self.limits.binding)} for one shader; pass a smaller size")
            entries.append({"buffer": buffer_of(x), "offset": start - skipped, "size": size})
            numbers[f"{name}_start"] = skipped // 4 // lanes
            numbers[f"{name}_down"] = x.stride(0) // lanes if len(x) > 1 else 0
            numbers[f"{name}_across"] = int(x.shape[1] > 1)
            element = {F32: "f32", torch.int32: "u32"}[x.dtype]
            kinds.append((name, element if lanes == 1 else f"vec{lanes}<{element}>", name in written))
        layout = "".join("f" if isinstance(value, float) else "i" for value in numbers.values())
        key = (shader, tuple(kinds), tuple(numbers), layout)
        if key not in self.pipelines:
            self.pipelines[key] = self._compile(shader, kinds, dict(zip(numbers, layout, strict=True)))
        self._submit(*self.pipelines[key], entries, struct.pack(layout, *numbers.values()), groups)

    def _compile(
        self, shader: tuple[str, ...], kinds: list[tuple[str, str, bool]], numbers: dict[str, str]
    ) -> tuple[Any, Any]:
        fields = ", ".join(f"{name}: {kind}32" for name, kind in numbers.items())
        code = [f"struct Numbers {{ {fields} }}", "@group(0) @binding(0) var<uniform> p: Numbers;"]
        types = ["uniform"]
        for index, (name, element, writes) in enumerate(kinds, 1):
            place = f"{name}_data[p.{name}_start + row * p.{name}_down + col * p.{name}_across]"
            access = "read_write" if writes else "read"
            code.append(f"@group(0) @binding({index}) var<storage, {access}> {name}_data: array<{element}>;")
            code.append(f"fn {name}(row: i32, col: i32) -> {element} {{ return {place}; }}")
            code += [f"fn set_{name}(row: i32, col: i32, item: {element}) {{ {place} = item; }}"] * writes
            types.append("storage" if writes else "read-only-storage")
        code += [(SHADERS / part).read_text("utf-8") if part.endswith(".wgsl") else part for part in shader]
        bindings = self.gpu.create_bind_group_layout(
            entries=[{"binding": i, "visibility": "COMPUTE", "buffer": {"type": kind}} for i, kind in enumerate(types)]
        )
        pipeline = self.gpu.create_compute_pipeline(
            layout=self.gpu.create_pipeline_layout(bind_group_layouts=[bindings]),
            compute={"module": self.gpu.create_shader_module(code="\n".join(code)), "entry_point": "main"},
        )
        return pipeline, bindings

    def _submit(
        self, pipeline: Any, bindings: Any, entries: list[dict[str, Any]], numbers: bytes, groups: tuple[int, int]
    ) -> None:
        resources = [{"buffer": self.numbers, "offset": 0, "size": self.numbers.size}, *entries]
        bound = self.gpu.create_bind_group(
            layout=bindings, entries=[{"binding": i, "resource": each} for i, each in enumerate(resources)]
        )
        encoder = self.gpu.create_command_encoder()
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, bound)
        compute.dispatch_workgroups(*groups)
        compute.end()
        self.gpu.queue.write_buffer(self.numbers, 0, numbers)  # takes effect between the last submission and this one
        self.gpu.queue.submit([encoder.finish()])


def _over(size: int, limit: int) -> str:
    return f"a tensor of {size / 2**20:.1f} MiB is over this GPU's limit of {limit / 2**20:.1f}"


def spans(count: int, most: int, multiple: int = 1) -> list[slice]:
    """Near-equal ranges of at most `most`, which start on multiples where there is room for that."""
    multiple = multiple if most >= multiple else 1
    pieces = -(-count // max(1, most - most % multiple))
    step = -(-count // (pieces * multiple)) * multiple
    return [slice(start, min(count, start + step)) for start in range(0, count, step)]
