"""`--server`: have a warm `iris serve` make the images. It sends finished files, so this imports nothing slow."""

import base64
import io
import json
import socket
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from time import sleep
from typing import Any
from urllib.parse import urlsplit

from iris_cli.errors import FatalError, IrisError, UsageError, first_line
from iris_cli.events import Block, Callback, Notice, Phase, Preview, Step
from iris_cli.images import metadata
from iris_cli.images.formats import format_of
from iris_cli.jobs.executor import Drawn, Job, Turns
from iris_cli.jobs.wire import WireRequest, pack
from iris_cli.model_settings import ModelSettings
from iris_cli.request import InputFile, Request
from iris_cli.server.protocol import MAX_BODY, TOO_LARGE, api_key, comparable, hashes, is_loopback
from iris_cli.settings import flag

CONNECT_SECONDS = 10
RETRY_SECONDS = 1
WAKE_SECONDS = 0.2
EVENTS: dict[str, Any] = {kind.__name__.lower(): kind for kind in (Phase, Step, Block, Notice)}


class Client:
    def __init__(self, url: str, setup: ModelSettings, on_event: Callback) -> None:
        self.url, self.on_event = url, on_event
        url = url.strip()
        try:
            self.parts = urlsplit(url if "://" in url else f"http://{url}")
            self.address = self.parts.hostname or "", self.parts.port
            if self.parts.scheme not in ("http", "https") or not self.parts.hostname or self.parts.username:
                raise ValueError
        except ValueError:
            raise UsageError("--server (or $IRIS_SERVER) must be a URL such as http://127.0.0.1:8000") from None
        if api_key() and "://" not in url and not is_loopback(self.address[0]):
            raise UsageError(
                f"IRIS_API_KEY would cross the network in the clear; write https://{url}, or http://{url} to allow that"
            )
        with self._talking():
            (about,) = self._ask("/iris")
            self.origin = metadata.Origin(**about["origin"])
            self._match(setup, about["setup"], about["setup_hashes"])
            for notice in about["notices"]:
                if not (setup.no_license_info and notice["topic"] == "license"):
                    on_event(Notice(**notice))

    def _match(self, setup: ModelSettings, served: dict[str, Any], served_hashes: dict[str, str]) -> None:
        """The server opened its model long ago, so a flag for that can only confirm what it runs."""
        setup = replace(setup.with_named_model(), no_license_info=False)
        origin, unset = self.origin._asdict(), comparable(ModelSettings())
        asked = comparable(setup)
        for (name, value), own in zip(asked.items(), hashes(asked).values(), strict=True):
            if value not in (unset[name], "auto", origin.get(name)) and own != served_hashes.get(name):
                option = "--no-mmap" if name == "mmap" else flag(name)
                raise UsageError(
                    f"{self.url} runs with {_spelt(option, served.get(name) or origin.get(name))}, "
                    f"not {_spelt(option, value)}; ask for what it runs, restart it, or work here with --server="
                )

    def check(self, request: Request) -> None:
        self.describe(request)

    def describe(self, request: Request) -> metadata.Record:
        with self._talking():
            (record,) = self._ask("/iris/resolve", _packed(request))
        return record

    def draw(self, jobs: Iterable[Job], previews: bool) -> Turns:
        return ((job, partial(self._draw, job, previews)) for job in jobs)

    def _draw(self, job: Job, previews: bool, on_event: Callback) -> Drawn:
        def file() -> bytes:
            with self._talking():
                (last,) = lines
                return base64.b64decode(last["data"])

        body = _packed(job.request) | {"format": format_of(job.path).lower(), "previews": previews}
        lines = self._ask("/iris/generate", body)
        with self._talking():
            for line in lines:
                kind = line.pop("event")
                if kind == "result":
                    return Drawn(line["metadata"], line["seconds"], line["step_seconds"], file)
                if kind == "preview":
                    from iris_cli.images.pictures import read_picture

                    on_event(
                        Preview(line["step"], read_picture(InputFile("a preview", base64.b64decode(line["data"]))))
                    )
                elif kind in EVENTS:
                    on_event(EVENTS[kind](**line))
            raise EOFError("the reply ended early")

    def _ask(self, route: str, body: dict[str, Any] | None = None) -> Iterator[dict[str, Any]]:
        """The reply's lines of JSON. A full queue is waited out."""
        data = None if body is None else json.dumps(body).encode()
        if data and len(data) > MAX_BODY:
            raise IrisError(TOO_LARGE)
        told = False
        while True:
            kind = HTTPSConnection if self.parts.scheme == "https" else HTTPConnection
            with closing(kind(*self.address, timeout=CONNECT_SECONDS)) as connection:
                response = self._send(connection, route, data)
                if response.status != 429:
                    yield from (self._checked(json.loads(line), response.status) for line in response)
                    return
            if not told:
                self.on_event(Notice("server", "the server's queue is full; waiting for a place"))
            told = True
            sleep(RETRY_SECONDS)

    def _send(self, connection: HTTPConnection, route: str, data: bytes | None) -> HTTPResponse:
        connection.response_class = _Response
        connection.connect()
        connection.sock.settimeout(None)  # a model may still be loading, or the queue long
        headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {key}"} if (key := api_key()) else {}
        )
        connection.request("POST" if data else "GET", self.parts.path.rstrip("/") + route, data, headers)
        return connection.getresponse()

    def _checked(self, line: dict[str, Any], status: int) -> dict[str, Any]:
        if "error" not in line:
            return line
        status, message = line.get("status", status), line["error"]["message"]
        if status == 404:
            raise LookupError(message)
        if status in (401, 403):
            raise _Refused(f"{self.url} says: {message}")
        raise {400: UsageError, 503: FatalError}.get(status, IrisError)(message)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except _Refused:
            raise
        except (OSError, HTTPException, EOFError) as error:
            raise ConnectionError(
                f"no answer from {self.url} ({first_line(error)}); start `iris serve`, or work here with --server="
            ) from error
        except (ValueError, LookupError, TypeError) as error:
            raise ConnectionError(
                f"{self.url} doesn't answer as this version of `iris serve` does; check the URL, or update Iris"
            ) from error


class _Waking(io.RawIOBase):
    """Reads that wait as long as it takes, but in short turns: on Windows, Ctrl-C doesn't end a wait for a socket."""

    def __init__(self, sock: socket.socket, file: io.IOBase) -> None:
        self.sock, self.file = sock, file  # the socket stays open as long as its file
        sock.settimeout(WAKE_SECONDS)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            with suppress(TimeoutError):
                return self.sock.recv_into(buffer)

    def close(self) -> None:
        self.file.close()
        super().close()


class _Response(HTTPResponse):
    def __init__(self, sock: socket.socket, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        self.fp = io.BufferedReader(_Waking(sock, self.fp))


class _Refused(ConnectionError):
    """The server will take no request of ours."""


def _packed(request: Request) -> WireRequest:
    return pack(request, MAX_BODY * 3 // 4)  # as base64


def _spelt(option: str, value: object) -> str:
    if option == "--no-mmap":
        return "--mmap" if value else option
    return f"{option} {' '.join(map(str, value)) if isinstance(value, list) else value}" if value else f"no {option}"
