"""Fit a request's pictures to the canvas of whole tokens that a model draws on, and the result back again."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from iris_cli.errors import IrisError, UsageError
from iris_cli.images import paste, seams
from iris_cli.images.masks import read_mask
from iris_cli.images.pictures import Original, label, read_original, read_picture
from iris_cli.request import MAX_SIDE, MIN_SIDE, SIDE, Request

Size = tuple[int, int]
Notify = Callable[[str], None]
INIT_PIXELS = 2048 * 2048  # the models are made for up to 4 megapixels
LANCZOS = Image.Resampling.LANCZOS


class Limits(NamedTuple):
    """A model's say in the canvas."""

    own_side: int
    patch: int
    reference_pixels: int


@dataclass(frozen=True)
class Canvas:
    size: Size  # the result's
    drawn_size: Size  # another only where a masked picture is too large or too small to draw as it is
    padded_size: Size  # that in whole tokens, which is the size of `init` and `mask`
    circular: tuple[bool, bool]
    references: list[Image.Image]
    init: Image.Image | None = None
    mask: Image.Image | None = None
    original: Original | None = None  # at the result's size, if the result keeps its pixels
    original_mask: Image.Image | None = None

    def unchanged(self) -> Image.Image:
        assert self.original
        return self.original.image()

    def preview(self, drawn: Image.Image) -> Image.Image:
        masked = Image.composite(drawn, self.init, self.mask) if self.init and self.mask else drawn
        return _reframe(masked, self.drawn_size, self.circular)

    def finish(self, drawn: Image.Image) -> Image.Image:
        image = _reframe(drawn, self.drawn_size, self.circular)
        if self.original is None or self.original_mask is None:
            return image
        return paste.paste(self.original, image.resize(self.size, LANCZOS), self.original_mask).image()


def make_canvas(request: Request, limits: Limits, notify: Notify) -> Canvas:
    references = []
    for source in request.inputs:
        image = read_picture(source)
        if (size := _within(image.size, limits.reference_pixels)) != image.size:
            notify(f"{label(source)} is scaled from {_text(image.size)} to {_text(size)}, as this model takes no more")
        references.append(image.resize(size, LANCZOS))
    original = None if request.init is None else read_original(request.init)
    size = _size(
        request, original.size if original else None, references[0].size if references else None, limits.own_side
    )
    drawn, circular = _drawable(size), (request.circular_x, request.circular_y)
    padded = _whole(drawn, limits.patch)
    if request.strength != 0 and any(
        wraps and side % limits.patch for wraps, side in zip(circular, drawn, strict=True)
    ):
        notify(f"drawing at {_text(padded)} and resampling, so that it tiles; multiples of {limits.patch} avoid that")
    references = [_reframe(image, _whole(image.size, limits.patch), (False, False)) for image in references]
    if original is None or request.init is None:
        return Canvas(size, drawn, padded, circular, references)

    mask = _mask(request, original, size, notify)
    if original.size != size:
        how = "scaled and cropped about its centre" if _crops(original.size, size) else "scaled"
        notify(f"{label(request.init)} is {how} from {_text(original.size)} to {_text(size)}; -W and -H set the size")
    if request.strength == 0:
        return Canvas(size, drawn, padded, circular, [], original=original.fitted(size))
    if drawn == size:
        init = seams.fit(original.srgb(), size, circular, join=mask is None)
    else:
        notify(f"the repainted part is drawn at {_text(drawn)}, and scaled to the picture's {_text(size)}")
        init = original.srgb().resize(drawn, LANCZOS)
    init = _reframe(init, padded, circular)
    if mask is None:
        return Canvas(size, drawn, padded, circular, references, init)

    original = original.fitted(size)
    if paste.stays_grey(original):
        notify(f"{label(request.init)} is grey with a profile or 16 bits, so the repainted part is grey too")
    if paste.fills_hole(original, mask):
        notify("the mask lies mostly on transparent pixels, so the repainted part is made opaque")
    elif paste.hidden_share(original, mask) > 0.01:
        notify("the picture's transparent pixels stay transparent, even under the mask")
    return Canvas(
        size,
        drawn,
        padded,
        circular,
        references,
        init,
        _reframe(_pooled(mask, drawn), padded, circular),
        original,
        mask,
    )


