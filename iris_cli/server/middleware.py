"""What every request passes first: who may ask, how much and how many at once, and what ends when a client leaves."""

import asyncio
import hmac
import json
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from iris_cli.errors import FatalError, IrisError, UsageError
from iris_cli.server.protocol import MAX_BODY, TOO_LARGE, is_loopback

PLACES = 16  # requests held at once, the running one included
STALL_SECONDS = 60  # after which a client that neither sends nor reads loses its place
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def reply(body: object, status: int = 200) -> Response:
    return Response(json.dumps(body), status, HEADERS.get(status), "application/json")


def explain(error: Exception) -> tuple[dict[str, Any], int]:
    """An error in OpenAI's form, and its status."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, IrisError):
        status, message = {UsageError: 400, FatalError: 503}.get(type(error), 422), str(error)
    else:
        traceback.print_exception(error)
        status, message = 500, f"the server failed ({type(error).__name__}); see its log"
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}, status


class Middleware:
    """Routes leave what must end with the request on `state.exits`."""

    def __init__(self, app: ASGIApp, key: str, log: Callable[[str], None]) -> None:
        self.app, self.key, self.log = app, key, log
        self.held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, outcome = time.perf_counter(), "abandoned"
        status = None

        async def answer(message: Message) -> None:
            nonlocal status, outcome
            status = message.get("status", status)
            async with asyncio.timeout(STALL_SECONDS):
                await send(message)
            if "body" in message and not message.get("more_body"):
                outcome = str(status)

        try:
            with ExitStack() as exits:
                self._admit(headers := Headers(scope=scope))
                if "content-length" in headers or "transfer-encoding" in headers:  # every job has a body
                    self._hold(exits)
                scope["state"] = {"exits": exits}
                await self._run(scope, await _read(receive), receive, answer)
        except (TimeoutError, EOFError, asyncio.CancelledError):  # it stalled or left, or the server is stopping
            pass
        except Exception as error:
            response = reply(*explain(error))
            if status is None:
                await response(scope, receive, answer)
        self.log(f"{scope['method']} {scope['path'][:80]} {outcome}, {time.perf_counter() - began:.2f} s")

    def _admit(self, headers: Headers) -> None:
        # Browsers put an Origin on every POST. A page that has rebound its own name to this machine shows in Host.
        if "origin" in headers:
            raise HTTPException(403, "web pages may not use this server; call it from a program")
        if self.key:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode(), self.key.encode()):
                raise HTTPException(401, "the API key is missing or wrong; set IRIS_API_KEY to the server's")
        elif not is_loopback(_host_name(headers.get("host", ""))):
            raise HTTPException(403, "a server without an API key answers only as localhost; use that name")
        if int(headers.get("content-length", 0)) > MAX_BODY:
            raise HTTPException(413, TOO_LARGE)

    def _hold(self, exits: ExitStack) -> None:
        def release() -> None:
            self.held -= 1

        if self.held >= PLACES:
            raise HTTPException(429, f"the queue is full ({PLACES} requests); try again in a moment")
        self.held += 1
        exits.callback(release)

    async def _run(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Run the route until it is done or the client leaves."""
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body})
        route, left = asyncio.ensure_future(self.app(scope, replay.get, send)), asyncio.ensure_future(receive())
        left.add_done_callback(lambda _: route.cancel())
        try:
            await route
        finally:
            left.cancel()


async def _read(receive: Receive) -> bytes:
    body = bytearray()
    while True:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                message = await receive()
        except TimeoutError:
            raise HTTPException(408, f"the body stopped for {STALL_SECONDS} s; send it again") from None
        if message["type"] == "http.disconnect":
            raise EOFError
        body += message["body"]
        if len(body) > MAX_BODY:
            raise HTTPException(413, TOO_LARGE)
        if not message.get("more_body"):
            return bytes(body)


def _host_name(header: str) -> str:
    with suppress(ValueError):
        return urlsplit(f"//{header}").hostname or ""
    return ""
