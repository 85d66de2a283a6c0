"""What NVIDIA's driver says of itself and its cards, through the NVML library that comes with it."""

import ctypes
import sys
from functools import cache
from typing import NamedTuple


class Card(NamedTuple):
    capability: tuple[int, int]
    name: str


class Memory(ctypes.Structure):
    _fields_ = (("total", ctypes.c_uint64), ("free", ctypes.c_uint64), ("used", ctypes.c_uint64))


@cache
def _library() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    except OSError:
        return None
    return library if library.nvmlInit_v2() == 0 else None


def _ask(function: str, *arguments: object) -> bool:
    """Whether there is a driver, and it answered."""
    library = _library()
    return library is not None and getattr(library, function)(*arguments) == 0


def cuda_release() -> int | None:
    """The latest major release of CUDA that the driver runs."""
    version = ctypes.c_int()
    return version.value // 1000 if _ask("nvmlSystemGetCudaDriverVersion_v2", ctypes.pointer(version)) else None


def cards() -> list[Card]:
    found, count, handle = [], ctypes.c_uint(), ctypes.c_void_p()
    name, major, minor = ctypes.create_string_buffer(96), ctypes.c_int(), ctypes.c_int()
    for index in range(count.value if _ask("nvmlDeviceGetCount_v2", ctypes.pointer(count)) else 0):
        if (
            _ask("nvmlDeviceGetHandleByIndex_v2", index, ctypes.pointer(handle))
            and _ask("nvmlDeviceGetName", handle, name, len(name))
            and _ask("nvmlDeviceGetCudaComputeCapability", handle, ctypes.pointer(major), ctypes.pointer(minor))
        ):
            found.append(Card((major.value, minor.value), name.value.decode(errors="replace")))
    return found


def free_memory(uuid: str) -> int | None:
    """The card's bytes that no program holds. NVML and CUDA number cards differently, so it goes by torch's UUID."""
    handle, memory = ctypes.c_void_p(), Memory()
    if not _ask("nvmlDeviceGetHandleByUUID", f"GPU-{uuid}".encode(), ctypes.pointer(handle)):
        return None
    return int(memory.free) if _ask("nvmlDeviceGetMemoryInfo", handle, ctypes.pointer(memory)) else None
