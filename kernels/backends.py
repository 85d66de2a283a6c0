"""Choose the device, the precision and the backend."""

import copy
from collections.abc import Callable

import torch

from iris_cli.errors import IrisError, first_line
from iris_cli.kernels.contract import Ops
from iris_cli.kernels.cpu.backend import CpuOps
from iris_cli.kernels.cuda.backend import CudaOps
from iris_cli.kernels.reference import TorchOps

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# Each tuned backend is named after the kind of device that it runs on.
TUNED: dict[str, type[CudaOps | CpuOps]] = {"cuda": CudaOps, "cpu": CpuOps}


def open_backend(
    backend: str, device: str | None, dtype: str, notify: Callable[[str], None], quantize: str | None = None
) -> Ops:
    """A backend that was named works or raises. `auto` goes on with `torch`, and says why."""
    where = find_device(device or (backend if backend in TUNED else None))
    precision = best_dtype(where) if dtype == "auto" else DTYPES[dtype]
    if backend == "auto":
        try:
            if where.type in TUNED:
                return TUNED[where.type](where, precision, quantize, notify)
            notify(f"using the plain torch backend: Iris has no kernels of its own for {where.type}")
        except IrisError as error:
            if quantize:  # `torch` would only emulate it: all of the damage and none of the speed
                raise
            notify(f"using the slower torch backend: {error}")
    elif backend != "torch":
        if backend != where.type:
            raise IrisError(f"the {backend} backend can't run on device {where}; leave out --backend or --device")
        return TUNED[backend](where, precision, quantize, notify)
    return TorchOps(where, precision, quantize)


def find_device(name: str | None) -> torch.device:
    best = torch.accelerator.current_accelerator(check_available=True) if name != "cpu" else None
    try:
        device = torch.device(name or best or "cpu")
    except RuntimeError as error:
        raise IrisError(f"{name!r} is not a device; pass one such as cpu, cuda or cuda:1") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if best is None or best.type != device.type or (device.index or 0) >= torch.accelerator.device_count():
        remedy = f"install a torch build and a driver for {device.type}, or use the CPU"
        if best is not None:
            remedy = f"the last one is {best.type}:{torch.accelerator.device_count() - 1}"
        raise IrisError(f"torch {torch.__version__} finds no device {device}; {remedy}")
    try:
        index = torch.accelerator.current_device_index() if device.index is None else device.index
    except RuntimeError as error:
        raise IrisError(f"device {device} doesn't start ({first_line(error)}); pass --device cpu") from error
    return torch.device(device.type, index)


def best_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        return torch.bfloat16 if any(features.get(name) for name in ("avx512_bf16", "amx_bf16")) else torch.float32
    if device.type == "cuda" and torch.version.cuda and torch.cuda.get_device_capability(device) < (8, 0):
        return torch.float16
    return torch.bfloat16


def without_f16(ops: Ops) -> Ops:
    """The same backend, in f32 if it was in f16: for networks whose activations outgrow f16's range."""
    if ops.dtype != torch.float16:
        return ops
    wide = copy.copy(ops)
    wide.dtype = torch.float32
    return wide
