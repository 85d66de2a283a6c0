"""The server's one pipeline: jobs take turns on its thread, and their events cross to the event loop."""

import asyncio
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from iris_cli.errors import UsageError
from iris_cli.events import Block, Callback, Event, Notice, Preview
from iris_cli.images import formats
from iris_cli.images.metadata import Record, describe
from iris_cli.images.pictures import check_files
from iris_cli.jobs.wire import unpack
from iris_cli.request import MIN_SIDE, Request
from iris_cli.result import Result

if TYPE_CHECKING:
    from iris_cli.engine.pipeline import Pipeline

T = TypeVar("T")
BLOCK_SECONDS = 0.05  # between block events: each takes the interpreter from the thread that feeds the GPU
BACKLOG = 64  # unsent events, past which previews are dropped rather than kept in memory


class JobQueue:
    def __init__(self, pipeline: "Pipeline", defaults: Mapping[str, Any]) -> None:
        """`defaults` are settings for the requests that leave them open."""
        self.pipeline, self.defaults = pipeline, defaults
        self.thread, self.helpers = ThreadPoolExecutor(1), ThreadPoolExecutor(2)
        self.jobs: set[Future[Result]] = set()

    def warm(self, on_event: Callback) -> None:
        """The smallest image loads the weights, and shows now if the model doesn't work."""
        request = Request("warm", width=MIN_SIDE, height=MIN_SIDE, steps=1, **self.defaults)
        job = self.thread.submit(self.pipeline.generate, request, on_event)
        while not job.done():
            wait([job], 0.2)  # on Windows, Ctrl-C doesn't end a wait for a lock
        job.result()

    def accept(self, fields: Mapping[str, Any], file: Path) -> Request:
        """Refuse all that can be refused quickly, before the queue."""
        request = unpack(fields, self.defaults)
        self.pipeline.check(request)
        check_files(request)
        formats.check_fits(request, file)
        return request

    def describe(self, request: Request) -> Record:
        return describe(self.pipeline.resolve(request), self.pipeline.origin)

    async def aside(self, work: Callable[..., T], *arguments: Any) -> T:
        """Work on pictures, which holds up neither the pipeline nor other requests."""
        return await asyncio.wrap_future(self.helpers.submit(work, *arguments))

    async def draw(self, request: Request, exits: ExitStack, previews: bool = False) -> AsyncIterator[Event | Result]:
        """The job's events and then its result. Closing `exits` cancels it, whether it waits or runs."""
        loop, left, sent = asyncio.get_running_loop(), threading.Event(), -math.inf
        events: asyncio.Queue[Event | None] = asyncio.Queue()

        def emit(event: Event) -> None:
            nonlocal sent
            if left.is_set():
                raise CancelledError
            if isinstance(event, Block) and event.index < event.total and time.monotonic() < sent + BLOCK_SECONDS:
                return
            if not (isinstance(event, Preview) and events.qsize() > BACKLOG):
                sent = time.monotonic()
                loop.call_soon_threadsafe(events.put_nowait, event)

        def finish(job: Future[Result]) -> None:
            self.jobs.discard(job)
            if not left.is_set():
                loop.call_soon_threadsafe(events.put_nowait, None)

        ahead, job = len(self.jobs), self.thread.submit(self.pipeline.generate, request, emit, previews=previews)
        self.jobs.add(job)
        job.add_done_callback(finish)
        exits.callback(job.cancel)
        exits.callback(left.set)
        if ahead:
            yield Notice("server", f"waiting in the server's queue, behind {ahead}")
        while event := await events.get():
            yield event
        yield job.result()


def file_name(kind: object, kinds: tuple[str, ...], field: str) -> Path:
    if (word := "png" if kind is None else str(kind).strip().lower().replace("jpg", "jpeg")) not in kinds:
        raise UsageError(f"{field} must be one of {', '.join(kinds)}")
    return Path(f"image.{word}")
