"""Read pictures as cameras and editors save them."""

import io
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from iris_cli.errors import IrisError, first_line
from iris_cli.images import colour, inputs, png
from iris_cli.request import InputFile, Picture, Request

# Pillow's other readers include some that start outside programs.
FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM", "TGA")
MAX_PIXELS = 120_000_000
COLOUR_CHUNKS = (b"cICP", b"sRGB", b"gAMA", b"cHRM")
GREY_MODES = ("1", "L", "LA", "La", "I", "F", "I;16", "I;16B", "I;16L")
ORIGINAL = "iris:original"  # the key in a result's `Image.info`, where it has an input picture's pixels


@dataclass(frozen=True)
class Original:
    """A picture as its file has it, turned upright, with all that decides how it is shown and printed."""

    colours: Image.Image  # L, RGB or CMYK
    alpha: Image.Image | None = None
    profile: bytes | None = None  # None is sRGB
    embedded_profile: bytes | None = None  # the file's own, if that is how it said so
    png_chunks: tuple[png.Chunk, ...] = ()  # its other ways to say so
    dpi: tuple[float, float] | None = None
    deep: NDArray[np.uint16] | None = None  # the colours and the alpha in 16 bits, if it has so many

    @property
    def size(self) -> tuple[int, int]:
        return self.colours.size

    def srgb(self) -> Image.Image:
        """As a model sees it: in sRGB, laid over white."""
        flat = Image.new("RGB", self.size, "white")
        flat.paste(colour.to_srgb(self.colours, self.profile), mask=self.alpha)
        return flat

    def in_srgb(self) -> "Original":
        return Original(colour.to_srgb(self.colours, self.profile), self.alpha, dpi=self.dpi)

    def fitted(self, size: tuple[int, int]) -> "Original":
        if size == self.size:
            return self
        colours, alpha = (
            each and ImageOps.fit(each, size, Image.Resampling.LANCZOS) for each in (self.colours, self.alpha)
        )
        return replace(self, colours=colours or self.colours, alpha=alpha, deep=None)

    def image(self) -> Image.Image:
        image = self.colours.copy()
        if self.alpha:
            image.putalpha(self.alpha)
        image.info = {
            key: value for key, value in (("icc_profile", self.profile), ("dpi", self.dpi), (ORIGINAL, self)) if value
        }
        return image


def label(source: Picture) -> str:
    return "the picture" if isinstance(source, Image.Image) else str(source)


@contextmanager
def opened(source: Picture) -> Iterator[Image.Image]:
    """The picture with only its header read. Faults in decoding it inside the block are reported too."""
    name = label(source)
    too_large = IrisError(f"{name} is over {MAX_PIXELS // 10**6} megapixels or 1 GiB; scale it down first")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow's remarks on size and on odd EXIF blocks
            if isinstance(source, Image.Image):
                yield source
                return
            if not isinstance(source, InputFile):
                if not isinstance(source, str | os.PathLike) or not Path(source).is_file():
                    raise IrisError(f"there is no picture file {name[:200]}; check the path")
                if Path(source).stat().st_size > inputs.MAX_BYTES:
                    raise too_large
            Image.init()
            file = io.BytesIO(source.data) if isinstance(source, InputFile) else source
            with Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN]) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise too_large
                yield image
    except Image.DecompressionBombError as error:
        raise too_large from error
    except UnidentifiedImageError as error:
        raise IrisError(f"{name} is not a picture that Iris reads; save it as PNG, JPEG or WebP") from error
    except (OSError, ValueError, SyntaxError, EOFError, ImageCms.PyCMSError) as error:
        raise IrisError(f"can't read {name} ({first_line(error)}); save it again as an sRGB PNG") from error


def check_files(request: Request) -> None:
    """Refuse a missing, foreign or oversized input from its header alone."""
    for source in (*request.inputs, request.init, request.mask):
        if source is not None:
            with opened(source):
                pass
    if isinstance(request.embeddings, str | os.PathLike) and not Path(request.embeddings).is_file():
        raise IrisError(f"there is no embeddings file {request.embeddings}; check the path")


