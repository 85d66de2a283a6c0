"""Estimate the memory that each phase of an image works in, and share out the rest among the networks' weights."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from iris_cli.kernels.contract import Ops
from iris_cli.kernels.runtime.prefetch import AHEAD
from iris_cli.models.families.model import Model
from iris_cli.models.vae.tiling import RESIDENT_TILES

GIB = 2**30
TILES = (512, 256, 128, 64)  # tried in turn, where the VAE doesn't fit whole
SCORES = 6 * (64 << 20)  # bytes, at most, of the VAE's attention scores and weights
DEQUANTIZED = 96 << 20  # elements, at most, of quantised weights that are dequantised at a time

# The bytes of each network's stem and then of its blocks, in the order in which they earn a place.
Sizes = Mapping[str, Sequence[int]]


class Needs(NamedTuple):
    """All of a request that memory depends on."""

    text_tokens: int
    tokens: int  # of the canvas and the references
    pixels: int
    encoded_pixels: int = 0  # of the largest input picture
    references: bool = False
    tile: int | None = None  # the request's own
    previews: bool = False


class Plan(NamedTuple):
    """By phase, which is named after its network."""

    budget: int
    sizes: Sizes
    work: Mapping[str, int]
    kept: Mapping[str, int]  # how many of the network's sizes stay on the device; the others are streamed
    room: Mapping[str, int]  # for what other networks have there
    tiles: Mapping[str, int | None]
    spare: int  # with everything on the device
    least: int  # the smallest budget that it is expected to run in

    @property
    def resident(self) -> bool:
        return self.spare >= 0

    @property
    def choices(self) -> object:
        return self.resident, self.kept, self.tiles


def plan(model: Model, ops: Ops, sizes: Sizes, needs: Needs, budget: int) -> Plan:
    work, tiles = _token_work(model, ops, sizes, needs), {}
    for half, pixels in (("encoder", needs.encoded_pixels), ("decoder", needs.pixels)):
        room = (budget // 3 if needs.previews else budget) - sum(sizes[half])
        choices = [needs.tile, *(tile for tile in TILES if tile < min(needs.tile or pixels, pixels**0.5))]
        # The largest tensor has twice the first level's channels, and a rim.
        if (
            choices[0] is None
            and 2.1 * pixels * model.vae.widths[0] * ops.without_f16().dtype.itemsize > ops.device.largest
        ):
            choices = choices[1:] or choices
        tiles[half] = next((tile for tile in choices if _vae_work(model, ops, pixels, tile) <= room), choices[-1])
        tiles[half] = tiles[half] if pixels else None
        work[half] = _vae_work(model, ops, pixels, tiles[half])
    if needs.previews:
        work["transformer"] += work["decoder"] + sum(sizes["decoder"])

    total, peak = sum(map(sum, sizes.values())), max(work.values())
    kept = {name: len(sizes[name]) for name in ("encoder", "decoder")}
    kept["transformer"] = _fitting(sizes["transformer"], budget - work["transformer"])
    kept["group"] = _fitting(sizes["text"], budget - work["text"])
    # One prompt reads each block once, so its blocks are streamed past the others unless there is room to spare.
    kept["text"] = _fitting(sizes["text"], budget - peak - (total - sum(sizes["text"])))
    work["group"], own = work["text"], {**sizes, "group": sizes["text"]}
    rooms = {name: budget - work[name] - _taken(own[name], count) for name, count in kept.items()}
    least = max(
        work[name] + (sum(each) if name in tiles else min(sum(each), _taken(each, 1))) for name, each in sizes.items()
    )
    return Plan(budget, sizes, work, kept, rooms, tiles, budget - total - peak, least)


def _taken(sizes: Sequence[int], kept: int) -> int:
    return sum(sizes[:kept]) + AHEAD * max(sizes[kept:], default=0)


def _fitting(sizes: Sequence[int], room: int) -> int:
    if sum(sizes) <= room:
        return len(sizes)
    return max(1, bisect_right(list(accumulate(sizes)), room - AHEAD * max(sizes[1:], default=0)))


def _token_work(model: Model, ops: Ops, sizes: Sizes, needs: Needs) -> dict[str, int]:
    """A row has its f32 residual, and matrix inputs of about 18 times its width. Plain torch makes f32 copies too."""
    size, text = ops.dtype.itemsize + 4 * (ops.name == "torch"), model.text
    text_row = 4 * text.width + size * (3 * text.width + 2 * sum(text.qkv) + 3 * text.mlp + 3 * model.text_width)
    rows = (needs.text_tokens + needs.tokens) * model.width * (8 + 18 * size)
    work = {"text": needs.text_tokens * text_row, "transformer": rows + 3 * needs.text_tokens * model.text_width * size}
    return {name: own + min(DEQUANTIZED * size, 4 * max(sizes[name])) for name, own in work.items()}


def _vae_work(model: Model, ops: Ops, pixels: int, tile: int | None) -> int:
    """The widest stage holds about six pictures of the first level's channels."""
    vae, size = model.vae, ops.without_f16().dtype.itemsize
    cells = pixels // (vae.patch // 2) ** 2
    attention = 10 * cells * vae.widths[-1] * size + min(SCORES, 6 * cells**2)
    pixel = vae.widths[0] * (6 * size + 12 * (ops.name == "torch"))
    if tile is None:
        return max(attention, pixels * pixel)
    strips = min(3 * pixels, 2 * RESIDENT_TILES * tile**2) * vae.widths[0] * size
    return max(attention, strips + min(pixels, 2 * tile**2) * pixel, 32 * pixels)


def describe(plan: Plan) -> str:
    sizes = plan.sizes
    budget, total, work = (size / GIB for size in (plan.budget, sum(map(sum, sizes.values())), max(plan.work.values())))
    parts = ["everything stays on the device"]
    if not plan.resident:
        parts = ["one network at a time"]
        for name, title in (("transformer", "transformer"), ("text", "text encoder")):
            if streamed := len(sizes[name]) - plan.kept[name]:
                parts.append(f"{streamed} of the {title}'s {len(sizes[name]) - 1} blocks are streamed")
    parts += [f"the VAE {half} runs in tiles of {tile}" for half, tile in plan.tiles.items() if tile]
    return f"memory: {budget:.1f} GiB for {total:.1f} of weights and {work:.1f} of work; {', '.join(parts)}"
