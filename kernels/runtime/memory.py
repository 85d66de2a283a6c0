"""How much memory a torch device, and the host, have to spare."""

from contextlib import suppress
from pathlib import Path

import torch

LIBRARIES = 512 << 20  # what cuBLAS and cuDNN go on to load, outside torch's allocator
CGROUP = Path("/sys/fs/cgroup")


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        (free, total), used = torch.cuda.mem_get_info(device), torch.cuda.memory_allocated(device)
        cap = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return min(free - LIBRARIES + torch.cuda.memory_reserved(device), cap) - used
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    if device.type == "cpu":
        return _host()[0]
    return torch.accelerator.get_memory_info(device)[0]


def _host() -> tuple[int, int]:
    """Available and total bytes. Cached pages of files count as available, and a container's limit counts."""
    import psutil  # a GPU that holds the whole model never needs it

    memory = psutil.virtual_memory()
    with suppress(OSError, ValueError, KeyError):  # no container, or no limit
        limit = int((CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (CGROUP / "memory.stat").read_text().splitlines())
        return min(memory.available, limit - int(used["anon"]) - int(used["shmem"])), min(memory.total, limit)
    return memory.available, memory.total


def host_can_pin(size: int) -> bool:
    """Pinned memory can't be swapped out, so a third of the host's is left to others. torch may round a size up."""
    available, total = _host()
    return available - 2 * size > total // 3


def cap(device: torch.device, size: float) -> None:
    """Keep all of this process's tensors on a GPU, and the allocator's cache, within that many bytes."""
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(min(1.0, size / torch.cuda.mem_get_info(device)[1]), device)


def return_cache(device: torch.device) -> None:
    """Hand back the allocator's unused segments, lest a lasting weight settle in the middle of a large one."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()


def is_exhaustion(error: BaseException) -> bool:
    signs = ("can't allocate memory", "out of memory", "_ALLOC_FAILED", "ALLOCATION_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)
