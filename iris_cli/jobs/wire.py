"""A wire request is JSON that holds a request and its input files, for another machine. One that arrives is untrusted.

Its keys are the request's fields. A file is {"name": ..., "data": base64}, and the name serves only in messages.
`verbatim` lists the prompts whose tags are only text.
"""

import base64
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from iris_cli.errors import IrisError, UsageError
from iris_cli.images import inputs
from iris_cli.request import FILES, SETTINGS, WRITTEN, InputFile, Request, map_files, override, unlike_defaults
from iris_cli.tags import TAG, Verbatim

WireRequest = dict[str, Any]
MAX_NAME = 999  # characters
PROMPTS = ("prompt", "negative_prompt")


def wrap(name: str, data: bytes) -> dict[str, str]:
    return {"name": name, "data": base64.b64encode(data).decode()}


def pack(request: Request, limit: float = math.inf) -> WireRequest:
    """It stops before reading more than `limit` bytes of files."""
    room = limit

    def read(path: str | InputFile, option: str) -> dict[str, str]:
        nonlocal room
        if isinstance(path, InputFile):
            return wrap(path.name, path.data)
        if Path(path).is_file() and (room := room - Path(path).stat().st_size) < 0:
            raise IrisError(f"{path} takes the request's files over {limit / 2**20:.0f} MiB; scale them down")
        return wrap(os.fspath(path)[-MAX_NAME:], inputs.read(path).data)

    packed = map_files(unlike_defaults(request.values()), read)
    literal = [name for name in PROMPTS if isinstance(packed.get(name), Verbatim) and TAG.search(packed[name])]
    return packed | ({"verbatim": literal} if literal else {})


def unpack(fields: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Request:
    """Its files stay in memory, so that however a process ends, it leaves none of them behind."""
    fields = dict(fields)
    literal = fields.pop("verbatim", None)
    for name in PROMPTS:
        if isinstance(literal, list) and name in literal and isinstance(fields.get(name), str):
            fields[name] = Verbatim(fields[name])
    if unknown := fields.keys() - WRITTEN.keys():
        raise UsageError(f"{min(unknown)[:40]!r} isn't a setting; use {', '.join(SETTINGS)}")
    given = {name: value for name, value in fields.items() if value is not None}
    for name, value in given.items():
        if name in FILES:
            WRITTEN[name].check(name, value)
        elif name not in ("width", "height") or type(value) is not int:  # a request may have its picture's own size
            given[name] = WRITTEN[name].read(name, value)
    return Request(**override(defaults or {}, map_files(given, _file)))


def _file(file: Any, option: str) -> InputFile:
    if isinstance(file, InputFile):  # from a form
        return file
    try:
        name, data = file.get("name", ""), base64.b64decode(file["data"], validate=True)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UsageError(f'{option} can\'t name a file on the server; send it as {{"data": BASE64}}') from None
    if not isinstance(name, str) or "\0" in name or len(name) > MAX_NAME:
        raise UsageError(f"the name of the {option} file must be text of at most {MAX_NAME} characters")
    return InputFile(name or f"the {option} file", data)
