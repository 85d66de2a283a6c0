"""Make a transformer draw on a canvas whose opposite edges meet.

A long axis gets periodic rotary positions, which cost nothing. On a short one, rounding the frequencies to whole turns
moves them so far that pictures suffer. There each step instead shows the transformer a margin of tokens from the
opposite edge, and discards what it predicts for them. docs/demo.md has the measurements.
"""

from collections.abc import Callable
from dataclasses import replace

from iris_cli.kernels.contract import F32, Ops, Tensor, Wrap
from iris_cli.models.sampling.passes import Conditioning, Pass, Predict

PERIODIC_FROM = 32  # tokens
MARGIN = 2


def predictor(ops: Ops, flat: Callable[[Conditioning], Predict], conditioning: Conditioning) -> Predict:
    """`flat` is the model's own predictor."""
    rows, cols = conditioning.rows, conditioning.cols
    top, left = (
        MARGIN * (wraps and side < PERIODIC_FROM) for wraps, side in zip(conditioning.wrap, (rows, cols), strict=True)
    )
    wrap = Wrap(conditioning.wrap.y and not top, conditioning.wrap.x and not left)
    wider = replace(conditioning, rows=rows + 2 * top, cols=cols + 2 * left, wrap=wrap, margin=(top, left))
    predict = flat(wider)
    if not top and not left:
        return predict

    def with_margin(latent: Tensor, sigma: float, target: float) -> Pass:
        channels = latent.shape[1]
        source, padded = latent.view(rows, -1), ops.empty(wider.rows, wider.cols * channels, dtype=F32)
        for from_y, to_y in _pieces(rows, top):
            for from_x, to_x in _pieces(cols * channels, left * channels):
                ops.copy(source[from_y, from_x], padded[to_y, to_x])
        whole = (yield from predict(padded.view(-1, channels), sigma, target)).view(wider.rows, -1)
        inner = whole[top : top + rows, left * channels : (left + cols) * channels]
        return ops.copy(inner, ops.empty(*source.shape, dtype=F32)).view(-1, channels)

    return with_margin


def _pieces(size: int, margin: int) -> list[tuple[slice, slice]]:
    """Where each part of an axis comes from, and where it goes."""
    middle = slice(size), slice(margin, margin + size)
    if not margin:
        return [middle]
    return [(slice(size - margin, size), slice(margin)), middle, (slice(margin), slice(margin + size, None))]
