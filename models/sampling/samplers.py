"""The Euler loop of rectified flow. It knows no model."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from iris_cli.kernels.contract import F32, Ops, Tensor

# From the latent's tokens, the noise level and the next one, to the velocity in f32.
Velocity = Callable[[Tensor, float, float], Tensor]


class Keep(NamedTuple):
    """What a mask protects: where `weight` is 1, the latent follows the straight path from `noise` to `clean`."""

    weight: Tensor
    clean: Tensor
    noise: Tensor


def denoise(
    ops: Ops, latent: Tensor, sigmas: Sequence[float], terms: Sequence[tuple[float, Velocity]], keep: Keep | None = None
) -> Iterator[Callable[[], Tensor]]:
    """Step the latent in place along the weighted sum of the terms.

    After each step it yields a function that estimates the finished latent.
    """

    def estimate(sigma: float, velocities: list[tuple[float, Tensor]]) -> Tensor:
        clean = ops.copy(latent, ops.empty(*latent.shape, dtype=F32))
        move(clean, sigma, 0.0, velocities)
        return clean

    def move(x: Tensor, sigma: float, target: float, velocities: list[tuple[float, Tensor]]) -> None:
        for weight, velocity in velocities:
            ops.add(x, velocity, alpha=(target - sigma) * weight)
        if keep is not None:
            for term, alpha in ((x, -1.0), (keep.clean, 1 - target), (keep.noise, target)):
                ops.add(x, term, keep.weight, alpha)

    for sigma, target in pairwise(sigmas):
        velocities = [(weight, predict(latent, sigma, target)) for weight, predict in terms]
        move(latent, sigma, target, velocities)
        yield partial(estimate, target, velocities)
