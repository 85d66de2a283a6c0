"""Jobs take turns on the one thread that runs the model, and their events cross to the event loop."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

from iris_cli.errors import FatalError
from iris_cli.events import Block, Callback, Event, Notice, Preview
from iris_cli.request import Request
from iris_cli.result import Result
from iris_cli.server.protocol import PLACES, STOPPING
from iris_cli.server.served_models import OpenModel, ServedModels

T = TypeVar("T")
BLOCK_SECONDS = 0.05  # between block events: each takes the interpreter from the thread that feeds the GPU
BACKLOG = 64  # unsent events, past which previews are dropped rather than kept in memory


class QueuedJob(AbstractContextManager["QueuedJob[T]"], Generic[T]):
    """Leaving its block cancels it, whether it waits or runs."""

    def __init__(self, thread: ThreadPoolExecutor, work: Callable[[Callback], T], ahead: int) -> None:
        self.loop, self.sent = asyncio.get_running_loop(), -math.inf
        self.unsent: asyncio.Queue[Event | None] = asyncio.Queue()
        self.error: BaseException | None = None  # why it was ended early
        if ahead:
            self.unsent.put_nowait(Notice("server", f"waiting in the server's queue, behind {ahead}"))
        self.future: Future[T] = thread.submit(work, self._emit)
        self.future.add_done_callback(lambda _: None if self.error else self._send(None))

    def __exit__(self, *_: object) -> None:
        self.end(CancelledError())

    def end(self, error: BaseException) -> None:
        """Unless it is done, its events stop now, and `result` raises this."""
        if not (self.error or self.future.done()):
            self.error = error
            self.future.cancel()
            self.unsent.put_nowait(None)

    async def events(self) -> AsyncIterator[Event]:
        while event := await self.unsent.get():
            yield event

    def result(self) -> T:
        """Once its events are over."""
        if self.error:
            raise self.error
        return self.future.result()

    def _emit(self, event: Event) -> None:
        if self.error:
            raise CancelledError
        if isinstance(event, Block) and event.index < event.total and time.monotonic() < self.sent + BLOCK_SECONDS:
            return
        if not (isinstance(event, Preview) and self.unsent.qsize() > BACKLOG):
            self.sent = time.monotonic()
            self._send(event)

    def _send(self, event: Event | None) -> None:
        self.loop.call_soon_threadsafe(self.unsent.put_nowait, event)


class JobQueue:
    """Each job names its model, so a switch never changes what an accepted request gets."""

    def __init__(self, models: ServedModels) -> None:
        self.models, self.closed = models, False
        self.thread, self.helpers, self.decoder = map(ThreadPoolExecutor, (1, PLACES, 1))
        self.jobs: set[QueuedJob[Any]] = set()

    def submit(self, model: str, work: Callable[[OpenModel, Callback], T]) -> QueuedJob[T]:
        if self.closed:
            raise FatalError(STOPPING)
        hidden = self.models.hiding_paths()
        job = QueuedJob(self.thread, hidden(lambda emit: work(self.models.switch_to(model), emit)), len(self.jobs))
        self.jobs.add(job)
        job.future.add_done_callback(lambda _: self.jobs.discard(job))
        return job

    def draw(
        self, model: str, request: Request, previews: bool | Callable[[], bool] = False, coming: Sequence[Request] = ()
    ) -> QueuedJob[Result]:
        return self.submit(model, lambda opened, emit: opened.generate(request, emit, previews, coming))

    async def inspect(self, model: str, work: Callable[[OpenModel], T]) -> T:
        """Quick work that needs a model to be open. It waits in the queue only if another one is."""
        if (opened := self.models.open).name == model:
            return await self.aside(self.models.hiding_paths()(work), opened)
        del opened  # or its memory would be held through the switch
        with self.submit(model, lambda opened, _: work(opened)) as job:
            async for _ in job.events():
                pass
            return job.result()

    async def find(self, name: object) -> str:
        return self.models.chosen if name is None else await self.aside(self.models.find, name)

    async def aside(self, work: Callable[..., T], *arguments: Any) -> T:
        """Work that would hold up the event loop. There is a thread for every request in hand, so none waits."""
        return await asyncio.wrap_future(self.helpers.submit(work, *arguments))

    async def decode(self, work: Callable[..., T], *arguments: Any) -> T:
        """Work on the pixels of an upload. Each may take gigabytes, so they take turns."""
        return await asyncio.wrap_future(self.decoder.submit(work, *arguments))

    def close(self, grace: float) -> None:
        """Refuse the jobs that wait, and in so many seconds the one that runs."""
        self.closed = True
        for job in list(self.jobs):
            job.loop.call_later(grace * job.future.running(), job.end, FatalError(STOPPING))
