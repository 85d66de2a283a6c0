"""What the routes share: reading a request's JSON or form, and writing a reply."""

import base64
import io
import json
from collections import Counter
from typing import Any

from PIL import Image
from starlette.requests import Request
from starlette.responses import Response

from iris_cli.errors import UsageError
from iris_cli.request import MAX_INPUTS, InputFile
from iris_cli.settings import Kind, Setting, Switch

MAX_FIELDS = 100


def reply(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")


def read_json(body: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(body, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise UsageError('the body isn\'t a JSON object; send one such as {"prompt": "a cat"}')
    return fields


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise UsageError(f"{Counter(name for name, _ in pairs).most_common(1)[0][0][:40]!r} is given twice; keep one")
    return fields


async def read_form(request: Request) -> tuple[dict[str, str], list[InputFile], InputFile | None]:
    """Its text fields, its images and its mask."""
    fields, images, mask = {}, [], None
    async with request.form(max_files=MAX_INPUTS + 1, max_fields=MAX_FIELDS) as form:
        for name, value in form.multi_items():
            if name in fields or (name == "mask" and mask):
                raise UsageError(f"{name[:40]} is given twice; keep one")
            if isinstance(value, str) == (name in ("image", "image[]", "mask")):
                raise UsageError(f"{name[:40]} is of the wrong kind; upload image and mask as files, and nothing else")
            if isinstance(value, str):
                fields[name] = value
            elif name == "mask":
                mask = InputFile(value.filename or f"the {name}", await value.read())
            else:
                images.append(InputFile(value.filename or f"the {name}", await value.read()))
    return fields, images, mask


def read_base64(text: object, name: str) -> InputFile:
    """A picture that is given as base64, or as a data URL."""
    try:
        if not isinstance(text, str):
            raise ValueError
        data = text.partition(",")[2] if text.startswith("data:") else text
        return InputFile(name, base64.b64decode("".join(data.split()), validate=True))
    except ValueError:
        raise UsageError(f"{name} must be a picture in base64; the server opens no file or URL") from None


def to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def quick_file(image: Image.Image, kind: str = "png") -> bytes:
    """A picture that is only passed on or glanced at, so it has no record and is hardly compressed."""
    buffer = io.BytesIO()
    image.save(buffer, kind, compress_level=1)
    return buffer.getvalue()


def read_format(kind: object, kinds: tuple[str, ...], field: str) -> str:
    if (word := "png" if kind is None else str(kind).strip().lower().replace("jpg", "jpeg")) not in kinds:
        raise UsageError(f"{field} must be one of {', '.join(kinds)}")
    return word


def read_field(name: str, kind: Kind, value: object) -> Any:
    """A field of another API, which has no flag to be named by. Such APIs take 0 and 1 for a switch."""
    if value is None:
        return None
    try:
        return Setting(kind, None, "").read(
            name, bool(value) if isinstance(kind, Switch) and value in (0, 1) else value
        )
    except UsageError:
        raise UsageError(f"{name} must be {kind.wanted}, not {str(value)[:40]!r}") from None
