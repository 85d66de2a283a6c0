"""Start the server: take the address, load the model, and answer until interrupted."""

import socket

import uvicorn

from iris_cli.cli.display import Display
from iris_cli.cli.options import with_named_model
from iris_cli.engine.loading import ModelSettings, open_pipeline
from iris_cli.errors import IrisError, UsageError, first_line
from iris_cli.events import Event, Notice
from iris_cli.server.job_queue import JobQueue
from iris_cli.server.middleware import Middleware, is_loopback
from iris_cli.server.protocol import api_key
from iris_cli.server.routes import routes

GRACE_SECONDS = 5  # for accepted requests to finish, once the server is told to stop


def serve(setup: ModelSettings, host: str, port: int) -> None:
    key = api_key()
    with listen(host, port, key) as listener:
        server = open_server(setup, key)
        host, port = listener.getsockname()[:2]
        print(f"http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
        server.run([listener])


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


def open_server(setup: ModelSettings, key: str) -> uvicorn.Server:
    notices: list[Notice] = []

    def show(event: Event) -> None:
        display(event)
        if isinstance(event, Notice) and event.topic in ("demo", "license", "model"):  # for each client's user too
            notices.append(event)

    with Display() as display:
        queue = JobQueue(open_pipeline(setup, show))
        queue.warm(show)
    origin = queue.pipeline.origin
    display.say(f"serving {origin.model} on {origin.device}; Ctrl-C stops it")
    app = Middleware(routes(queue, with_named_model(setup), notices), key, display.say)
    return uvicorn.Server(
        uvicorn.Config(app, lifespan="off", ws="none", log_level="critical", timeout_graceful_shutdown=GRACE_SECONDS)
    )
