"""Send one image's progress events, and time its phases and steps on the device's own clock."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from iris_cli.events import Block, Callback, Notice, Phase, Step, ignore
from iris_cli.kernels.contract import Ops
from iris_cli.models.loading.checkpoint import Blocks, Layer, Weights

LEAD = 3  # blocks that the host may queue ahead of the device while someone is watching


class Timeline:
    def __init__(self, ops: Ops, emit: Callback) -> None:
        self.ops, self.emit = ops, emit
        self.name, self.steps = "prepare", 0
        self.earlier_steps = 0  # of the pass before an upscale's
        self.spans: list[tuple[str, int, Any]] = []  # what the time goes to from each event on: a phase and a step
        self.queued: deque[Any] = deque()
        self.done = self.total = 0
        self._begin(self.name)

    def _begin(self, name: str) -> None:
        self.spans.append((name, self.earlier_steps + self.steps, self.ops.device.record_event()))

    def notify(self, text: str) -> None:
        """Tell of something that was done to a picture."""
        self.emit(Notice("picture", text))

    def next_pass(self) -> None:
        self.name, self.earlier_steps, self.steps = "prepare", self.earlier_steps + self.steps, 0
        self._begin(self.name)

    def phase(self, name: str, blocks: int, steps: int = 1) -> None:
        self.name, self.done, self.total = name, 0, blocks
        self._begin(name)
        self.emit(Phase(name, steps))

    @contextmanager
    def aside(self, name: str) -> Iterator[None]:
        """Count a wait in the middle of one phase towards another."""
        self._begin(name)
        yield
        self._begin(self.name)

    def step(self, total: int) -> None:
        self.steps, self.done = self.steps + 1, 0
        if self.steps < total:
            self._begin(self.name)
        self.emit(Step(self.steps, total))

    def block(self) -> None:
        # Left alone, the host would queue whole steps at once: progress would run ahead, and cancelling would lag.
        if self.emit is not ignore and self.name == "denoise":
            self.queued.append(self.ops.device.record_event())
            if len(self.queued) > LEAD:
                self.ops.device.wait(self.queued.popleft())
        self.done += 1
        self.emit(Block(self.done, self.total))

    def watch(self, weights: Weights, passes: int = 1) -> Weights:
        """The same weights, whose blocks report as done for each of the passes that share them."""
        return Weights(weights.stem, _Watched(weights.blocks, self, passes))

    def finish(self) -> tuple[dict[str, float], list[float]]:
        """Seconds by phase and by step. The events are consecutive, so the phases add up to the whole."""
        seconds: dict[str, float] = {}
        steps = [0.0] * (self.earlier_steps + self.steps)
        self._begin("")
        for (name, step, start), (_, _, end) in pairwise(self.spans):
            elapsed = self.ops.device.seconds(start, end)
            seconds[name] = seconds.get(name, 0.0) + elapsed
            if name == "denoise":
                steps[step] += elapsed
        return seconds, steps


class _Watched:
    def __init__(self, blocks: Blocks, timeline: Timeline, passes: int) -> None:
        self.blocks, self.timeline, self.passes = blocks, timeline, passes

    def __len__(self) -> int:
        return len(self.blocks)

    def __iter__(self) -> Iterator[Layer]:
        for block in self.blocks:
            yield block
            for _ in range(self.passes):
                self.timeline.block()
