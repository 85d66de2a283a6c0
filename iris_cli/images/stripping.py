"""Take the metadata out of a picture file's bytes, since Pillow refuses a whole file for one damaged piece of it."""

import re
import struct
from collections.abc import Collection

from iris_cli.images import png

# The kinds of metadata that bear on a picture or on its record. Every other kind is always taken out.
PROFILE, COLOUR_TAGS, EXIF, DPI, XMP = KINDS = "profile", "colour tags", "exif", "dpi", "xmp"
PNG_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
PNG_CHUNKS = {b"iCCP": PROFILE, b"eXIf": EXIF, b"pHYs": DPI} | dict.fromkeys(png.COLOUR_CHUNKS, COLOUR_TAGS)
JPEG_SEGMENTS = {b"ICC_": PROFILE, b"Exif": EXIF, b"JFIF": DPI, b"http": XMP}  # by how their data begins
WEBP_CHUNKS = {b"ICCP": (PROFILE, 0x20), b"EXIF": (EXIF, 0x08), b"XMP ": (XMP, 0x04)}  # each with its bit in VP8X
TIFF_PIXELS = {*range(256, 260), 262, 266, 273, *range(277, 280), 284, 292, 293, 317, 320, *range(322, 326)}
TIFF_PIXELS |= {332, 338, 339, 347, *range(512, 522), *range(529, 533)}
TIFF_TAGS = {34675: PROFILE, 274: EXIF, 270: EXIF, 282: DPI, 283: DPI, 296: DPI, 700: XMP}


def keeping(data: bytes, kinds: Collection[str]) -> bytes:
    """The file with only those kinds of metadata. One of another format comes back as it is."""
    if data.startswith(png.SIGNATURE):
        return _png(data, kinds)
    if data.startswith(b"\xff\xd8"):
        return _jpeg(data, kinds)
    if data[8:12] == b"WEBP":
        return _webp(data, kinds)
    if data.startswith((b"II*\0", b"MM\0*")):
        return _tiff(data, kinds)
    if data[4:8] == b"ftyp":
        return _heif(data, kinds)
    return data


def _png(data: bytes, kinds: Collection[str]) -> bytes:
    kept = (each for kind, each in png.stored_chunks(data) if kind in PNG_PIXELS or PNG_CHUNKS.get(kind) in kinds)
    return png.SIGNATURE + b"".join(kept)


def _jpeg(data: bytes, kinds: Collection[str]) -> bytes:
    kept, at, marker = [data[:2]], 2, re.compile(rb"\xff([\xc0-\xcf\xda-\xef\xfe])(..)", re.DOTALL)
    while (found := marker.search(data, at)) and found[1] != b"\xda":  # the start of the scan
        at, start = found.end(1) + max(2, int.from_bytes(found[2])), data[found.end() : found.end() + 4]
        if found[1] < b"\xe0" or start == b"Adob" or JPEG_SEGMENTS.get(start) in kinds:  # Adobe's says RGB or YCbCr
            kept.append(data[found.start() : at])
    return b"".join(kept) + data[found.start() if found else at :]


def _webp(data: bytes, kinds: Collection[str]) -> bytes:
    kept, at = bytearray(b"WEBP"), 12
    while at + 8 <= len(data):
        name, size = struct.unpack_from("<4sI", data, at)
        chunk, at = data[at : at + 8 + size + size % 2], at + 8 + size + size % 2
        if name in (b"VP8X", b"VP8 ", b"VP8L", b"ALPH", b"ANIM", b"ANMF") or WEBP_CHUNKS.get(name, [""])[0] in kinds:
            kept += chunk
    if kept[4:8] == b"VP8X" and len(kept) > 12:
        kept[12] &= ~sum(bit for kind, bit in WEBP_CHUNKS.values() if kind not in kinds)
    return b"RIFF" + len(kept).to_bytes(4, "little") + kept


def _tiff(data: bytes, kinds: Collection[str]) -> bytes:
    """The first directory is shortened where it lies, so that no offset changes."""
    order = "<" if data.startswith(b"II") else ">"
    try:
        (start,) = struct.unpack_from(order + "I", data, 4)
        (count,) = struct.unpack_from(order + "H", data, start)
        entries = list(struct.iter_unpack(order + "H10s", data[start + 2 : start + 2 + 12 * count]))
    except struct.error:
        return data
    kept = [struct.pack(order + "H10s", *each) for each in entries if _is_kept_tag(each[0], kinds)]
    directory = struct.pack(order + "H", len(kept)) + b"".join(kept) + bytes(4)
    return data[:start] + directory + data[start + len(directory) :]


def _is_kept_tag(tag: int, kinds: Collection[str]) -> bool:
    return tag in TIFF_PIXELS or TIFF_TAGS.get(tag) in kinds


def _heif(data: bytes, kinds: Collection[str]) -> bytes:
    """AVIF and HEIC list their items near the start. Readers pass over an item of a type that they don't know."""
    head = data[: 1 << 16]
    for kind, item in ((EXIF, b"Exif"), (XMP, b"mime")):
        if kind not in kinds:
            head = re.sub(rb"(?s)(infe\x02.{7}|infe\x03.{9})" + item, rb"\1skip", head)
    return head + data[len(head) :]
