"""Make a run's images one after another, saving and reporting each while the next is being made."""

import errno
import json
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from iris_cli import STARTED, files, image_formats
from iris_cli.batch.jobs import SHOWN_FAULTS, Job, is_finished
from iris_cli.destination import make_folder
from iris_cli.display import Display
from iris_cli.errors import IrisError
from iris_cli.options import Options
from iris_cli.request import Request

if TYPE_CHECKING:
    from iris_cli.pipeline import Pipeline
    from iris_cli.result import Result


UNSAVED = 3  # finished images that may wait for their files before the next is begun


class Times(NamedTuple):
    since: float
    began: float
    drawn: float


class Runner:
    def __init__(self, options: Options, pipeline: "Pipeline", display: Display) -> None:
        self.options, self.pipeline, self.display = options, pipeline, display
        self.made = self.skipped = 0
        self.failed_lines: list[int] = []

    def run(self, jobs: Iterable[Job], total: int) -> int:
        options, display = self.options, self.display
        if options.verbose:
            origin = self.pipeline.origin
            precision = origin.dtype + (f" with {origin.quantize}" if origin.quantize else "")
            display.say(f"model {origin.model}, backend {origin.backend}, device {origin.device}, {precision}")
        since = STARTED  # each image answers for all the time since the last one was drawn
        saves: deque[Future[None]] = deque()
        # Several images may be compressed at once, but one thread writes them, in order. Leaving the block waits for
        # it, so Ctrl-C loses no finished image.
        with ThreadPoolExecutor(UNSAVED) as encoders, ThreadPoolExecutor(1) as writer:
            for job in jobs:
                if options.resume and is_finished(job, self.pipeline):
                    self.skipped += 1
                    continue
                self._count(total)
                while saves and (len(saves) > UNSAVED or saves[0].done() or options.show_steps):
                    saves.popleft().result()
                began = time.perf_counter()
                with self._spared(job):
                    result = self.pipeline.generate(job.request, previews=options.show_steps)
                    display.clear()
                    times, data = (
                        Times(since, began, time.perf_counter()),
                        encoders.submit(image_formats.encode, result.image, result.metadata, job.path),
                    )
                    saves.append(writer.submit(self._save, job, result, data, times))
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

    def _save(self, job: Job, result: "Result", data: Future[bytes], times: Times) -> None:
        options, display, path = self.options, self.display, job.path
        with self._spared(job):
            if job.replaces:
                files.write_over(path, data.result())
            else:
                make_folder(path.parent)
                path = files.write_new(path, data.result())
            self.made += 1
            saved = time.perf_counter()
            seconds = {"start": times.began - times.since, **result.seconds, "save": saved - times.drawn}
            if options.show or options.show_steps:
                display.picture(result.image)
            display.say(
                f"seed {result.request.seed}, {result.image.width}x{result.image.height}, {saved - times.since:.2f} s"
            )
            if options.verbose:
                self._print_times(result, seconds, saved - times.since)
            display.write(self._json(result, path, seconds) if options.json else str(path), sys.stdout)

    def _print_times(self, result: "Result", seconds: dict[str, float], wall: float) -> None:
        blank, settings = Request(), result.metadata["settings"]
        chosen = (f"{name} {value!r}" for name, value in settings.items() if value not in ([], getattr(blank, name)))
        self.display.say(", ".join(chosen))
        for name, value in (seconds | {"total": wall}).items():
            self.display.say(f"{name:<12}{1000 * value:10.1f} ms")
            for number, step in enumerate(result.step_seconds if name == "denoise" else (), 1):
                self.display.say(f"  step {number:<5}{1000 * step:10.1f} ms")

    def _json(self, result: "Result", path: Path, seconds: dict[str, float]) -> str:
        line = {
            name: getattr(result.request, name) for name in ("prompt", "seed", "width", "height", "steps", "guidance")
        }
        line |= {name: result.metadata[name] for name in ("model", "backend", "device", "dtype", "quantize")}
        line["seconds"] = {name: round(value, 6) for name, value in seconds.items()}
        return json.dumps({"path": str(path), **line, "step_seconds": [round(step, 6) for step in result.step_seconds]})
