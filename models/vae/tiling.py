"""Run half of the VAE, whole or in tiles, with the same result.

A tile is a full-width strip with a margin of its neighbours' rows. The picture advances one block at a time, and each
block goes over the strips once for each of its norms and once more for its output. So every norm has the whole
picture's statistics and nothing is blended. Attention sees the whole picture, at the latent's small size.
"""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Protocol

from iris_cli.kernels.contract import Ops, Tensor, Wrap
from iris_cli.models.loading.checkpoint import Layer, Weights

MARGIN = 2  # rows of a block's input that reach one row of its output, on each side
RESIDENT_TILES = 12  # how many tiles' worth of strips stay on the device; the rest wait in host memory
# A block yields each tensor that it is about to normalise, and is sent that tensor's statistics over the whole
# picture. So the same code runs on a whole picture and on a tile of one.
BlockPass = Generator[Tensor, Tensor, Tensor]


class Tileable(Protocol):
    groups: int  # of its norms
    widths: tuple[int, ...]  # the channels of each level

    def block(self, ops: Ops, w: Layer, x: Tensor, wrap: Wrap) -> BlockPass: ...


def run(ops: Ops, vae: Tileable, half: Weights, x: Tensor, wrap: Wrap, tile: int | None = None) -> Tensor:
    if tile is None:
        for layer in half.blocks:
            x = _whole_block(ops, vae, layer, x, wrap)
        return x
    elements = tile * tile * 2 * vae.widths[0]  # the widest tensor of a square of that side
    picture = Strips(ops)
    picture.append(x, resident=True)
    for layer in half.blocks:
        picture = _tiled_block(ops, vae, layer, picture, wrap, elements)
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


def _whole_block(ops: Ops, vae: Tileable, layer: Layer, x: Tensor, wrap: Wrap) -> Tensor:
    steps = vae.block(ops, layer, x, wrap)
    try:
        stats = ops.group_stats(next(steps), vae.groups)
        while True:
            stats = ops.group_stats(steps.send(stats), vae.groups)
    except StopIteration as done:
        out: Tensor = done.value
        return out


def _tiled_block(ops: Ops, vae: Tileable, layer: Layer, source: Strips, wrap: Wrap, elements: int) -> Strips:
    height, result = source.height, Strips(ops)
    widest = max(source.channels, *(weight.rows for weight in layer.values()))
    rows = max(2 * MARGIN, elements // (source.width * widest) // 2 * 2)  # even, for downsampling
    if "qkv" in layer or rows >= height:
        x = source.rows(0, height)
        source.release(0, height)
        result.append(_whole_block(ops, vae, layer, x, wrap), resident=True)
        return result

    known: list[Tensor] = []
    while not result.height:
        stats = None
        for top in range(0, height, rows):
            bottom = min(height, top + rows)
            start, end = top - MARGIN, bottom + MARGIN
            if not wrap.y:
                start, end = max(0, start), min(height, end)
            x, finished = _advance(vae.block(ops, layer, source.rows(start, end), Wrap(x=wrap.x)), known)
            x = x[(top - start) * len(x) // (end - start) : (bottom - start) * len(x) // (end - start)]
            if finished:
                source.release(MARGIN if wrap.y else 0, bottom - MARGIN)
                result.append(x, resident=source.resident + result.resident + x.numel() <= RESIDENT_TILES * elements)
            else:
                stats = ops.group_stats(x, vae.groups, stats)
            del x
        if stats is not None:
            known.append(stats)
    return result


def _advance(steps: BlockPass, known: list[Tensor]) -> tuple[Tensor, bool]:
    """Run a block as far as the known statistics allow: to the next norm's input, or to its end."""
    try:
        x = next(steps)
        for stats in known:
            x = steps.send(stats)
    except StopIteration as done:
        return done.value, True
    return x, False
