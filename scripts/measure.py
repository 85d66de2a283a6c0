"""Measures of pictures, shared by the benchmarks and the tests."""

import numpy as np


def psnr(a: object, b: object) -> float:
    """In dB, on a scale of 0 to 255."""
    first, second = np.asarray(a, float), np.asarray(b, float)
    assert first.shape == second.shape
    return float(10 * np.log10(255**2 / max(np.mean((first - second) ** 2), 1e-10)))


def seam(image: object) -> float:
    """The mean pixel step across the wrapped edges, over the mean step between inner neighbours. No seam is 1."""
    pixels = np.asarray(image, float)
    across = np.abs(pixels[0] - pixels[-1]).mean() + np.abs(pixels[:, 0] - pixels[:, -1]).mean()
    return float(across / (np.abs(np.diff(pixels, axis=0)).mean() + np.abs(np.diff(pixels, axis=1)).mean()))


PRIMARIES = {
    "red": (255, 0, 0),
    "green": (0, 255, 0),
    "blue": (0, 0, 255),
    "yellow": (255, 255, 0),
    "black": (0, 0, 0),
    "white": (255, 255, 255),
}


def dominant_colour(image: object) -> str:
    """The primary that the most pixels are nearest to."""
    distances = np.square(np.asarray(image, float).reshape(-1, 1, 3) - list(PRIMARIES.values())).sum(2)
    return list(PRIMARIES)[np.bincount(distances.argmin(1)).argmax()]
