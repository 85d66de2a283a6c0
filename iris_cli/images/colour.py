"""What a picture's numbers mean. Every way of saying so becomes an ICC profile, which LittleCMS then applies."""

import io
import re
import struct
from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms

Floats = NDArray[np.float64]
Curve = Callable[[Floats], Floats]  # from stored values to light
D65, D50 = (0.3127, 0.3290), (0.9642, 1.0, 0.8249)  # as xy, and as XYZ
SRGB, P3 = (
    (*D65, 0.64, 0.33, 0.30, 0.60, 0.15, 0.06),
    (*D65, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
)  # white, red, green, blue
ADOBE_RGB = (*D65, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06)
BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])


def _srgb(x: Floats) -> Floats:
    return np.where(x <= 0.04045, x / 12.92, ((x + 0.055) / 1.055) ** 2.4)


def _bt709(x: Floats) -> Floats:
    return np.where(x < 0.081, x / 4.5, ((x + 0.099) / 1.099) ** (1 / 0.45))


def _power(exponent: float) -> Curve:
    return lambda x: x**exponent


# By their numbers in ITU-T H.273, which PNG's cICP and AVIF use. 2 is "unspecified".
PRIMARIES = {1: SRGB, 2: SRGB, 5: (*D65, 0.64, 0.33, 0.29, 0.60, 0.15, 0.06), 11: (0.314, 0.351, *P3[2:]), 12: P3}
PRIMARIES |= dict.fromkeys((6, 7), (*D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07))
PRIMARIES[9] = (*D65, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046)
CURVES: dict[int, Curve] = {2: _srgb, 4: _power(2.2), 5: _power(2.8), 8: _power(1), 13: _srgb, 17: _power(2.6)}
CURVES |= dict.fromkeys((1, 6, 14, 15), _bt709)


class HdrError(ValueError):
    """Its metadata is sound, but no sRGB picture shows what it shows."""


def profile_of(image: Image.Image, mode: str, chunks: Mapping[bytes, bytes], head: bytes) -> bytes | None:
    """The profile for its pixels in that mode, or None for sRGB. `chunks` are a PNG's, and `head` starts the file."""
    embedded, grey = image.info.get("icc_profile"), mode == "L"
    if b"cICP" in chunks:  # PNG ranks cICP, then iCCP, then sRGB, then gAMA with cHRM
        primaries, curve, _, full_range = chunks[b"cICP"]
        return _coded(primaries, curve, grey, full_range=bool(full_range))
    if embedded:
        space = ImageCms.ImageCmsProfile(io.BytesIO(embedded)).profile.xcolor_space.strip()
        # Editors leave a profile in place when they change the mode, and then it no longer describes the pixels.
        return embedded if {"CMYK": "CMYK", "GRAY": "L", "RGB": "RGB"}.get(space) == mode else None
    if image.format in ("AVIF", "HEIF") and (box := re.search(b"colrnclx(....)", head, re.DOTALL)):
        primaries, curve = struct.unpack(">HH", box[1])
        return _coded(primaries, curve, grey)
    if chunks.keys() & {b"gAMA", b"cHRM"} and b"sRGB" not in chunks:
        gamma, xy = image.info.get("gamma") or 1 / 2.2, image.info.get("chromaticity", SRGB)
        usual = abs(gamma - 1 / 2.2) < 0.005  # many programs write that for sRGB
        return (
            None
            if usual and np.allclose(xy, SRGB, atol=0.002)
            else _profile(xy, _srgb if usual else _power(1 / gamma), grey)
        )
    with suppress(KeyError):  # cameras name Adobe RGB in EXIF, with no profile
        if mode == "RGB" and image.getexif().get_ifd(ExifTags.IFD.Interop).get(1) == "R03":
            return _profile(ADOBE_RGB, _power(563 / 256), grey)
    return None


def _coded(primaries: int, curve: int, grey: bool, *, full_range: bool = True) -> bytes | None:
    if primaries not in PRIMARIES or curve not in CURVES:
        raise HdrError("it is HDR") if curve in (16, 18) else ValueError("its colour space is an unusual one")
    if not full_range:
        return _profile(PRIMARIES[primaries], lambda x: CURVES[curve](((255 * x - 16) / 219).clip(0, 1)), grey)
    return (
        None
        if (PRIMARIES[primaries], CURVES[curve]) == (SRGB, _srgb)
        else _profile(PRIMARIES[primaries], CURVES[curve], grey)
    )


def _profile(xy: tuple[float, ...], curve: Curve, grey: bool) -> bytes:
    """An ICC profile of version 2: a matrix, adapted to D50, and a table for the curve."""

    def xyz(values: object) -> bytes:
        return b"XYZ \0\0\0\0" + np.round(np.multiply(values, 65536)).astype(">i4").tobytes()  # type: ignore[call-overload,no-any-return]

    x, y = np.reshape(xy, (4, 2)).T
    if not (y > 0).all():
        raise ValueError("its cHRM chunk is damaged")
    white, *colours = np.stack([x / y, y / y, (1 - x - y) / y], axis=1)
    matrix = np.transpose(colours) * np.linalg.solve(np.transpose(colours), white)
    matrix = np.linalg.solve(BRADFORD, np.diag(BRADFORD @ D50 / (BRADFORD @ white)) @ BRADFORD @ matrix)
    table = (
        b"curv\0\0\0\0"
        + struct.pack(">I", 1024)
        + np.round(65535 * curve(np.linspace(0, 1, 1024))).astype(">u2").tobytes()
    )
    tags = {b"desc": b"desc\0\0\0\0\0\0\0\x08Picture\0" + bytes(80), b"cprt": b"text" + bytes(8), b"wtpt": xyz(D50)}
    for band, column in {b"k": None}.items() if grey else zip((b"r", b"g", b"b"), matrix.T, strict=True):
        tags |= {band + b"TRC": table} | ({} if column is None else {band + b"XYZ": xyz(column)})

    index, at = b"", 132 + 12 * len(tags)
    for name, data in tags.items():
        index, at = index + struct.pack(">4sII", name, at, len(data)), at + len(data)
    header = struct.pack(
        ">I4xI4s4s4s6H4s28x",
        at,
        0x02100000,
        b"mntr",
        b"GRAY" if grey else b"RGB ",
        b"XYZ ",
        2026,
        1,
        1,
        0,
        0,
        0,
        b"acsp",
    )
    return (header + xyz(D50)[8:]).ljust(128, b"\0") + struct.pack(">I", len(tags)) + index + b"".join(tags.values())


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile is None:
        return image.convert("RGB")
    return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), image.mode, "RGB").apply(image)


def from_srgb(image: Image.Image, mode: str, profile: bytes | None) -> Image.Image:
    if profile is None:
        return image.convert(mode)
    return ImageCms.buildTransform(ImageCms.createProfile("sRGB"), io.BytesIO(profile), "RGB", mode).apply(image)
