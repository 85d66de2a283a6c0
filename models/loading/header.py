"""The names, shapes and types of a file's tensors, from its header alone. This module doesn't import torch.

The safetensors library would map the whole file again, copy-on-write, only to check its header. The gguf package's
reader takes many seconds over a vocabulary, and trusts the sizes that a header claims.
"""

import json
import math
import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from iris_cli.errors import IrisError, first_line
from iris_cli.models.loading import layout

MAX_HEADER = 100_000_000  # bytes, as safetensors lays down
MAX_SPARE = 16 << 20  # bytes of padding or of a signature. More is the sign of a download that resumed wrongly
MAX_ENTRIES, MAX_TEXTS = 20_000, 2_000_000  # of a GGUF's tensors or settings, and in one of its lists
KEPT_LIST = 8  # a longer one is a vocabulary
GGUF_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
GGUF_STRING, GGUF_ARRAY = 8, 9


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]  # as stored, so safetensors' 4-bit formats have half their columns
    type: str
    start: int  # in the file
    size: int  # in bytes
    reshaped: bool = False  # its blocks run across its rows, which ComfyUI's GGUF converter allows


class Header(NamedTuple):
    tensors: dict[str, TensorInfo]
    metadata: dict[str, Any]


@contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    """For reading a file that may contradict itself."""
    try:
        yield
    except (ValueError, TypeError, LookupError, OverflowError, RuntimeError, struct.error) as error:
        message = f"{path} is truncated or damaged ({first_line(error)}); download or copy it again"
        raise IrisError(message, "bad_file") from error


def read(path: Path) -> Header:
    container = layout.container(path)
    with naming_damage(path), path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return parse(path, data, container)


def parse(path: Path, data: mmap.mmap, container: str) -> Header:
    found = _Gguf(path, data).header() if container == "gguf" else _safetensors(data)
    end = 0
    for start, size in sorted((each.start, each.size) for each in found.tensors.values() if each.size):
        if start < end:
            raise ValueError("its tensors overlap")
        end = start + size
    if end > len(data):
        raise ValueError("its header describes more than the file holds")
    if end and len(data) - end > MAX_SPARE:
        raise ValueError(f"it goes on for {(len(data) - end) >> 20} MiB after its last tensor")
    return found


def _safetensors(data: mmap.mmap) -> Header:
    first = 8 + int.from_bytes(data[:8], "little")
    if first > min(len(data), MAX_HEADER):
        raise ValueError("its header is too long")
    if not isinstance(entries := json.loads(data[8:first].decode()), dict):
        raise ValueError("its header is not a table")
    metadata = {} if (given := entries.pop("__metadata__", None)) is None else given
    if not isinstance(metadata, dict):
        raise ValueError("its metadata is not a table")
    tensors = {}
    for name in sorted(entries):
        match entries[name]:
            case {"dtype": str(kind), "shape": [*shape], "data_offsets": [start, end]} if (
                all(type(number) is int and 0 <= number < 2**63 for number in (*shape, start, end)) and start <= end
            ):
                tensors[name] = TensorInfo(tuple(shape), kind, first + start, end - start)
            case _:
                raise ValueError(f"its header's entry for {name[:100]!r} makes no sense")
    # The format asks for text, but some trainers write their settings as they are.
    return Header(tensors, {key: each if isinstance(each, str) else json.dumps(each) for key, each in metadata.items()})


class _Gguf:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path, self.data, self.at = path, data, 4  # past the magic

    def header(self) -> Header:
        if (version := self._number("I")) not in (2, 3):
            raise IrisError(
                f"{self.path} is a GGUF of version {version}; use one of version 3, in little-endian order", "bad_file"
            )
        tensors, settings = self._count(MAX_ENTRIES, "entries"), self._count(MAX_ENTRIES, "entries")
        metadata = {self._string(): self._value(self._number("I")) for _ in range(settings)}
        listed = [self._tensor(metadata) for _ in range(tensors)]
        first = self.at + -self.at % (int(metadata.get("general.alignment", 0)) or 32)
        return Header({name: each._replace(start=first + each.start) for name, each in listed}, metadata)

    def _tensor(self, metadata: dict[str, Any]) -> tuple[str, TensorInfo]:
        from gguf import GGML_QUANT_SIZES  # it takes a while to import

        name, stored = self._string(), self._numbers("Q", min(self._number("I"), 9))[::-1]
        number, start = self._number("I"), self._number("Q")
        if (kind := next((kind for kind in GGML_QUANT_SIZES if kind == number), None)) is None:
            remedy = "run `pip install -U gguf`, or use a file in another type"
            raise IrisError(
                f"{self.path}: the tensor {name[:100]!r} is of the unknown type {number}; {remedy}", "bad_file"
            )
        values, size = GGML_QUANT_SIZES[kind]
        if not 0 < len(stored) <= 8 or stored[-1] % values or max(math.prod(stored) // 8, *stored) > len(self.data):
            raise ValueError(f"its header claims an impossible size for {name[:100]}")
        shape = tuple(map(int, metadata.get(f"comfy.gguf.orig_shape.{name}", stored)))
        return name, TensorInfo(shape, kind.name, start, math.prod(stored) // values * size, shape != stored)

    def _skip(self, size: int) -> int:
        """Where the skipped bytes begin."""
        if self.at + size > len(self.data):
            raise ValueError("its header describes more than the file holds")
        self.at += size
        return self.at - size

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        start = self._skip(count * struct.calcsize(f"<{code}"))
        return struct.unpack_from(f"<{count}{code}", self.data, start)

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _count(self, most: int, what: str) -> int:
        if (count := int(self._number("Q"))) > most:
            raise ValueError(f"its header claims {count} {what}")
        return count

    def _string(self) -> str:
        (text,) = self._numbers("s", self._number("Q"))
        return str(text, "utf-8", "replace")

    def _value(self, kind: int) -> Any:
        if kind != GGUF_ARRAY:
            return self._string() if kind == GGUF_STRING else self._number(GGUF_SCALARS[kind])
        if (kind := self._number("I")) == GGUF_STRING:
            for _ in range(self._count(MAX_TEXTS, "texts")):
                self._skip(8 + int.from_bytes(self.data[self.at : self.at + 8], "little"))
        elif (count := self._number("Q")) <= KEPT_LIST:
            return self._numbers(GGUF_SCALARS[kind], count)
        else:
            self._skip(count * struct.calcsize(f"<{GGUF_SCALARS[kind]}"))
        return None
