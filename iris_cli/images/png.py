"""The parts of PNG that Pillow leaves out: chunks as they are stored, and colour of 16 bits."""

import re
import struct
import zlib
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

SIGNATURE = b"\x89PNG\r\n\x1a\n"
COLOUR_CHUNKS = (b"cICP", b"sRGB", b"gAMA", b"cHRM")
PIXELS = re.compile(b"PLTE|tRNS|IDAT|IEND")
Chunk = tuple[bytes, bytes]  # its type and its data


def stored_chunks(data: bytes) -> Iterator[Chunk]:
    """Each chunk's type, and all of its bytes. One whose length is damaged ends where the pixels begin."""
    at, pixels = len(SIGNATURE), 0
    while at + 12 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, at)
        end = at + 12 + size
        if not PIXELS.fullmatch(kind):
            if pixels <= at:
                pixels = found.start() - 4 if (found := PIXELS.search(data, at + 5)) else len(data)
            if end > pixels and zlib.crc32(data[at + 4 : end - 4]).to_bytes(4) != data[end - 4 : end]:
                end = pixels
        yield kind, data[at:end]
        at = len(data) if kind == b"IEND" else end


def chunks(data: bytes) -> Iterator[Chunk]:
    return ((kind, each[8:-4]) for kind, each in stored_chunks(data))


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
