"""Shape the part of a picture that is repainted: add a border to it, soften it, or cut out the box around it."""

import math
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageFilter

from iris_cli.images.pictures import Original

Margins = tuple[int, int, int, int]  # left, top, right and bottom
LONGEST = 2  # a box's long side over its short one, where the picture has room


def extended(original: Original, margins: Margins, *, opaque: bool) -> Original:
    """The border repeats the picture's outermost pixels."""
    left, top, right, bottom = margins

    def pad(levels: NDArray[np.generic], fill: int | None = None) -> NDArray[np.generic]:
        widths = ((top, bottom), (left, right), (0, 0))[: levels.ndim]
        return np.pad(levels, widths, "edge") if fill is None else np.pad(levels, widths, constant_values=fill)

    size = left + original.size[0] + right, top + original.size[1] + bottom
    colours = Image.frombytes(original.colours.mode, size, pad(np.asarray(original.colours)).tobytes())
    alpha = original.alpha and Image.fromarray(pad(np.asarray(original.alpha), 255 if opaque else None))
    deep = None if original.deep is None else pad(original.deep).astype(np.uint16, copy=False)
    if deep is not None and original.deep is not None and alpha and opaque:
        deep[..., -1] = pad(original.deep[..., -1], 65535)
    return replace(original, colours=colours, alpha=alpha, deep=deep)


def with_border(mask: Image.Image, margins: Margins, blur: float, circular: tuple[bool, bool]) -> Image.Image:
    """All of the border is repainted, since there is nothing under it. A blur fades it into the picture."""
    left, top, right, bottom = margins
    size, inner = (
        (left + mask.width + right, top + mask.height + bottom),
        (left, top, left + mask.width, top + mask.height),
    )
    border, placed = Image.new("L", size, 255), Image.new("L", size)
    border.paste(0, inner)
    placed.paste(mask, inner)
    faded = blurred(border, blur, circular).point(lambda level: min(255, 2 * level))
    return ImageChops.lighter(ImageChops.lighter(border, faded), placed)


def blurred(mask: Image.Image, sigma: float, circular: tuple[bool, bool]) -> Image.Image:
    if not sigma:
        return mask
    reach = math.ceil(3 * sigma) + 3
    if any(circular):  # the blur must reach round the seam
        x, y = (reach * wraps for wraps in circular)
        wider = Image.fromarray(np.pad(np.asarray(mask), ((y, y), (x, x)), "wrap"))
        return wider.filter(ImageFilter.GaussianBlur(sigma)).crop((x, y, x + mask.width, y + mask.height))
    box = Box.around(mask, reach, circular)
    return box.spread(box.cut(mask).filter(ImageFilter.GaussianBlur(sigma)), mask.size)


def pooled(mask: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Each pixel takes the highest of those that it covers, so that no thin stroke is lost."""
    levels = np.asarray(mask)
    for axis, (old, new) in enumerate(zip(mask.size, size, strict=True)):
        if old != new:
            levels = np.maximum.reduceat(levels, np.arange(new) * old // new, axis=1 - axis)
    return Image.fromarray(levels)


class Box(NamedTuple):
    """A part of a picture. On a circular axis it may run over the far edge, and go on from the near one."""

    left: int
    top: int
    width: int
    height: int

    @classmethod
    def around(cls, mask: Image.Image, padding: int, circular: tuple[bool, bool]) -> "Box":
        painted = [np.flatnonzero(each) for each in mask.getprojection()]
        spans = [_span(*each) for each in zip(painted, mask.size, circular, strict=True)]
        least = max(min(length + 2 * padding, total) for (_, length), total in zip(spans, mask.size, strict=True))
        starts, lengths = [], []
        for (start, length), total, wraps in zip(spans, mask.size, circular, strict=True):
            grown = min(total, max(length + 2 * padding, least // LONGEST))
            first = start - (grown - length) // 2
            starts.append(first % total if wraps and grown < total else min(max(0, first), total - grown))
            lengths.append(grown)
        return cls(*starts, *lengths)

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    def cut(self, image: Image.Image) -> Image.Image:
        part = Image.new(image.mode, self.size)
        for x, y in product((0, image.width), (0, image.height)):
            part.paste(image, (x - self.left, y - self.top))
        return part

    def spread(self, part: Image.Image, size: tuple[int, int]) -> Image.Image:
        """The part in its place, on black."""
        image = Image.new(part.mode, size)
        for x, y in product((0, size[0]), (0, size[1])):
            image.paste(part, (self.left - x, self.top - y))
        return image


def _span(painted: NDArray[np.intp], total: int, wraps: bool) -> tuple[int, int]:
    """The start and length of the shortest run of lines that holds them all."""
    if not wraps:
        return int(painted[0]), int(painted[-1] - painted[0] + 1)
    gaps = np.diff(painted, prepend=painted[-1] - total)
    return int(painted[gaps.argmax()]), int(total - gaps.max() + 1)