def read_picture(source: Picture) -> Image.Image:
    return read_original(source).srgb()


def read_original(source: Picture, *, as_data: bool = False) -> Original:
    """`as_data` takes the stored numbers whatever colours they stand for, as a mask needs."""
    with opened(source) as image:
        data = b""
        if image.format in ("PNG", "AVIF") and not as_data and not isinstance(source, Image.Image):
            data = source.data if isinstance(source, InputFile) else Path(source).read_bytes()
        chunks = (
            {kind: each for kind, each in png.chunks(data) if kind in (*COLOUR_CHUNKS, b"pHYs")}
            if image.format == "PNG"
            else {}
        )
        low_bytes = None if as_data or isinstance(source, Image.Image) else _low_bytes(source)
        turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        upright, deep = ImageOps.exif_transpose(image), None
        mode = "L" if upright.mode in GREY_MODES else "CMYK" if upright.mode == "CMYK" else "RGB"
        if upright.mode[0] in "IF":
            upright, deep = _deep_grey(upright, as_data)
        alpha = upright.convert("RGBA").getchannel("A") if upright.has_transparency_data else None
        if low_bytes is not None:
            deep = (np.asarray(upright) * np.uint16(256) + low_bytes).astype(np.uint16)
        if deep is not None and alpha and deep.shape[2] in (1, 3):
            deep = np.dstack([deep, np.asarray(alpha) * np.uint16(257)])

        profile = None if as_data else colour.profile_of(image, mode, chunks, data[:4096])
        if profile:
            colour.to_srgb(Image.new(mode, (1, 1)), profile)  # a damaged one shows here, under the file's name
        embedded = profile if profile == image.info.get("icc_profile") else None
        if (pixel_shape := chunks.pop(b"pHYs", None)) and "aspect" in image.info and not turned:
            chunks[b"pHYs"] = pixel_shape
        x, y = map(float, image.info.get("dpi", (0, 0)))
        dpi = ((y, x) if turned else (x, y)) if 1 < min(x, y) <= max(x, y) < 2**16 and math.isfinite(x + y) else None
        return Original(upright.convert(mode), alpha, profile, embedded, tuple(chunks.items()), dpi, deep)


def _low_bytes(source: Picture) -> NDArray[np.uint8] | None:
    """Pillow keeps only the high byte of 16-bit colour. Told of the other byte order, it gives the low one."""
    with opened(source) as image:
        tiles, swapped = getattr(image, "tile", ()), {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}
        modes = [tile.args if isinstance(tile.args, str) else str((tile.args or [""])[0]) for tile in tiles]
        if not modes or not all(mode[:-1] in ("RGB;16", "RGBA;16") for mode in modes):
            return None
        for index, (tile, mode) in enumerate(zip(tiles, modes, strict=True)):
            other = mode[:-1] + swapped[mode[-1]]
            tiles[index] = tile._replace(args=other if isinstance(tile.args, str) else (other, *tile.args[1:]))  # type: ignore[index]
        return np.asarray(ImageOps.exif_transpose(image))


def _deep_grey(image: Image.Image, as_data: bool) -> tuple[Image.Image, NDArray[np.uint16] | None]:
    """In 8 bits and in 16. Pillow's own conversion clips such greys instead of scaling them.

    Floats and 32-bit integers don't say what white is, so it is the first of 1, 255 and 65535 that holds them all.
    """
    values = np.nan_to_num(np.asarray(image))
    most, floats = float(values.max()), image.mode == "F"
    white = 1 if floats and most <= 1.1 else 255 if most <= 255.5 and (as_data or image.mode in ("F", "I")) else 65535
    dim = floats and 1.1 < most < 16 and not (values == values.round()).all()
    if dim or most > 65535.5 or values.min() < -0.1 * white:
        raise ValueError(f"its values run from {values.min():g} to {most:g}, which shows no black and white")
    deep = (values * np.float32(65535 / white)).round().clip(0, 65535).astype(np.uint16)
    grey = Image.fromarray((deep / np.float32(257)).round().astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey, deep[..., None]
