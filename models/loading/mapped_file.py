"""A weights file mapped into memory: its fingerprint, and what happens if another program writes over it."""

import ctypes
import mmap
import os
import signal
import sys
import warnings
import weakref
import zlib
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch

WHOLE = 5 << 18  # bytes of a tensor up to which all of it is fingerprinted
SAMPLES, SAMPLE_BYTES = 12, 256  # of a larger one, spread from its first byte to its last
MAP_FIXED = 0x10  # on Linux and macOS
RESCUES = 1000  # more than there are threads that could fault at once
LIVE: "weakref.WeakSet[MappedFile]" = weakref.WeakSet()
# Windows counts all of a copy-on-write map against the paging file, and Linux refuses one that is larger than its
# memory. macOS does neither, and MPS lends the pages to Metal, which is only known to take writable ones.
ACCESS = mmap.ACCESS_COPY if sys.platform == "darwin" else mmap.ACCESS_READ


class MappedFile(mmap.mmap):
    """It lives as long as any of its tensors. torch doesn't know that they are read-only: a write to one crashes."""

    path: Path
    descriptor: int
    close_descriptor: Callable[[], object]
    stat: os.stat_result
    spans: dict[str, tuple[int, int]]  # each tensor's first byte and size
    rescues = 0

    @classmethod
    def open(cls, path: Path) -> Self:
        with path.open("rb") as file:
            stat, mapped = os.fstat(file.fileno()), cls(file.fileno(), 0, access=ACCESS)
            mapped.path, mapped.descriptor, mapped.stat, mapped.spans = path, os.dup(file.fileno()), stat, {}
        mapped.close_descriptor = weakref.finalize(mapped, os.close, mapped.descriptor)
        LIVE.add(mapped)
        _catch_bus_errors()
        return mapped

    def discard(self) -> None:
        """Only before it has any tensor. Windows lets nobody replace a damaged file while an error refers to it."""
        LIVE.discard(self)
        self.close_descriptor()
        self.close()

    def tensor(self, name: str, start: int, size: int, dtype: torch.dtype) -> torch.Tensor:
        self.spans[name] = start, size
        if not size:
            return torch.empty(0, dtype=dtype)
        with warnings.catch_warnings(action="ignore"):  # that the buffer isn't writable
            return torch.frombuffer(self, dtype=dtype, count=size // dtype.itemsize, offset=start)

    @cached_property
    def checksums(self) -> dict[str, int]:
        """One for each tensor. Reading every byte of a model would take seconds, so large tensors are sampled."""
        return self._checksums()

    def _checksums(self) -> dict[str, int]:
        found = {}
        with memoryview(self) as data:
            for name, (start, size) in self.spans.items():
                if size <= WHOLE:
                    found[name] = zlib.crc32(data[start : start + size])
                else:
                    starts = (start + index * (size - SAMPLE_BYTES) // (SAMPLES - 1) for index in range(SAMPLES))
                    found[name] = zlib.crc32(b"".join([data[at : at + SAMPLE_BYTES] for at in starts]))
        return found

    def was_written(self) -> bool:
        now = os.fstat(self.descriptor)
        return bool(self.rescues) or (now.st_size, now.st_mtime_ns) != (self.stat.st_size, self.stat.st_mtime_ns)

    def has_changed(self) -> bool:
        """Whether the mapped bytes may be others by now. Renaming another file over its name leaves them alone."""
        if self.was_written():
            return True
        now = os.fstat(self.descriptor)
        if now.st_ctime_ns != self.stat.st_ctime_ns:  # a new name or mode, or a write whose time was set back
            if self._checksums() != self.checksums:
                return True
            self.stat = now
        return False


@cache
def _catch_bus_errors() -> object:
    """Reading past the end of a file that has been cut short raises SIGBUS, which would kill the process.

    The handler lays zeros over such a file's map. The work in hand then runs to its end, where `has_changed` rejects
    it. Python's own handlers won't do, as they run only after the faulting instruction has completed.
    """
    if sys.platform == "win32":  # it lets nobody cut a mapped file short
        return None
    libc, pointer = ctypes.CDLL(None), ctypes.c_void_p
    libc.signal.argtypes, libc.signal.restype = (ctypes.c_int, pointer), pointer
    libc.mmap.argtypes = (pointer, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)

    def rescue(number: int) -> None:
        written = [file for file in list(LIVE) if file.rescues < RESCUES and file.was_written()]
        for file in written:
            file.rescues += 1
            address, flags = np.frombuffer(file, np.uint8).ctypes.data, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            libc.mmap(address, len(file), mmap.PROT_READ | mmap.PROT_WRITE, flags | MAP_FIXED, -1, 0)
        if not written:  # it has another cause, and recurs under the handler that was there before
            libc.signal(number, before)

    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(rescue)
    before = libc.signal(signal.SIGBUS, ctypes.cast(handler, pointer))
    return handler  # the cache keeps it alive
