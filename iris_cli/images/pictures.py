"""Read pictures as cameras and editors save them, into upright sRGB."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from iris_cli.errors import IrisError, first_line
from iris_cli.request import Picture, Request

# Pillow's other readers include some that start outside programs.
FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM", "TGA")
MAX_PIXELS = 120_000_000
MAX_BYTES = 1 << 30


def label(source: Picture) -> str:
    return "the picture" if isinstance(source, Image.Image) else os.fspath(source)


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
            if not Path(source).is_file():
                raise IrisError(f"there is no picture file {name}; check the path")
            if Path(source).stat().st_size > MAX_BYTES:
                raise too_large
            Image.init()
            with Image.open(source, formats=[name for name in FORMATS if name in Image.OPEN]) as image:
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
    if request.embeddings is not None and not Path(request.embeddings).is_file():
        raise IrisError(f"there is no embeddings file {request.embeddings}; check the path")


def read_picture(source: Picture) -> Image.Image:
    """RGB, with any transparency laid over white."""
    with opened(source) as image:
        return _flatten(image, "white", image.info.get("icc_profile"))


def read_mask(source: Picture) -> Image.Image:
    """Grey levels as stored, with any transparency laid over black: what was never painted is kept."""
    with opened(source) as image:
        mask = _flatten(image, "black", None).convert("L")
    if mask.getbbox() is None:
        raise IrisError(f"the mask {label(source)} has no white in it; paint the part to redraw white")
    return mask


def _flatten(image: Image.Image, background: str, profile: bytes | None) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        image = _eight_bits(image)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if profile:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = {"CMYK": "CMYK", "GRAY": "L"}.get(source.profile.xcolor_space.strip(), "RGB")
        # Editors leave a profile in place when they change the mode, and then it no longer describes the pixels.
        if mode == {"CMYK": "CMYK", "1": "L", "L": "L", "LA": "L"}.get(image.mode, "RGB"):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.buildTransform(source, srgb, mode, "RGB").apply(image.convert(mode))
    flat = Image.new("RGB", image.size, background)
    flat.paste(image.convert("RGB"), mask=alpha)
    return flat


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greys instead of scaling them."""
    values = np.asarray(image)
    scaled = np.nan_to_num(values * np.float32(255 if image.mode == "F" else 1 / 257))
    grey = Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey
