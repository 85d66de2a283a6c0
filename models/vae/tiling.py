"""Run half of the VAE, whole or in tiles, with the same result.

A tile is a full-width strip with a margin of its neighbours' rows. The picture advances one stage at a time, and each
stage goes over the strips once for each of its norms and once more for its output. So every norm has the whole
picture's statistics and nothing is blended. Attention sees the whole picture, at the latent's small size.
"""

from dataclasses import dataclass

from iris_cli.kernels.contract import Ops, Tensor, Wrap
from iris_cli.models.loading.checkpoint import Layer, Weights
from iris_cli.models.vae.flux import Vae, run_stage, stage

MARGIN = 2  # rows of a stage's input that reach one row of its output, on each side
RESIDENT_TILES = 12  # how many tiles' worth of strips stay on the device; the rest wait in host memory


def run(ops: Ops, vae: Vae, half: Weights, x: Tensor, wrap: Wrap, tile: int | None = None) -> Tensor:
    if tile is None:
        for layer in half.blocks:
            x = run_stage(ops, layer, x, wrap, vae.groups)
        return x
    elements = tile * tile * 2 * vae.widths[0]  # the widest tensor of a square of that side
    picture = Strips(ops)
    picture.append(x, resident=True)
    for layer in half.blocks:
        picture = _tiled_stage(ops, layer, picture, wrap, vae.groups, elements)
    return picture.rows(0, picture.height)


@dataclass
class Strip:
    top: int
    data: Tensor
    resident: bool

    @property
    def bottom(self) -> int:
        return self.top + len(self.data)


class Strips:
    """A picture kept as strips, each on the device or on the host."""

    def __init__(self, ops: Ops) -> None:
        self.ops, self.height, self.width, self.channels = ops, 0, 0, 0
        self.strips: list[Strip] = []

    @property
    def resident(self) -> int:
        return sum(strip.data.numel() for strip in self.strips if strip.resident)

    def append(self, x: Tensor, *, resident: bool) -> None:
        self.strips.append(Strip(self.height, x if resident else self.ops.device.download(x), resident))
        rows, self.width, self.channels = x.shape
        self.height += rows

    def rows(self, top: int, bottom: int) -> Tensor:
        """A range of rows on the device. Past either edge it goes on from the opposite one."""
        out = self.ops.empty(bottom - top, self.width, self.channels)
        for turn in (-self.height, 0, self.height):
            for strip in self.strips:
                start, end = max(top, strip.top + turn), min(bottom, strip.bottom + turn)
                if start < end:
                    piece = strip.data[start - strip.top - turn : end - strip.top - turn]
                    piece = piece if strip.resident else self.ops.upload(piece)
                    self.ops.copy(piece.flatten(0, 1), out[start - top : end - top].flatten(0, 1))
        return out

    def release(self, top: int, bottom: int) -> None:
        self.strips = [strip for strip in self.strips if strip.top < top or strip.bottom > bottom]


def _tiled_stage(ops: Ops, layer: Layer, source: Strips, wrap: Wrap, groups: int, elements: int) -> Strips:
    height, result = source.height, Strips(ops)
    widest = max(source.channels, *(weight.rows for weight in layer.values()))
    rows = max(2 * MARGIN, elements // (source.width * widest) // 2 * 2)  # even, for downsampling
    if "qkv" in layer or rows >= height:
        x = source.rows(0, height)
        source.release(0, height)
        result.append(run_stage(ops, layer, x, wrap, groups), resident=True)
        return result

    known: list[Tensor] = []
    while not result.height:
        stats = None
        for top in range(0, height, rows):
            bottom = min(height, top + rows)
            start, end = top - MARGIN, bottom + MARGIN
            if not wrap.y:
                start, end = max(0, start), min(height, end)
            x, finished = _advance(ops, layer, source.rows(start, end), Wrap(x=wrap.x), known)
            x = x[(top - start) * len(x) // (end - start) : (bottom - start) * len(x) // (end - start)]
            if finished:
                source.release(MARGIN if wrap.y else 0, bottom - MARGIN)
                result.append(x, resident=source.resident + result.resident + x.numel() <= RESIDENT_TILES * elements)
            else:
                stats = ops.group_stats(x, groups, stats)
            del x
        if stats is not None:
            known.append(stats)
    return result


def _advance(ops: Ops, layer: Layer, x: Tensor, wrap: Wrap, known: list[Tensor]) -> tuple[Tensor, bool]:
    """Run a stage as far as the known statistics allow: to the next norm's input, or to its end."""
    steps = stage(ops, layer, x, wrap)
    try:
        x = next(steps)
        for stats in known:
            x = steps.send(stats)
    except StopIteration as done:
        return done.value, True
    return x, False
