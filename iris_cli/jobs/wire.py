"""A wire request is JSON that holds a request and its input files, for another machine. One that arrives is untrusted.

Its keys are the request's fields. A file is {"name": ..., "data": base64}, and the name is only ever a label.
"""

import base64
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from iris_cli.errors import IrisError, UsageError
from iris_cli.events import Callback, Event, Notice
from iris_cli.images import metadata
from iris_cli.request import MAX_INPUTS, SETTINGS, Request, map_files, unlike_defaults

if TYPE_CHECKING:
    from iris_cli.engine.pipeline import Pipeline
    from iris_cli.result import Result

WireRequest = dict[str, Any]
MAX_NAME = 999  # characters, as in a record


def wrap(name: str, data: bytes) -> dict[str, str]:
    return {"name": name, "data": base64.b64encode(data).decode()}


def pack(request: Request, limit: float = math.inf) -> WireRequest:
    """It stops before reading more than `limit` bytes of files."""
    room = limit

    def read(path: str, option: str) -> dict[str, str]:
        nonlocal room
        try:
            if (room := room - Path(path).stat().st_size) < 0:
                raise IrisError(f"{path} takes the request's files over {limit / 2**20:.0f} MiB; scale them down")
            return wrap(metadata.describe_file(path, option)["name"], Path(path).read_bytes())
        except OSError as error:
            raise IrisError(f"can't read {path} ({error.strerror}); check the path") from error

    return map_files(unlike_defaults(request.values()), read)


class Received:
    """A request that arrived, with its files under numbers in a private folder."""

    def __init__(self, wire_request: Mapping[str, Any], folder: str) -> None:
        self.folder = folder
        self.names: list[str] = []
        if unknown := wire_request.keys() - SETTINGS.keys():
            raise UsageError(f"{min(unknown)[:40]!r} isn't a setting; use {', '.join(SETTINGS)}")
        given = {name: value for name, value in wire_request.items() if value is not None}
        if not isinstance(inputs := given.get("inputs", []), list) or len(inputs) > MAX_INPUTS:
            raise UsageError(f"inputs must be a list of at most {MAX_INPUTS} files")
        self.request = Request(**map_files(given, self._store))

    def _store(self, file: Any, option: str) -> Path:
        try:
            name, data = file.get("name", ""), base64.b64decode(file["data"], validate=True)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise UsageError(f'{option} can\'t name a file on the server; send it as {{"data": BASE64}}') from None
        if not isinstance(name, str) or "\0" in name or len(name) > MAX_NAME:
            raise UsageError(f"the name of the {option} file must be text of at most {MAX_NAME} characters")
        path = Path(self.folder, str(len(self.names)))
        path.write_bytes(data)
        self.names.append(name)
        return path

    def check(self, pipeline: "Pipeline") -> None:
        from iris_cli.images.pictures import check_files

        with self._naming_errors():
            pipeline.check(self.request)
            check_files(self.request)

    def describe(self, pipeline: "Pipeline") -> metadata.Record:
        with self._naming_errors():
            return self._named_record(metadata.describe(pipeline.resolve(self.request), pipeline.origin))

    def generate(self, pipeline: "Pipeline", on_event: Callback, previews: bool = False) -> "Result":
        def emit(event: Event) -> None:
            on_event(replace(event, text=self._named(event.text)) if isinstance(event, Notice) else event)

        with self._naming_errors():
            result = pipeline.generate(self.request, emit, previews=previews)
        return replace(result, metadata=self._named_record(result.metadata))

    def _named(self, text: str) -> str:
        stored = re.escape(self.folder + os.sep) + r"(\d+)"
        return re.sub(stored, lambda match: self.names[int(match[1])] or f"file {int(match[1]) + 1}", text)

    def _named_record(self, record: metadata.Record) -> metadata.Record:
        settings = map_files(record["settings"], lambda file, _: file | {"name": self.names[int(file["name"])]})
        return record | {"settings": settings}

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except IrisError as error:
            raise type(error)(self._named(str(error))) from None
