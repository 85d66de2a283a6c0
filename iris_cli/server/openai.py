"""From the fields of OpenAI's images API to a wire request. A field has its effect here, or is refused."""

import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from PIL import ImageOps
from starlette.exceptions import HTTPException

from iris_cli.errors import UsageError
from iris_cli.hub.catalog import short_name
from iris_cli.images.pictures import read_original
from iris_cli.jobs.wire import WireRequest
from iris_cli.request import FILES, WRITTEN, InputFile
from iris_cli.server.job_queue import file_name
from iris_cli.settings import Setting, Whole

# Every setting of an image is an extra field, but for those that OpenAI's API has its own way to give.
FIELDS = {name: each for name, each in WRITTEN.items() if name not in (*FILES, "width", "height")}
FIELDS["n"] = Setting(Whole(1, 10), None, "The number of images.")
# The values that ask for nothing but what Iris does anyway.
HARMLESS = {
    "response_format": ("b64_json",),
    "quality": ("auto", "standard"),
    "background": ("auto", "opaque"),
    "moderation": ("auto", "low"),
    "stream": ("false",),
    "partial_images": ("0",),
}


class Order(NamedTuple):
    wire_request: WireRequest
    n: int
    file: Path


def check_model(name: object, served: str) -> None:
    if name != served and not (isinstance(name, str) and short_name(name) == served):
        raise HTTPException(404, f"this server runs {served}, not {str(name)[:80]!r}; ask for that, or name no model")


def read(body: Mapping[str, Any], served: str) -> Order:
    """A form's values are all text, so numbers may come as text."""
    fields = {name: value for name, value in body.items() if value is not None and name != "user"}
    check_model(fields.pop("model", served), served)
    if "prompt" not in fields:
        raise UsageError("the request has no prompt; add one")
    file = file_name(fields.pop("output_format", None), ("png", "jpeg", "webp"), "output_format")
    wire_request: WireRequest = {}
    for name, value in fields.items():
        shown, word = f"{name[:40]} {str(value)[:40]!r}", str(value).strip().lower()
        if name in FIELDS:
            wire_request[name] = FIELDS[name].read(name, value)
        elif name == "size":
            if size := re.fullmatch(r"(\d{1,9}) ?[x×] ?(\d{1,9})", word):
                wire_request["width"], wire_request["height"] = map(int, size.groups())
            elif word != "auto":
                raise UsageError(f"{shown} isn't a size; write it as 1024x1024, or auto")
        elif word not in HARMLESS.get(name, ()):
            remedy = f"use {' or '.join(HARMLESS[name])}" if name in HARMLESS else "leave it out"
            raise UsageError(f"Iris has nothing like {shown}; {remedy}")
    n = wire_request.pop("n", 1)
    return Order(wire_request, n, file)


def pictures(images: list[InputFile], mask: InputFile | None, starts: bool) -> WireRequest:
    """The images are references, except that with a mask or a strength the first is the picture to start from."""
    if mask is None and not starts:
        return {"inputs": images}
    return {"init": images[0], "inputs": images[1:], "mask": mask and _white_where_clear(mask)}


def _white_where_clear(mask: InputFile) -> InputFile:
    """OpenAI repaints where a mask is transparent, whatever its colours."""
    alpha, buffer = read_original(mask, as_data=True).alpha, io.BytesIO()
    if alpha is None or (white := ImageOps.invert(alpha)).getbbox() is None:
        raise UsageError("the mask has no transparent part; erase the part to redraw, and save it as a PNG")
    white.save(buffer, "PNG", compress_level=1)
    return InputFile(mask.name, buffer.getvalue())
