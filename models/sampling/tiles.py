"""Cover a large canvas with overlapping tiles of one size, whose weights add up to 1 everywhere."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch

from iris_cli.kernels.contract import F32, Tensor, Wrap

OVERLAP = 1 / 8  # of the largest tile's side
LEAST_OVERLAP = 2  # tokens


class Span(NamedTuple):
    """Where a tile lies along one axis. On a circular one it may run over the end, and go on from the start."""

    pieces: list[tuple[slice, slice]]  # of the canvas, and of the tile
    weights: Tensor


class Tile(NamedTuple):
    y: Span
    x: Span

    def take(self, canvas: Tensor) -> Tensor:
        """Its part of a host tensor of [height, width, channels]."""
        part = canvas.new_empty(len(self.y.weights), len(self.x.weights), canvas.shape[2])
        for (rows, own_rows), (cols, own_cols) in product(self.y.pieces, self.x.pieces):
            part[own_rows, own_cols] = canvas[rows, cols]
        return part

    def add(self, canvas: Tensor, values: Tensor, factor: float = 1.0) -> None:
        """Add its weighted share of the values."""
        share = values.to(F32, copy=True).flatten(1).mul_(self.x.weights.repeat_interleave(values.shape[2]))
        share = share.mul_(factor * self.y.weights[:, None]).to(canvas.dtype).view(values.shape)
        for (rows, own_rows), (cols, own_cols) in product(self.y.pieces, self.x.pieces):
            canvas[rows, cols].add_(share[own_rows, own_cols])


@dataclass(frozen=True)
class Tiles:
    """As few as will do, and no larger than they need be. A canvas within the area of one square is a single tile."""

    canvas: tuple[int, int]  # rows and columns of tokens
    side: int  # of that square
    circular: Wrap

    def _axis(self, axis: int) -> tuple[list[int], int]:
        """Each tile's start, and their length."""
        total, overlap = self.canvas[axis], max(LEAST_OVERLAP, int(self.side * OVERLAP))
        whole = math.prod(self.canvas) <= self.side**2 and max(self.canvas) <= 2 * self.side
        if whole or total <= self.side:
            return [0], total
        distance = total if self.circular[axis] else total - overlap
        count = math.ceil(distance / (self.side - overlap))
        length = math.ceil(distance / count) + overlap
        if self.circular[axis]:
            return [i * total // count for i in range(count)], length
        return [i * (total - length) // (count - 1) for i in range(count)], length

    def __len__(self) -> int:
        return len(self._axis(0)[0]) * len(self._axis(1)[0])

    @property
    def shape(self) -> tuple[int, int]:
        return self._axis(0)[1], self._axis(1)[1]

    @property
    def wrap(self) -> Wrap:
        """A tile's own edges meet only where it spans a whole circular axis."""
        return Wrap(*(wraps and len(self._axis(axis)[0]) == 1 for axis, wraps in enumerate(self.circular)))

    def each(self, scale: int = 1) -> Iterator[Tile]:
        """In tokens, or in pixels with that many to a token."""
        return (Tile(y, x) for y, x in product(self._spans(0, scale), self._spans(1, scale)))

    def _spans(self, axis: int, scale: int) -> list[Span]:
        """A tile's weight falls to 0 towards its edges, where it knows least of the picture."""
        starts, length = self._axis(axis)
        starts, length, total = [start * scale for start in starts], length * scale, self.canvas[axis] * scale
        steps = torch.arange(length)
        weights, sums = (torch.minimum(steps, steps.flip(0)) + 0.5) ** 2, torch.zeros(total)
        for start in starts:
            sums[(start + steps) % total] += weights
        return [Span(_pieces(start, length, total), weights / sums[(start + steps) % total]) for start in starts]


def _pieces(start: int, length: int, total: int) -> list[tuple[slice, slice]]:
    inside = min(length, total - start)
    return [(slice(start, start + inside), slice(inside)), (slice(length - inside), slice(inside, None))]
