"""Start the server: take the address, load the model, and answer until interrupted."""

import asyncio
import socket
from collections.abc import Callable, Mapping
from typing import Any

import uvicorn

from iris_cli.engine.loading import open_pipeline
from iris_cli.errors import IrisError, UsageError, first_line
from iris_cli.events import Callback, Event, Notice
from iris_cli.model_settings import ModelSettings
from iris_cli.server.job_queue import JobQueue
from iris_cli.server.middleware import Middleware
from iris_cli.server.protocol import is_loopback
from iris_cli.server.routes import routes

GRACE_SECONDS = 5  # for accepted requests to finish, once the server is told to stop


class Server(uvicorn.Server):
    def run(self, sockets: list[socket.socket] | None = None) -> None:
        """Windows' default loop stops listening for good when a client leaves before it has been accepted."""
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            runner.run(self.serve(sockets))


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


def open_server(
    model: ModelSettings, defaults: Mapping[str, Any], key: str, on_event: Callback, log: Callable[[str], None]
) -> Server:
    notices: list[Notice] = []

    def show(event: Event) -> None:
        on_event(event)
        if isinstance(event, Notice) and event.topic in ("demo", "license", "model"):  # for each client's user too
            notices.append(event)
        elif isinstance(event, Notice) and event.topic == "fallback":  # its cause may name a path
            notices.append(Notice("fallback", "the server runs on a slower backend than it could; see its log"))

    queue = JobQueue(open_pipeline(model, show), defaults)
    queue.warm(show)
    origin = queue.pipeline.origin
    log(f"serving {origin.model} on {origin.device}; Ctrl-C stops it")
    app = Middleware(routes(queue, model.with_named_model(), notices), key, log)
    return Server(
        uvicorn.Config(app, lifespan="off", ws="none", log_level="critical", timeout_graceful_shutdown=GRACE_SECONDS)
    )
