"""Show events on standard error: as tqdm bars at a terminal, and as plain lines in a log."""

import sys
import threading
import time
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any, TextIO

from iris_cli.events import Block, Download, Event, Notice, Phase, Preview, Step
from iris_cli.text import printable

if TYPE_CHECKING:
    from PIL.Image import Image

PHASE_BAR = "{desc:<20} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
LOG_SECONDS = 5  # between lines about one bar, where there is no terminal


class Bar:
    def __init__(self, total: int, **options: Any) -> None:
        from tqdm import tqdm  # only now, while a server is at work already

        self.total, self.options, self.started = total, options, time.monotonic()
        self.logged, self.meter = -float(LOG_SECONDS), tqdm.format_meter
        self.live = tqdm(total=total, leave=False, dynamic_ncols=True, **options) if sys.stderr.isatty() else None

    def set(self, done: int) -> None:
        elapsed = time.monotonic() - self.started
        if self.live is not None:
            self.live.update(done - self.live.n)
        elif elapsed - self.logged >= LOG_SECONDS or done == self.total:
            self.logged, options = elapsed, dict(self.options)
            prefix = options.pop("desc")
            print(self.meter(done, self.total, elapsed, ncols=0, prefix=prefix, **options), file=sys.stderr)

    def close(self) -> None:
        if self.live is not None:
            self.live.close()


class Display(AbstractContextManager["Display"]):
    """A callback for the pipeline."""

    def __init__(self, *, quiet: bool = False, verbose: bool = False, zoom: int = 1) -> None:
        self.quiet, self.verbose, self.zoom = quiet, verbose, zoom
        self.phase, self.step = Phase(""), 0
        self.bar: Bar | None = None
        self.overall: Bar | None = None
        self.lock = threading.RLock()  # files are reported from another thread

    def __exit__(self, *_: object) -> None:
        self.clear()
        if self.overall:
            self.overall.close()
        self.overall = None

    def clear(self) -> None:
        with self.lock:
            if self.bar:
                self.bar.close()
            self.bar = None

    def write(self, text: str, file: TextIO | None = None) -> None:
        """Print above the bars."""
        with self.lock, ExitStack() as stack:
            if live := next((bar.live for bar in (self.bar, self.overall) if bar and bar.live is not None), None):
                stack.enter_context(live.external_write_mode(file=sys.stderr))
            print(text, file=file or sys.stderr, flush=True)

    def say(self, text: str) -> None:
        if not self.quiet:
            self.write(printable(text))

    def error(self, text: str) -> None:
        self.write(f"iris: {printable(text)}")

    def picture(self, image: "Image") -> None:
        from iris_cli.cli import terminal

        self.write(terminal.render(image, self.zoom))

    def images_done(self, done: int, total: int) -> None:
        if total > 1 and not self.quiet:
            with self.lock:
                self.overall = self.overall or Bar(total, desc="images", unit="image")
            self.overall.set(done)

    def __call__(self, event: Event) -> None:
        if isinstance(event, Preview):
            self.picture(event.image)
        elif isinstance(event, Notice):
            if self.verbose or event.topic != "plan":
                self.say(f"note: {event.text}")
        elif not self.quiet:
            with self.lock:
                self._progress(event)

    def _progress(self, event: Download | Phase | Step | Block) -> None:
        if isinstance(event, Download):
            self.bar = self.bar or Bar(event.total, desc="download", unit="B", unit_scale=True)
            self.bar.set(event.done)
        elif isinstance(event, Phase):
            self.clear()
            self.phase, self.step = event, 0
            if not sys.stderr.isatty() and not self.overall and event.name != "denoise":
                self.say(event.name)
        elif isinstance(event, Step):
            self.step = event.index
            if not sys.stderr.isatty() and not self.overall:
                self.say(f"denoise: step {event.index}/{event.total}")
        elif sys.stderr.isatty():
            name, steps = self.phase.name, self.phase.steps
            self.bar = self.bar or Bar(steps * event.total, desc=name, bar_format=PHASE_BAR)
            if self.bar.live is not None and name == "denoise":
                self.bar.live.set_description_str(f"denoise step {self.step + 1}/{steps}", refresh=False)
            if self.bar.live is not None:
                self.bar.live.set_postfix_str(f"block {event.index}/{event.total}", refresh=False)
            self.bar.set(self.step * event.total + event.index)
