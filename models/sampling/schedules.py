"""Noise levels, from 1 down to 0."""

import math

FLOWMATCH_SHIFT = 3.0


def shifted(steps: int, shift: float) -> list[float]:
    """Evenly spaced levels, bent towards the noisy end by a shift above 1."""
    levels = (1 - i / steps for i in range(steps + 1))
    return [shift * level / (1 + (shift - 1) * level) for level in levels]


def flux2_shift(tokens: int, steps: int) -> float:
    """FLUX.2's empirical fit: log shift is linear in the tokens at 10 and at 200 steps, and interpolated between."""
    at_10, at_200 = 8.73809524e-05 * tokens + 1.89833333, 0.00016927 * tokens + 0.45666666
    return math.exp(at_200 if tokens > 4300 else at_200 + (at_10 - at_200) * (200 - steps) / 190)


def sigmas(
    name: str | None, steps: int, tokens: int, power_alpha: float | None = None, shift: float | None = None
) -> list[float]:
    if name == "power":
        return [1 - (i / steps) ** (power_alpha or 2.0) for i in range(steps + 1)]
    shift = {"linear": 1.0, "flowmatch": FLOWMATCH_SHIFT, None: shift}.get(name)
    return shifted(steps, shift or flux2_shift(tokens, steps))
