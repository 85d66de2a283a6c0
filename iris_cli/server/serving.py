"""Start the server: take the address, load the model, and answer until interrupted."""

import asyncio
import socket
from collections.abc import Callable
from time import sleep

import uvicorn
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from iris_cli.errors import IrisError, UsageError, first_line
from iris_cli.events import Callback
from iris_cli.request import MIN_SIDE, Request
from iris_cli.server.a1111_api import A1111Api
from iris_cli.server.iris_api import IrisApi
from iris_cli.server.job_queue import JobQueue
from iris_cli.server.middleware import Access, Middleware
from iris_cli.server.openai_api import OpenAiApi
from iris_cli.server.protocol import is_loopback
from iris_cli.server.served_models import ServedModels

GRACE_SECONDS = 5  # for the running job to finish, once the server is told to stop


class Server(uvicorn.Server):
    def __init__(self, queue: JobQueue, routes: list[Route], access: Access, log: Callable[[str], None]) -> None:
        self.queue = queue
        self.middleware = Middleware(Router(routes, redirect_slashes=False, default=_no_route), access, log)
        app: ASGIApp = self.middleware
        if access.origins:
            app = CORSMiddleware(app, access.origins, ["GET", "POST"], ["*"], allow_private_network=True)
        grace = GRACE_SECONDS + 1  # for the last replies to go out
        super().__init__(
            uvicorn.Config(app, lifespan="off", ws="none", log_level="critical", timeout_graceful_shutdown=grace)
        )

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        """Windows' default loop stops listening for good when a client leaves before it has been accepted."""
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            runner.run(self.serve(sockets))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.queue.close(GRACE_SECONDS)
        await super().shutdown(sockets)


async def _no_route(scope: Scope, receive: Receive, send: Send) -> None:
    raise HTTPException(404, "Not Found: the routes are under /v1, /sdapi/v1 and /iris; check the client's base URL")


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def listen(host: str, port: int, key: str) -> socket.socket:
    """Before the slow load, so that a taken port is known at once, and an early client waits instead of failing."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not key and not is_loopback(str(address[0])):
            raise UsageError(f"other machines can reach {host}; set IRIS_API_KEY to a secret that clients must send")
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise IrisError(f"can't listen on {host}:{port} ({first_line(error)}); change --host or --port") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or small events would wait 40 ms for each other
    return listener


def open_server(models: ServedModels, access: Access, on_event: Callback, log: Callable[[str], None]) -> Server:
    """The smallest image loads the weights, and shows now if the model doesn't work."""
    queue, request = JobQueue(models), Request("warm", width=MIN_SIDE, height=MIN_SIDE, steps=1, **models.defaults)
    warming = queue.thread.submit(models.open.generate, request, on_event)
    while not warming.done():
        sleep(0.05)  # on Windows, Ctrl-C doesn't end a wait for a lock
    log(f"serving {models.first} on {warming.result().metadata['device']}; Ctrl-C stops it")
    routes = [*IrisApi(queue).routes(), *OpenAiApi(queue).routes(), *A1111Api(queue).routes()]
    return Server(queue, routes, access, log)
