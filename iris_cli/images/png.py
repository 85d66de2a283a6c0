"""The parts of PNG that Pillow leaves out: chunks as they are stored, and colour of 16 bits."""

import struct
import zlib
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

SIGNATURE = b"\x89PNG\r\n\x1a\n"
Chunk = tuple[bytes, bytes]  # its type and its data


def chunks(data: bytes) -> Iterator[Chunk]:
    at = len(SIGNATURE)
    while at + 12 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, at)
        yield kind, data[at + 8 : at + 8 + size]
        at += 12 + size


def join(parts: Iterable[Chunk]) -> bytes:
    framed = (struct.pack(">I4s", len(data), kind) + data + zlib.crc32(kind + data).to_bytes(4) for kind, data in parts)
    return SIGNATURE + b"".join(framed)


def rewritten(data: bytes, added: Iterable[Chunk], deep: NDArray[np.uint16] | None) -> bytes:
    """With more chunks after the header, and perhaps with 16-bit pixels of the same shape in place of its own."""
    (_, header), *rest = chunks(data)
    if deep is not None:
        rows = deep.astype(">u2").reshape(len(deep), -1).view(np.uint8)
        filtered = np.insert(np.diff(rows, axis=0, prepend=np.uint8(0)), 0, 2, axis=1)  # filter 2 is "up"
        header = header[:8] + bytes([16]) + header[9:]
        rest = [each for each in rest if each[0] not in (b"IDAT", b"IEND")]
        rest += [(b"IDAT", zlib.compress(filtered.tobytes(), 1)), (b"IEND", b"")]
    return join([(b"IHDR", header), *added, *rest])
