"""The texts in a picture's metadata, wherever its maker or a later editor put them. They are untrusted."""

import html
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress

from PIL import ExifTags, Image

from iris_cli.images import png
from iris_cli.images.metadata import XMP_KEY
from iris_cli.images.opening import file_bytes, opened
from iris_cli.request import Picture

MAX_TEXT = 32 << 20  # bytes of a PNG's texts, once they are inflated
MAX_TEXTS = 1000
EXIF_TEXTS = ("ImageDescription", "Make", "Model", "Software")
XMP_TEXTS = ("iris:record", "sdcpp:parameters", "dc:description", "tiff:ImageDescription", "exif:UserComment")


def read_texts(source: Picture) -> dict[str, str]:
    """By a PNG chunk's keyword, `comment`, `exif:` and a tag's name, or a property's name in XMP."""
    with opened(source) as image:
        exif, xmp, comment = (image.info.get(name) for name in ("exif", "xmp", "comment"))
        texts = {"comment": _decoded(comment)} if isinstance(comment, bytes) else {}
        if image.format == "TIFF":
            exif = file_bytes(source)
        elif image.format == "JPEG" and not exif:  # ImageMagick 6 leaves out the word that should begin the block
            exif = next((data for _, data in getattr(image, "applist", ()) if data[:4] in (b"MM\0*", b"II*\0")), None)
        elif image.format == "PNG":
            chunks = list(png.chunks(file_bytes(source)))  # Pillow stops at the pixels, and texts may follow those
            texts = dict(_png_texts(chunks))
            exif = dict(chunks).get(b"eXIf") or _raw_profile(texts, "exif") or _raw_profile(texts, "APP1")
            xmp = texts.pop(XMP_KEY, None) or _raw_profile(texts, "xmp")
        texts |= _exif_texts(exif) if isinstance(exif, bytes) else {}
    return texts | (_xmp_texts(xmp if isinstance(xmp, str) else _decoded(xmp)) if isinstance(xmp, str | bytes) else {})


def _decoded(data: bytes) -> str:
    """Many programs write UTF-8 where a format asks for Latin-1 or ASCII."""
    try:
        return data.decode().rstrip("\0")
    except UnicodeDecodeError:
        return data.decode("latin-1").rstrip("\0")


def _png_texts(chunks: list[png.Chunk]) -> Iterator[tuple[str, str]]:
    room = MAX_TEXT
    for kind, data in [each for each in chunks if each[0] in (b"tEXt", b"zTXt", b"iTXt")][:MAX_TEXTS]:
        key, _, text = data.partition(b"\0")
        deflated = kind == b"zTXt" or (kind == b"iTXt" and text.startswith(b"\1"))
        text = text[2:].split(b"\0", 2)[-1] if kind == b"iTXt" else text[deflated:]  # past the flags and the language
        with suppress(zlib.error):
            text = zlib.decompressobj().decompress(text, room + 1) if deflated else text
            if (room := room - len(text)) < 0:
                return
            yield _decoded(key), _decoded(text)


def _raw_profile(texts: dict[str, str], name: str) -> bytes | None:
    """ImageMagick and GIMP keep EXIF and XMP in a PNG as text: a name, a length and hex digits."""
    with suppress(KeyError, IndexError, ValueError):
        return bytes.fromhex(texts.pop(f"Raw profile type {name}").split(maxsplit=2)[2])
    return None


def _exif_texts(block: bytes) -> dict[str, str]:
    texts, exif = {}, Image.Exif()
    with suppress(Exception):  # a damaged block raises any type
        exif.load(block)
        for name in EXIF_TEXTS:
            if isinstance(value := exif.get(ExifTags.Base[name]), str | bytes):
                texts[f"exif:{name}"] = _decoded(value.encode("latin-1") if isinstance(value, str) else value)
        if value := exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.UserComment):
            texts["exif:UserComment"] = _user_comment(value.encode("latin-1") if isinstance(value, str) else value)
    return texts


def _user_comment(data: bytes) -> str:
    """Eight bytes name its encoding. Writers disagree on UTF-16's byte order, which the digits and spaces show."""
    if not data.startswith(b"UNICODE\0"):
        return _decoded(data[8:] if data.startswith((b"ASCII\0", bytes(8))) else data)
    big_endian = data[8::2].count(0) >= data[9::2].count(0)
    return data[8:].decode("utf-16-be" if big_endian else "utf-16-le", "replace").strip("\0\ufeff")


def _xmp_texts(xmp: str) -> dict[str, str]:
    """A property is an attribute, or an element that may hold a list of languages."""
    texts = {}
    for name in XMP_TEXTS:
        attribute, element = r"""=(?:"([^"<]*)"|'([^'<]*)')""", r">(?:\s*<rdf:Alt>\s*<rdf:li[^<>]*>)?([^<]*)"
        if found := re.search(f"{name}{attribute}|<{name}{element}", xmp):
            with suppress(ValueError):  # a character's number of thousands of digits
                texts[name] = html.unescape(found[1] or found[2] or found[3] or "")
    return texts
