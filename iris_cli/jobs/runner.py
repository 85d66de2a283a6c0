"""Make a run's images one after another, saving and reporting each while the next is being made."""

import errno
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

from iris_cli import files
from iris_cli.errors import IrisError
from iris_cli.jobs.destination import make_folder
from iris_cli.jobs.executor import Drawn, Executor, Job

UNSAVED = 3  # finished images that may wait for their files before the next is begun


class Saved(NamedTuple):
    path: Path
    data: bytes
    drawn: Drawn
    seconds: dict[str, float]  # the phases', with the time before and after them
    total_seconds: float


class Reporter(Protocol):
    """Whoever shows a run to its user. `saved` and `error` may be called from another thread."""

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
                began = time.perf_counter()
                with self._spared(job):
                    drawn = draw()
                    self.reporter.clear()
                    times, data = Times(since, began, time.perf_counter()), encoders.submit(drawn.file)
                    saves.append(writer.submit(self._save, job, drawn, data, times))
                    since = times.drawn
            for save in saves:
                save.result()
        self.reporter.images_done(self.made + len(self.failed_lines), total)

    @contextmanager
    def _spared(self, job: Job) -> Iterator[None]:
        """A batch outlives a row's failure, unless the disk is full and every later row would be lost too."""
        try:
            yield
        except IrisError as error:
            if job.line is None or getattr(error.__cause__, "errno", None) == errno.ENOSPC:
                raise
            self.reporter.error(f"line {job.line}: {error}")
            self.failed_lines.append(job.line)

    def _save(self, job: Job, drawn: Drawn, data: Future[bytes], times: Times) -> None:
        with self._spared(job):
            if job.replaces:
                files.write_over(path := job.path, data.result())
            else:
                make_folder(job.path.parent)
                path = files.write_new(job.path, data.result())
            self.made += 1
            now = time.perf_counter()
            seconds = {"start": times.began - times.since, **drawn.seconds, "save": now - times.drawn}
            self.reporter.saved(Saved(path, data.result(), drawn, seconds, now - times.since))
