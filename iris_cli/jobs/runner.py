"""Make a run's images one after another, saving and reporting each while the next is being made."""

import errno
import json
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from iris_cli import STARTED, files
from iris_cli.cli.display import Display
from iris_cli.cli.options import Options
from iris_cli.errors import IrisError
from iris_cli.images import formats
from iris_cli.jobs.destination import make_folder
from iris_cli.jobs.executor import SHOWN_FAULTS, Drawn, Executor, Job
from iris_cli.request import Request

UNSAVED = 3  # finished images that may wait for their files before the next is begun


class Times(NamedTuple):
    since: float
    began: float
    drawn: float


class Runner:
    def __init__(
        self, options: Options, executor: Executor, display: Display, on_saved: Callable[[Path], None] | None = None
    ) -> None:
        self.options, self.executor, self.display, self.on_saved = options, executor, display, on_saved
        self.made = self.skipped = 0
        self.failed_lines: list[int] = []

    def run(self, jobs: Iterable[Job], total: int, since: float = STARTED) -> int:
        """Each image answers for all the time since the last one was drawn, and the first for that from `since`."""
        options, display = self.options, self.display
        if options.verbose:
            origin = self.executor.origin
            precision = origin.dtype + (f" with {origin.quantize}" if origin.quantize else "")
            display.say(f"model {origin.model}, backend {origin.backend}, device {origin.device}, {precision}")
        saves: deque[Future[None]] = deque()
        # Several images may be compressed at once, but one thread writes them, in order. Leaving the block waits for
        # it, so Ctrl-C loses no finished image.
        with ThreadPoolExecutor(UNSAVED) as encoders, ThreadPoolExecutor(1) as writer:
            for job, draw in self.executor.draw(self._unfinished(jobs) if options.resume else jobs, options.show_steps):
                self._count(total)
                while saves and (len(saves) > UNSAVED or saves[0].done() or options.show_steps):
                    saves.popleft().result()
                began = time.perf_counter()
                with self._spared(job):
                    drawn = draw()
                    display.clear()
                    times, data = Times(since, began, time.perf_counter()), encoders.submit(drawn.file)
                    saves.append(writer.submit(self._save, job, drawn, data, times))
                    since = times.drawn
            for save in saves:
                save.result()
        self._count(total)

        summary = f"made {self.made} of {total} images" + (
            f"; {self.skipped} were finished already" * bool(self.skipped)
        )
        if self.failed_lines:
            lines = [str(line) for line in sorted(set(self.failed_lines))]
            where = ", ".join(lines[:SHOWN_FAULTS]) + " and more" * (len(lines) > SHOWN_FAULTS)
            display.error(f"{summary}; {len(self.failed_lines)} failed (line {where}); mend those and add --resume")
        elif options.prompts:
            display.say(summary)
        return 1 if self.failed_lines else 0

    def _unfinished(self, jobs: Iterable[Job]) -> Iterator[Job]:
        from iris_cli.jobs.batch.rows import is_finished

        for job in jobs:
            if is_finished(job, self.executor):
                self.skipped += 1
            else:
                yield job

    def _count(self, total: int) -> None:
        self.display.images_done(self.made + len(self.failed_lines), total - self.skipped)

    @contextmanager
    def _spared(self, job: Job) -> Iterator[None]:
        """A batch outlives a row's failure, unless the disk is full and every later row would be lost too."""
        try:
            yield
        except IrisError as error:
            if job.line is None or getattr(error.__cause__, "errno", None) == errno.ENOSPC:
                raise
            self.display.error(f"line {job.line}: {error}")
            self.failed_lines.append(job.line)

    def _save(self, job: Job, drawn: Drawn, data: Future[bytes], times: Times) -> None:
        options, display, path = self.options, self.display, job.path
        with self._spared(job):
            if job.replaces:
                files.write_over(path, data.result())
            else:
                make_folder(path.parent)
                path = files.write_new(path, data.result())
            self.made += 1
            saved = time.perf_counter()
            seconds = {"start": times.began - times.since, **drawn.seconds, "save": saved - times.drawn}
            if options.show or options.show_steps:
                display.picture(formats.decode(data.result()))
            display.say(
                "seed {seed}, {width}x{height}, {0:.2f} s".format(saved - times.since, **drawn.record["settings"])
            )
            if options.verbose:
                self._print_times(drawn, seconds, saved - times.since)
            display.write(self._json(drawn, path, seconds) if options.json else str(path), sys.stdout)
            if self.on_saved:
                self.on_saved(path)

    def _print_times(self, drawn: Drawn, seconds: dict[str, float], wall: float) -> None:
        blank, settings = Request(), drawn.record["settings"]
        chosen = (f"{name} {value!r}" for name, value in settings.items() if value not in ([], getattr(blank, name)))
        self.display.say(", ".join(chosen))
        for name, value in (seconds | {"total": wall}).items():
            self.display.say(f"{name:<12}{1000 * value:10.1f} ms")
            for number, step in enumerate(drawn.step_seconds if name == "denoise" else (), 1):
                self.display.say(f"  step {number:<5}{1000 * step:10.1f} ms")

    def _json(self, drawn: Drawn, path: Path, seconds: dict[str, float]) -> str:
        settings = drawn.record["settings"]
        line = {name: settings[name] for name in ("prompt", "seed", "width", "height", "steps", "guidance")}
        line |= {name: drawn.record[name] for name in ("model", "backend", "device", "dtype", "quantize")}
        line["seconds"] = {name: round(value, 6) for name, value in seconds.items()}
        return json.dumps({"path": str(path), **line, "step_seconds": [round(step, 6) for step in drawn.step_seconds]})
