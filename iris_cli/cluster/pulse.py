"""Tell a worker that is frozen or stuck from one that is busy."""

from typing import Any

import ray
from ray.exceptions import RayError

POLL = 1.0  # seconds between checks. The limits below count checks, so a driver that was suspended blames nobody
SILENT = 30  # without an answer, after which a worker is frozen
SILENT_AT_START = 300  # importing torch from a slow disk can keep a process from answering
STALLED = 60  # without progress on an image, after which the others try it too
HUNG = 1800  # and after which the worker is given up


class Pulse:
    """Asks a worker, over and over, for its count of progress events."""

    def __init__(self, actor: Any) -> None:
        self.actor, self.call = actor, actor.progress.remote()
        self.count: int | None = None  # None until its first answer: it may be waiting for a free device
        self.silent = self.stalled = 0

    def check(self, busy: bool) -> None:
        self.stalled = self.stalled + 1 if busy else 0
        if not ray.wait([self.call], timeout=0)[0]:
            self.silent += self.count is not None
            return
        try:
            count = ray.get(self.call)
        except RayError:  # it is dead, which its next job will show
            return
        if count != self.count:
            self.stalled = 0
        self.count, self.silent, self.call = count, 0, self.actor.progress.remote()

    def fault(self, started: bool) -> str | None:
        if self.silent > (SILENT if started else SILENT_AT_START):
            return "it stopped answering"
        return "it stopped making progress" if self.stalled > HUNG else None
