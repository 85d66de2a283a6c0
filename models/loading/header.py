"""The names, shapes and types of a file's tensors, from its header alone. This module doesn't import torch."""

import json
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

from iris_cli.errors import IrisError, first_line
from iris_cli.models.loading import layout

MAX_HEADER = 100_000_000  # bytes, as safetensors lays down
MAX_ENTRIES = 2_000_000  # in any of a GGUF's lists
GGUF_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
GGUF_STRING, GGUF_ARRAY = 8, 9


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]  # as stored, so safetensors' 4-bit formats have half their columns
    type: str
    start: int  # in the file


class Header(NamedTuple):
    tensors: dict[str, TensorInfo]
    metadata: dict[str, Any]


def read(path: Path) -> Header:
    container = layout.container(path)
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Gguf(data).header() if container == "gguf" else _safetensors(data)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, struct.error) as error:
        raise IrisError(f"{path} is truncated or damaged ({first_line(error)}); download or copy it again") from error


def _safetensors(data: mmap.mmap) -> Header:
    start = 8 + int.from_bytes(data[:8], "little")
    if start > min(len(data), MAX_HEADER):
        raise ValueError("its header is too long")
    entries = json.loads(data[8:start])
    metadata, tensors = dict(entries.pop("__metadata__", None) or {}), {}
    for name, entry in entries.items():
        first, last = entry["data_offsets"]
        if start + last > len(data):
            raise ValueError("its header describes more than the file holds")
        tensors[name] = TensorInfo(tuple(map(int, entry["shape"])), str(entry["dtype"]), start + int(first))
    return Header(tensors, metadata)


class _Gguf:
    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.at = data, 8  # past the magic and the version

    def header(self) -> Header:
        from gguf import GGMLQuantizationType  # it takes a while to import

        tensors, settings = self._count(), self._count()
        metadata = {self._string(): self._value(self._number("I")) for _ in range(settings)}
        listed = []
        for _ in range(tensors):
            name, shape = self._string(), self._numbers("Q", self._number("I"))[::-1]
            shape = tuple(map(int, metadata.get(f"comfy.gguf.orig_shape.{name}", shape)))
            listed.append((name, shape, GGMLQuantizationType(self._number("I")).name, self._number("Q")))
        start = self.at + -self.at % (int(metadata.get("general.alignment", 0)) or 32)
        if any(start + offset > len(self.data) for *_, offset in listed):
            raise ValueError("its header describes more than the file holds")
        return Header({name: TensorInfo(shape, kind, start + at) for name, shape, kind, at in listed}, metadata)

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        found = struct.unpack_from(form := f"<{count}{code}", self.data, self.at)
        self.at += struct.calcsize(form)
        return found

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _count(self) -> int:
        if (count := int(self._number("Q"))) > MAX_ENTRIES:
            raise ValueError(f"its header claims a list of {count} entries")
        return count

    def _string(self) -> str:
        (text,) = self._numbers("s", self._number("Q"))
        return str(text, "utf-8", "replace")

    def _value(self, kind: int) -> Any:
        if kind != GGUF_ARRAY:
            return self._string() if kind == GGUF_STRING else self._number(GGUF_SCALARS[kind])
        kind, count = self._number("I"), self._count()
        if kind != GGUF_STRING:
            return self._numbers(GGUF_SCALARS[kind], count)
        for _ in range(count):  # a vocabulary
            self.at += 8 + int.from_bytes(self.data[self.at : self.at + 8], "little")
        return None
