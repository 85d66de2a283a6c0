"""Passes through a transformer. Several can run side by side, so that a streamed block is fetched once for all."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

from iris_cli.kernels.contract import Tensor, Wrap
from iris_cli.kernels.weights import Layer
from iris_cli.models.sampling.prefix import Prefix


class Joining(Protocol):
    """What a pass yields if it shares work with those beside it. They are all at one noise level."""

    def join(self, passes: Sequence[Self]) -> None:
        """Called on the first of them, before any block. They then get each block in this order."""


# A pass asks for each block in turn, with `w = yield None`, and returns the velocity in f32.
Pass = Generator[Joining | None, Layer, Tensor]
Predict = Callable[[Tensor, float, float], Pass]  # from the latent's tokens, the noise level and the next one


@dataclass(frozen=True, eq=False)
class Conditioning:
    """All that a transformer is told besides the latent and its noise level."""

    text: Tensor
    rows: int
    cols: int
    wrap: Wrap
    references: Sequence[Tensor] = ()  # latents
    margin: tuple[int, int] = (0, 0)  # rows and columns before the picture proper, which references line up with
    prefix: Prefix | None = None  # where a predictor keeps what it computes of the text and the references
    modulations: Mapping[float, Tensor] = field(default_factory=dict)  # the model's own, by noise level

    def grids(self, *, centred: bool = False) -> list[tuple[range, range]]:
        """The row and column positions of the canvas, and then of each reference: from their corners, or `centred`."""
        if centred:
            shapes = [(self.rows, self.cols), *(each.shape[:2] for each in self.references)]
            return [(range(-rows // 2, rows // 2), range(-cols // 2, cols // 2)) for rows, cols in shapes]
        top, left = self.margin
        others = [(range(top, top + each.shape[0]), range(left, left + each.shape[1])) for each in self.references]
        return [(range(self.rows), range(self.cols)), *others]


def run_passes(passes: Sequence[Pass], blocks: Iterable[Layer]) -> list[Tensor]:
    velocities = []
    if joining := [each for each in map(next, passes) if each]:
        joining[0].join(joining)
    for block in blocks:
        for each in passes:
            try:
                each.send(block)
            except StopIteration as done:
                velocities.append(done.value)
    return velocities