def output_size(request: Request, limits: Limits) -> Size:
    """That of `make_canvas`, for less work."""
    init = None if request.init is None else read_original(request.init).size
    first = (
        _within(read_original(request.inputs[0]).size, limits.reference_pixels) if request.inputs and not init else None
    )
    return _size(request, init, first, limits.own_side)


def check_mask(request: Request) -> Size:
    """Refuse a mask that can't be used, whatever the model. It returns the result's size."""
    assert request.init is not None
    original = read_original(request.init)
    _mask(request, original, size := _size(request, original.size, None, 0), lambda _: None)
    return size


def _mask(request: Request, original: Original, size: Size, notify: Notify) -> Image.Image | None:
    if request.mask is None:
        return None
    mask = read_mask(request.mask, original, notify)
    if mask.size != original.size:
        if _crops(mask.size, original.size):
            raise IrisError(
                f"the mask is {_text(mask.size)} and the picture {_text(original.size)}; give them one shape"
            )
        notify(f"the mask is scaled from {_text(mask.size)} to the picture's size")
    if (mask := ImageOps.fit(mask, size, Image.Resampling.BILINEAR)).getbbox() is None:
        raise IrisError(f"at {_text(size)} the mask would repaint nothing; leave out -W and -H, or paint more of it")
    return mask


def _size(request: Request, init: Size | None, reference: Size | None, own_side: int) -> Size:
    width, height = request.width, request.height
    if init and request.keeps_picture and width in (None, init[0]) and height in (None, init[1]):
        return init
    shape = reference if init is None else init if request.keeps_picture else _within(init, INIT_PIXELS)
    if shape is None or (width and height):
        size = width or own_side, height or own_side
    else:
        scale = (
            width / shape[0]
            if width
            else height / shape[1]
            if height
            else min(max(1, MIN_SIDE / min(shape)), MAX_SIDE / max(shape))
        )
        size = round(shape[0] * scale), round(shape[1] * scale)
    if not all(map(SIDE.accepts, size)):
        raise UsageError(
            f"in the picture's shape the image would be {_text(size)}; pass -W and -H, each {MIN_SIDE} to {MAX_SIDE}"
        )
    return size


def _drawable(size: Size) -> Size:
    if max(size) > MAX_SIDE:
        size = _within(size, INIT_PIXELS)
    scale = max(1, MIN_SIDE / min(size))
    return min(MAX_SIDE, round(size[0] * scale)), min(MAX_SIDE, round(size[1] * scale))


def _pooled(mask: Image.Image, size: Size) -> Image.Image:
    """Each pixel takes the highest of those that it covers, so that no thin stroke is lost."""
    levels = np.asarray(mask)
    for axis, (old, new) in enumerate(zip(mask.size, size, strict=True)):
        if old != new:
            levels = np.maximum.reduceat(levels, np.arange(new) * old // new, axis=1 - axis)
    return Image.fromarray(levels)


def _reframe(image: Image.Image, size: Size, circular: tuple[bool, bool]) -> Image.Image:
    """Change a size by less than a token. An open axis is cut at both ends, or extended there by a mirror
    image. A circular axis is resampled round its seam, since either of those would break it."""
    if image.size == size:
        return image
    reach = 8  # beyond the filter's support
    pixels, box = np.asarray(image), [0, 0, *size]
    for axis, (old, new, wraps) in enumerate(zip(image.size, size, circular, strict=True)):
        if wraps:
            box[axis], box[axis + 2] = reach, reach + old
            indices = np.arange(-reach, old + reach) % old
        elif new < old:
            indices = np.arange(new) + (old - new) // 2
        else:
            indices = np.pad(np.arange(old), ((new - old) // 2, (new - old + 1) // 2), "reflect")
        pixels = pixels.take(indices, axis=1 - axis)
    return Image.fromarray(pixels).resize(size, LANCZOS, (box[0], box[1], box[2], box[3]))


def _within(size: Size, pixels: int) -> Size:
    scale = min(1, math.sqrt(pixels / (size[0] * size[1])), MAX_SIDE / max(size))
    return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))


def _whole(size: Size, patch: int) -> Size:
    return -(-size[0] // patch) * patch, -(-size[1] // patch) * patch


def _crops(old: Size, new: Size) -> bool:
    """Whether the shapes differ by more than the rounding of the smaller one."""
    return abs(old[0] * new[1] - old[1] * new[0]) > max(*old, *new)


def _text(size: Size) -> str:
    return f"{size[0]}x{size[1]}"
