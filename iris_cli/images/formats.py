"""Put an image and its record into a file's bytes, and find the record in a file.

Pillow is imported on use, since a server's client can do without it.
"""

import io
import json
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from iris_cli.errors import IrisError, UsageError
from iris_cli.images import metadata
from iris_cli.jobs.destination import FORMATS, format_of
from iris_cli.request import Request

if TYPE_CHECKING:
    from PIL import Image

JPEG_PROMPT_BYTES = 50_000  # of the 64 KiB that a JPEG's EXIF block holds, leaving room for the other settings


def check_fits(request: Request, path: Path) -> None:
    if format_of(path) == "JPEG":
        text = request.prompt + request.negative_prompt
        if len(json.dumps(text)) + len(text.encode("utf-16")) > JPEG_PROMPT_BYTES:
            raise UsageError("the prompt is too long for a JPEG's metadata; shorten it, or write a .png or .webp")


def encode(image: "Image.Image", record: metadata.Record, path: Path) -> bytes:
    from PIL import ExifTags, Image, PngImagePlugin

    kind = format_of(path)
    options: dict[str, Any] = {}
    if kind == "PNG":
        texts = PngImagePlugin.PngInfo()
        texts.add_text("parameters", metadata.parameters(record))
        texts.add_text("iris", json.dumps(record))
        texts.add_text("iris:seed", str(record["settings"]["seed"]))
        options = {"pnginfo": texts, "compress_type": zlib.Z_RLE}  # as small on photographs, in half the time
    elif kind != "PPM":
        exif = Image.Exif()
        exif[ExifTags.Base.Software] = f"Iris {record['iris']}"
        exif[ExifTags.Base.ImageDescription] = json.dumps(record)
        comment = b"UNICODE\0" + metadata.parameters(record).encode("utf-16-be")
        exif[ExifTags.IFD.Exif] = {ExifTags.Base.UserComment: comment}
        options = {"exif": exif.tobytes(), "quality": 95, "subsampling": 0}
    buffer = io.BytesIO()
    try:
        image.save(buffer, kind, **options)
    except ValueError as error:
        raise IrisError(f"the settings are too long for {path.name}'s metadata; write a .png") from error
    return buffer.getvalue()


def decode(data: bytes) -> "Image.Image":
    from PIL import Image

    return Image.open(io.BytesIO(data), formats=list(FORMATS.values())).convert("RGB")


def read_record(path: Path) -> metadata.Record:
    from PIL import ExifTags

    from iris_cli.images.pictures import opened

    with opened(path) as image:
        text = image.info.get("iris") if image.format == "PNG" else image.getexif().get(ExifTags.Base.ImageDescription)
    if not isinstance(text, str) or not text.startswith("{"):
        raise IrisError(f"{path} holds no Iris settings; use a PNG, JPEG or WebP as Iris saved it")
    return metadata.parse(text, str(path))
