"""Send one image's progress events, and time its phases and steps on the device's own clock."""

from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from iris_cli.events import Block, Callback, Phase, Step, ignore
from iris_cli.kernels.contract import Ops
from iris_cli.models.checkpoint import Blocks, Layer, Weights

LEAD = 3  # blocks that the host may queue ahead of the device while someone is watching


class Timeline:
    def __init__(self, ops: Ops, emit: Callback) -> None:
        self.ops, self.emit = ops, emit
        self.phases: list[tuple[str, Any]] = [("prepare", ops.mark())]
        self.steps: list[Any] = []
        self.queued: deque[Any] = deque()
        self.done = self.total = 0

    def phase(self, name: str, blocks: int, steps: int = 1) -> None:
        self.phases.append((name, self.ops.mark()))
        self.done, self.total = 0, blocks
        if name == "denoise":
            self.steps = [self.phases[-1][1]]
        self.emit(Phase(name, steps))

    def step(self, total: int) -> None:
        self.steps.append(self.ops.mark())
        self.done = 0
        self.emit(Step(len(self.steps) - 1, total))

    def block(self) -> None:
        # Left alone, the host would queue whole steps at once: progress would run ahead, and cancelling would lag.
        if self.emit is not ignore and self.phases[-1][0] == "denoise":
            self.queued.append(self.ops.mark())
            if len(self.queued) > LEAD:
                self.ops.wait(self.queued.popleft())
        self.done += 1
        self.emit(Block(self.done, self.total))

    def watch(self, weights: Weights) -> Weights:
        return Weights(weights.stem, _Watched(weights.blocks, self))

    def finish(self) -> tuple[dict[str, float], list[float]]:
        """Seconds by phase and by step. The marks are consecutive, so the phases add up to the whole."""
        seconds: dict[str, float] = {}
        for (name, start), (_, end) in pairwise([*self.phases, ("", self.ops.mark())]):
            seconds[name] = seconds.get(name, 0.0) + self.ops.seconds(start, end)
        return seconds, [self.ops.seconds(start, end) for start, end in pairwise(self.steps)]


class _Watched:
    def __init__(self, blocks: Blocks, timeline: Timeline) -> None:
        self.blocks, self.timeline = blocks, timeline

    def __len__(self) -> int:
        return len(self.blocks)

    def __iter__(self) -> Iterator[Layer]:
        for block in self.blocks:
            yield block
            self.timeline.block()
