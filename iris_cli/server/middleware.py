"""What every request passes first: who may ask, how much and how many at once, and what ends when a client leaves."""

import asyncio
import base64
import hmac
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from iris_cli.errors import FatalError, IrisError, UsageError, code_of
from iris_cli.server.bodies import reply
from iris_cli.server.protocol import MAX_BODY, PLACES, STOPPING, TOO_LARGE, is_loopback

STALL_SECONDS = 60  # after which a client that neither sends nor reads loses its place


@dataclass
class Access:
    key: str = ""
    origins: Sequence[str] = ()  # of the web pages that may call
    max_body: float = MAX_BODY


def explain(error: Exception) -> tuple[dict[str, Any], int]:
    """An error in OpenAI's form, and its status."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, IrisError):
        status = 400 if isinstance(error, UsageError) else 503 if isinstance(error, FatalError) else 422
        message = str(error)
    else:
        traceback.print_exception(error)
        status, message = 500, f"the server failed ({type(error).__name__}); see its log"
    kind = "server_error" if status >= 500 else "invalid_request_error"
    code = code_of(error) if isinstance(error, IrisError) else None
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}, status


def _refusal(error: Exception, path: str) -> Response:
    (body, status), scheme = explain(error), "Bearer"
    if path.startswith("/sdapi/"):  # as AUTOMATIC1111's clients expect it
        body["detail"], scheme = body["error"]["message"], 'Basic realm="iris"'
    return reply(body, status, {401: {"WWW-Authenticate": scheme}, 429: {"Retry-After": "1"}}.get(status))


class Middleware:
    """Routes leave what must end with the request on `state.exits`."""

    def __init__(self, app: ASGIApp, access: Access, log: Callable[[str], None]) -> None:
        self.app, self.access, self.log = app, access, log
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
                if int(headers.get("content-length", 0)) or "transfer-encoding" in headers:  # every job has a body
                    self._hold(exits)
                scope.update(state={"exits": exits}, app=self)  # with an app, the router raises its refusals
                await self._run(scope, await self._read(receive), receive, answer)
        except (TimeoutError, EOFError):  # it stalled or left
            pass
        except (Exception, asyncio.CancelledError) as error:
            response = _refusal(error if isinstance(error, Exception) else FatalError(STOPPING), scope["path"])
            if status is None:
                await response(scope, receive, answer)
        if (scope["path"], outcome) != ("/sdapi/v1/progress", "200"):  # which clients poll
            self.log(f"{scope['method']} {scope['path'][:80]} {outcome}, {time.perf_counter() - began:.2f} s")

    def _admit(self, headers: Headers) -> None:
        # Browsers put an Origin on every POST. A page that has rebound its own name to this machine shows in Host.
        if "origin" in headers and headers["origin"] not in self.access.origins:
            raise HTTPException(403, "this web page may not use the server; name it with `iris serve --allow-origin`")
        if key := self.access.key.encode():
            if not any(hmac.compare_digest(each, key) for each in _offered_keys(headers.get("authorization", ""))):
                raise HTTPException(401, "the API key is missing or wrong; set IRIS_API_KEY to the server's")
        elif not is_loopback(_host_name(headers.get("host", ""))):
            raise HTTPException(403, "a server without an API key answers only as localhost; use that name")
        if int(headers.get("content-length", 0)) > self.access.max_body:
            raise HTTPException(413, TOO_LARGE)

    def _hold(self, exits: ExitStack) -> None:
        def release() -> None:
            self.held -= 1

        if self.held >= PLACES:
            raise HTTPException(429, f"the queue is full ({PLACES} requests); try again in a moment")
        self.held += 1
        exits.callback(release)

    async def _read(self, receive: Receive) -> bytes:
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
            if len(body) > self.access.max_body:
                raise HTTPException(413, TOO_LARGE)
            if not message.get("more_body"):
                return bytes(body)

    async def _run(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Run the route until it is done or the client leaves."""
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body})
        route, left = asyncio.ensure_future(self.app(scope, replay.get, send)), asyncio.ensure_future(receive())
        left.add_done_callback(lambda _: route.cancel())
        try:
            await route
        except asyncio.CancelledError:
            if left.done():
                raise EOFError from None
            raise
        finally:
            left.cancel()


def _offered_keys(header: str) -> list[bytes]:
    """In basic auth the key is the password of any user. Front ends that have one box for both may send it alone."""
    scheme, _, text = header.partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            pair = base64.b64decode(text, validate=True)
            return [pair, pair.partition(b":")[2]]
    return [text.encode()] if scheme.lower() == "bearer" else []


def _host_name(header: str) -> str:
    with suppress(ValueError):
        return urlsplit(f"//{header}").hostname or ""
    return ""
