"""A checksum of a whole image file, inside it. Editors keep metadata, so only this shows that a file is unedited."""

import re
import zlib

KEY = "iris:checksum"
BLANK = "0" * 8
PLACE = re.compile(rb'iris:checksum(\0|=")([0-9a-f]{8})')  # in a PNG's text chunk, or in XMP


def seal(data: bytes) -> bytes:
    """With the CRC-32 of the file as it is with a blank checksum."""
    found = PLACE.search(data)
    assert found
    return _written(data, found, b"%08x" % zlib.crc32(_written(data, found, BLANK.encode())))


def is_intact(data: bytes) -> bool:
    return bool(PLACE.search(data)) and seal(data) == data


def _written(data: bytes, place: re.Match[bytes], value: bytes) -> bytes:
    start, end = place.span(2)
    if place[1] != b"\0":
        return data[:start] + value + data[end:]
    return data[:start] + value + zlib.crc32(data[place.start() - 4 : start] + value).to_bytes(4) + data[end + 4 :]
