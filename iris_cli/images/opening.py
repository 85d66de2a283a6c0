"""Open a picture file with Pillow. Only its pixels have to be sound."""

import io
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from PIL import Image, UnidentifiedImageError

from iris_cli.errors import IrisError, first_line
from iris_cli.images import inputs, stripping
from iris_cli.request import InputFile, Picture

# Pillow's other readers include some that start outside programs.
FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM", "TGA")
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")
MAX_PIXELS = 120_000_000
DAMAGED = "iris:damaged"  # the key in `Image.info` of the kinds of metadata that had to be left out
Step = Callable[[Image.Image], object]


def label(source: Picture) -> str:
    return "the picture" if isinstance(source, Image.Image) else str(source)


def file_bytes(source: Picture) -> bytes:
    """Of a picture that has been opened. A Pillow image has none."""
    if isinstance(source, InputFile):
        return source.data
    return Path(source).read_bytes() if isinstance(source, str | os.PathLike) else b""


def decode(image: Image.Image) -> None:
    image.load()


def decode_nothing(image: Image.Image) -> None:
    """The header is enough."""


@contextmanager
def opened(source: Picture, step: Step = decode_nothing) -> Iterator[Image.Image]:
    """The picture with its header read, and then `step` done to it, such as `decode`.

    Faults in working on it inside the block are reported too.
    """
    name = label(source)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow's remarks on size and on odd EXIF blocks
            if isinstance(source, Image.Image):
                with _as_os_error():
                    step(source)
                yield source
                return
            with _file(source) as file:
                try:
                    image = _open(file, name, step)
                except OSError as error:
                    image = _open_stripped(file_bytes(source), name, step, error)
                with image:
                    yield image
    except UnidentifiedImageError as error:
        raise IrisError(f"{name} is not a picture that Iris reads; save it as PNG, JPEG or WebP", "bad_file") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise IrisError(f"can't read {name} ({first_line(error)}); save it again as an sRGB PNG", "bad_file") from error


@contextmanager
def _as_os_error() -> Iterator[None]:
    """Pillow's readers meet a damaged file with exceptions of every type."""
    try:
        yield
    except (IrisError, OSError):
        raise
    except Exception as error:
        raise OSError(first_line(error)) from error


def _file(source: Picture) -> BinaryIO:
    if isinstance(source, InputFile):
        return io.BytesIO(source.data)
    if not isinstance(source, str | os.PathLike) or not Path(source).is_file():
        raise IrisError(f"there is no picture file {label(source)[:200]}; check the path", "not_found")
    if Path(source).stat().st_size > inputs.MAX_BYTES:
        raise _too_large(label(source))
    return Path(source).open("rb")


@_as_os_error()
def _open(file: BinaryIO, name: str, step: Step) -> Image.Image:
    head = file.read(32)
    file.seek(0)
    Image.init()
    try:
        if head[4:8] == b"ftyp" and b"avif" not in head and any(brand in head for brand in HEIC_BRANDS):
            image = _open_heic(file, name)
        else:
            image = Image.open(file, formats=[each for each in FORMATS if each in Image.OPEN])
    except Image.DecompressionBombError as error:
        raise _too_large(name) from error
    if image.width * image.height > MAX_PIXELS:
        raise _too_large(name)
    step(image)
    return image


def _open_heic(file: BinaryIO, name: str) -> Image.Image:
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise IrisError(f"{name} is HEIC; run `pip install pillow-heif`, or save it as JPEG", "bad_file") from None
    return HeifImageFile(file)  # type: ignore[no-untyped-call]


def _open_stripped(data: bytes, name: str, step: Step, fault: OSError) -> Image.Image:
    """Without any metadata, and then with each kind that does no harm."""
    kept, damaged, last = list[str](), list[str](), stripping.keeping(data, ())
    if last == data:
        raise fault
    image = _open(io.BytesIO(last), name, step)
    for kind in stripping.KINDS:
        if (more := stripping.keeping(data, [*kept, kind])) != last:
            try:
                image, last = _open(io.BytesIO(more), name, step), more
                kept.append(kind)
            except OSError:
                damaged.append(kind)
    image.info[DAMAGED] = damaged
    return image


def _too_large(name: str) -> IrisError:
    return IrisError(f"{name} is over {MAX_PIXELS // 10**6} megapixels or 1 GiB; scale it down first", "bad_file")
