"""Paste a repainted part into the original picture, whose other pixels stay exactly as they are."""

from dataclasses import replace

import numpy as np
from PIL import Image, ImageChops

from iris_cli.images import colour
from iris_cli.images.pictures import Original


def hidden_share(original: Original, mask: Image.Image) -> float:
    """How much of the mask lies on fully transparent pixels."""
    if original.alpha is None:
        return 0.0
    weights = np.asarray(mask)
    return float(weights[np.asarray(original.alpha) == 0].sum() / weights.sum())


def fills_hole(original: Original, mask: Image.Image) -> bool:
    """Then the repainted part becomes opaque. Otherwise the picture keeps its outline, as a sprite should."""
    return hidden_share(original, mask) >= 0.5


def stays_grey(original: Original) -> bool:
    """Plain grey takes colour with no change to its own values. A grey profile, or a height map's depth, can't."""
    return original.colours.mode == "L" and (original.profile is not None or original.deep is not None)


def _off_white(flat: Image.Image, alpha: Image.Image) -> Image.Image:
    """The colours that look like these when they are laid over white with that opacity."""
    levels = np.arange(256, dtype=np.float32)
    table = (255 - (255 - levels) / np.maximum(levels[:, None] / 255, 1 / 255)).round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(table[np.asarray(alpha)[..., None], np.asarray(flat)])


def paste(original: Original, drawn: Image.Image, mask: Image.Image) -> Original:
    """`drawn` is the whole picture in sRGB, as the model saw it: laid over white."""
    mode = "RGB" if original.colours.mode == "L" and not stays_grey(original) else original.colours.mode
    alpha, weight, box = original.alpha, mask, mask.getbbox()
    part = drawn.crop(box)
    if alpha and fills_hole(original, mask):
        alpha = ImageChops.add(alpha, mask)
        weight = Image.fromarray(
            (np.asarray(mask, np.uint16) * 255 // np.maximum(np.asarray(alpha), 1)).astype(np.uint8)
        )
    elif alpha:
        part = _off_white(part, alpha.crop(box))
        weight = ImageChops.darker(mask, alpha.point(lambda level: 255 * bool(level)))
    colours = original.colours.convert(mode)
    colours.paste(colour.from_srgb(part, mode, original.profile), box, weight.crop(box))

    pasted = replace(original, colours=colours, alpha=alpha)
    if original.deep is None:
        return pasted
    changed, widened = np.asarray(weight)[..., None] > 0, np.atleast_3d(np.asarray(pasted.image())) * np.uint16(257)
    deep = np.where(changed, widened, original.deep)
    if alpha and alpha is original.alpha:
        deep[..., -1] = original.deep[..., -1]
    return replace(pasted, deep=deep)
