"""Make a run's images one after another, saving and reporting each while the next is being made."""

import errno
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from iris_cli import files
from iris_cli.errors import FatalError, IrisError
from iris_cli.events import Event, Notice
from iris_cli.images import formats, saving
from iris_cli.jobs.destination import make_folder
from iris_cli.jobs.executor import Drawn, Executor, Job

UNSAVED = 3  # finished images that may wait for their files before the next is begun


class Saved(NamedTuple):
    path: Path
    data: bytes
    drawn: Drawn
    seconds: dict[str, float]  # the phases', with the time before and after them
    total_seconds: float
    notices: list[str]  # those that bear on the picture


class Reporter(Protocol):
    """Whoever shows a run to its user. It may be called from another thread."""

    def __call__(self, event: Event) -> None: ...

    def images_done(self, done: int, total: int) -> None: ...

    def clear(self) -> None:
        """An image has been drawn, so its progress is over."""

    def saved(self, image: Saved) -> None: ...

    def error(self, text: str) -> None: ...


class Times(NamedTuple):
    since: float
    began: float
    drawn: float


class Runner:
    def __init__(self, executor: Executor, reporter: Reporter, previews: bool = False) -> None:
        self.executor, self.reporter, self.previews = executor, reporter, previews
        self.made = 0
        self.failed_lines: list[int] = []

    def run(self, jobs: Iterable[Job], total: int, since: float) -> None:
        """Each image answers for all the time since the last one was drawn, and the first for that from `since`."""
        saves: deque[Future[None]] = deque()
        # Several images may be compressed at once, but one thread writes them, in order. Leaving the block waits for
        # it, so Ctrl-C loses no finished image.
        with ThreadPoolExecutor(UNSAVED) as encoders, ThreadPoolExecutor(1) as writer:
            for job, draw in self.executor.draw(jobs, self.previews):
                self.reporter.images_done(self.made + len(self.failed_lines), total)
                while saves and (len(saves) > UNSAVED or saves[0].done() or self.previews):
                    saves.popleft().result()
                began, notices = time.perf_counter(), list[str]()
                with self._spared(job):
                    drawn = draw(partial(self._tell, job, notices))
                    self.reporter.clear()
                    times, data = Times(since, began, time.perf_counter()), encoders.submit(drawn.file)
                    saves.append(writer.submit(self._save, job, drawn, data, times, notices))
                    since = times.drawn
            for save in saves:
                save.result()
        self.reporter.images_done(self.made + len(self.failed_lines), total)

    @contextmanager
    def _spared(self, job: Job) -> Iterator[None]:
        """A batch outlives a row's failure, unless every later row would be lost too, as to a full disk."""
        try:
            yield
        except IrisError as error:
            if (
                job.line is None
                or isinstance(error, FatalError)
                or getattr(error.__cause__, "errno", None) == errno.ENOSPC
            ):
                raise
            self.reporter.error(f"line {job.line}: {error}")
            self.failed_lines.append(job.line)

    def _tell(self, job: Job, notices: list[str], event: Event) -> None:
        if isinstance(event, Notice) and event.bears_on_picture:
            event = event if job.line is None else replace(event, text=f"line {job.line}: {event.text}")
            notices.append(event.text)
        self.reporter(event)

    def _save(self, job: Job, drawn: Drawn, encoded: Future[bytes], times: Times, notices: list[str]) -> None:
        with self._spared(job):
            data = encoded.result()
            saving.note_image(data, drawn.record, job.path, job.request.metadata)
            path, why = _write(job, data)
            self.made += 1
            if why:
                self._tell(job, notices, Notice("output", why))
            if loss := formats.loss(drawn.record, path):
                self._tell(job, notices, Notice("output", loss))
            now = time.perf_counter()
            seconds = {"start": times.began - times.since, **drawn.seconds, "save": now - times.drawn}
            self.reporter.saved(Saved(path, data, drawn, seconds, now - times.since, notices))


def _write(job: Job, data: bytes) -> tuple[Path, str | None]:
    """The file there was checked before the work, but may have changed since. The image is never lost to that.

    It returns where the image went, and why if the user expects it elsewhere.
    """
    make_folder(job.path.parent)
    if job.replaces == "none" or not _may_replace(job):
        path = files.write_new(job.path, data)
        moved = job.named and path != job.path
        return path, f"{job.path} exists, so this is {path.name}; --overwrite would replace it" if moved else None
    try:
        files.write_over(job.path, data)
    except files.InUseError:
        path = files.write_new(job.path, data)
        return path, f"{job.path} is open in another program, so this is {path.name}; close it to have it replaced"
    return job.path, None


def _may_replace(job: Job) -> bool:
    with suppress(IrisError):
        saving.check_replaceable(job.path, job.request.files(), job.replaces == "any")
        return True
    return False
