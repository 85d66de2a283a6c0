"""Fit a request's pictures to the canvas of whole tokens that a model draws on, and the result back again."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from iris_cli.errors import IrisError
from iris_cli.images.pictures import label, read_mask, read_picture
from iris_cli.request import MAX_SIDE, MIN_SIDE, Request

Size = tuple[int, int]
INIT_PIXELS = 2048 * 2048  # the models are made for up to 4 megapixels
LANCZOS = Image.Resampling.LANCZOS


@dataclass(frozen=True)
class Frame:
    """A request's size and pictures. `init` and `mask` have that size; each reference has whole tokens."""

    size: Size
    canvas: Size
    circular: tuple[bool, bool]
    references: list[Image.Image]
    init: Image.Image | None
    mask: Image.Image | None

    def to_canvas(self, image: Image.Image) -> Image.Image:
        return _reframe(image, self.canvas, self.circular)

    def finish(self, drawn: Image.Image) -> Image.Image:
        image = _reframe(drawn, self.size, self.circular)
        return image if self.init is None or self.mask is None else Image.composite(image, self.init, self.mask)


class Limits(NamedTuple):
    """A model's say in the framing."""

    own_side: int
    patch: int
    reference_pixels: int


def frame(request: Request, limits: Limits, notify: Callable[[str], None]) -> Frame:
    own_side, patch, reference_pixels = limits
    references = []
    for source in request.inputs:
        image = read_picture(source)
        if (size := _within(image.size, reference_pixels)) != image.size:
            notify(f"{label(source)} is scaled from {_text(image.size)} to {_text(size)}, as this model takes no more")
        references.append(image.resize(size, LANCZOS))
    init = None if request.init is None else read_picture(request.init)
    mask = None if request.mask is None else read_mask(request.mask)

    shape = references[0].size if references else None
    if init is not None:
        shape = _within(init.size, INIT_PIXELS) if mask is None else init.size
    size = _output_size(request, shape, own_side)
    if init is not None and request.init is not None:
        if mask is not None and mask.size != init.size:
            if _crops(mask.size, init.size):
                raise IrisError(
                    f"the mask is {_text(mask.size)} and the picture {_text(init.size)}; give them one shape"
                )
            notify(f"the mask is scaled from {_text(mask.size)} to the picture's size")
        if init.size != size:
            how = "scaled and cropped about its centre" if _crops(init.size, size) else "scaled"
            notify(f"{label(request.init)} is {how} from {_text(init.size)} to {_text(size)}; -W and -H set the size")
        init = ImageOps.fit(init, size, LANCZOS)
        if mask is None and (request.circular_x or request.circular_y):
            init = _join_edges(init, request.circular_x, request.circular_y)
        mask = mask and ImageOps.fit(mask, size, Image.Resampling.BILINEAR)

    circular, canvas = (request.circular_x, request.circular_y), _whole(size, patch)
    if any(wraps and side % patch for wraps, side in zip(circular, size, strict=True)):
        notify(f"drawing at {_text(canvas)} and resampling, so that it tiles; multiples of {patch} need no resampling")
    references = [_reframe(image, _whole(image.size, patch), (False, False)) for image in references]
    return Frame(size, canvas, circular, references, init, mask)


def _output_size(request: Request, shape: Size | None, own_side: int) -> Size:
    if shape is None:
        return request.width or own_side, request.height or own_side
    scale = min(max(1, MIN_SIDE / min(shape)), MAX_SIDE / max(shape))
    if request.width:
        scale = request.width / shape[0]
    elif request.height:
        scale = request.height / shape[1]
    width, height = (min(MAX_SIDE, max(MIN_SIDE, round(side * scale))) for side in shape)
    return request.width or width, request.height or height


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


def _join_edges(image: Image.Image, across: bool, down: bool) -> Image.Image:
    """Take away the smoothest field that has the picture's jumps between opposite edges (Moisan's periodic plus smooth
    decomposition). Noise hides fine detail but not a broad step in brightness, which a model would keep as an edge."""
    height, width = image.height, image.width
    waves = np.cos(math.tau * np.fft.fftfreq(height))[:, None] + np.cos(math.tau * np.fft.rfftfreq(width))
    laplacian, bands = 2 * waves - 4, []
    laplacian[0, 0] = np.inf
    for band in image.split():
        pixels, jumps = np.asarray(band, np.float32), np.zeros((height, width), np.float32)
        for wraps, source, target in ((down, pixels, jumps), (across, pixels.T, jumps.T)):
            if wraps:
                target[0] += source[-1] - source[0]
                target[-1] += source[0] - source[-1]
        smooth = np.fft.irfft2(np.fft.rfft2(jumps) / laplacian, (height, width))
        bands.append(Image.fromarray((pixels - smooth).round().clip(0, 255).astype(np.uint8)))
    return Image.merge("RGB", bands)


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
