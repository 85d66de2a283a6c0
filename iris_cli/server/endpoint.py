"""The client's end of HTTP: where a server is, and its replies as lines of JSON. This module imports nothing slow."""

import io
import json
import socket
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from time import monotonic, sleep
from typing import Any
from urllib.parse import urlsplit

from iris_cli.errors import FatalError, IrisError, UsageError, first_line
from iris_cli.events import Callback, Notice, ignore
from iris_cli.server.protocol import MAX_BODY, TOO_LARGE, is_loopback

CONNECT_SECONDS = 10
RETRY_SECONDS = 1
WAKE_SECONDS = 0.2


class NoAnswer(ConnectionError):
    """Nothing listens there, or the reply broke off."""


class Refused(ConnectionError):
    """The server will take no request of ours."""


class Endpoint:
    def __init__(self, url: str, key: str, on_event: Callback = ignore, max_body: float = MAX_BODY) -> None:
        self.url, self.key, self.on_event, self.max_body = url, key, on_event, max_body
        url = url.strip()
        try:
            self.parts = urlsplit(url if "://" in url else f"http://{url}")
            self.address = self.parts.hostname or "", self.parts.port
            if self.parts.scheme not in ("http", "https") or not self.parts.hostname or self.parts.username:
                raise ValueError
        except ValueError:
            raise UsageError("--server (or $IRIS_SERVER) must be a URL such as http://127.0.0.1:8000") from None
        if key and "://" not in url and not is_loopback(self.address[0]):
            raise UsageError(
                f"IRIS_API_KEY would cross the network in the clear; write https://{url}, or http://{url} to allow that"
            )

    def ask(self, route: str, body: dict[str, Any] | None = None, patience: float | None = None) -> dict[str, Any]:
        with closing(self.lines(route, body, patience)) as lines:
            return next(lines)

    def lines(
        self, route: str, body: dict[str, Any] | None = None, patience: float | None = None
    ) -> Generator[dict[str, Any], None, None]:
        """It raises if more are read than were sent. A line with a `size` gets the bytes that follow it as `file`.

        A full queue is waited out. Without `patience` so is a silence, since a model may be loading or the queue long.
        """
        data = None if body is None else json.dumps(body).encode()
        if data and len(data) > self.max_body:
            raise IrisError(TOO_LARGE)
        told = False
        while True:
            kind = HTTPSConnection if self.parts.scheme == "https" else HTTPConnection
            with (
                self.talking(),
                closing(kind(*self.address, timeout=CONNECT_SECONDS)) as connection,
                self._send(connection, route, data, patience) as response,
            ):
                if response.status != 429:
                    for text in response:
                        line = self._checked(json.loads(text), response.status)
                        yield line | {"file": _exactly(response, line["size"])} if "size" in line else line
                    raise EOFError("the reply ended early")
            if not told:
                self.on_event(Notice("server", "the server's queue is full; waiting for a place"))
            told = True
            sleep(RETRY_SECONDS)

    def _send(self, connection: HTTPConnection, route: str, data: bytes | None, patience: float | None) -> HTTPResponse:
        connection.response_class = _Response
        connection.connect()
        connection.sock.settimeout(patience)
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        connection.request("POST" if data else "GET", self.parts.path.rstrip("/") + route, data, headers)
        return connection.getresponse()

    def _checked(self, line: dict[str, Any], status: int) -> dict[str, Any]:
        if "error" not in line:
            return line
        status, message = line.get("status", status), line["error"]["message"]
        if status == 404:
            raise LookupError(message)
        if status in (401, 403):
            raise Refused(f"{self.url} says: {message}")
        raise {400: UsageError, 503: FatalError}.get(status, IrisError)(message, line["error"].get("code"))

    @contextmanager
    def talking(self) -> Iterator[None]:
        try:
            yield
        except (Refused, NoAnswer):
            raise
        except (OSError, HTTPException, EOFError) as error:
            raise NoAnswer(
                f"no answer from {self.url} ({first_line(error)}); start `iris serve`, or work here with --server="
            ) from error
        except (ValueError, LookupError, TypeError) as error:
            raise Refused(
                f"{self.url} doesn't answer as this version of `iris serve` does; check the URL, or update Iris"
            ) from error


def _exactly(response: HTTPResponse, size: int) -> bytes:
    if len(data := response.read()) != size:
        raise EOFError("the reply ended early")
    return data


class _Waking(io.RawIOBase):
    """Reads that wait in short turns: on Windows, Ctrl-C doesn't end a wait for a socket."""

    def __init__(self, sock: socket.socket, file: io.IOBase) -> None:
        self.sock, self.file = sock, file  # the socket stays open as long as its file
        self.patience = sock.gettimeout()
        sock.settimeout(WAKE_SECONDS)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        began = monotonic()
        while self.patience is None or monotonic() < began + self.patience:
            with suppress(TimeoutError):
                return self.sock.recv_into(buffer)
        raise TimeoutError("timed out")

    def close(self) -> None:
        self.file.close()
        super().close()


class _Response(HTTPResponse):
    def __init__(self, sock: socket.socket, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        self.fp = io.BufferedReader(_Waking(sock, self.fp))
