"""Measures of pictures, shared by the benchmarks and the tests."""

import numpy as np


def psnr(a: object, b: object) -> float:
    """In dB, on a scale of 0 to 255."""
    first, second = np.asarray(a, float), np.asarray(b, float)
    assert first.shape == second.shape
    return float(10 * np.log10(255**2 / max(np.mean((first - second) ** 2), 1e-10)))
