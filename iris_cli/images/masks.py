"""Read a mask as editors, ComfyUI and labelling tools save it, into grey levels where white is repainted."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from iris_cli.errors import IrisError
from iris_cli.images.pictures import Original, label, opened, read_original
from iris_cli.request import Picture

NEAR = 24  # levels within which two values count as the same, as after JPEG
DARK = 32  # no level of a visible mask is only this high, but the class numbers of a label map are
Pixels = NDArray[np.uint8]


def read_mask(
    source: Picture, picture: Original, notify: Callable[[str], None], *, invert: bool = False
) -> Image.Image:
    stored, name = read_original(source, as_data=True, notify=notify), label(source)
    with opened(source) as image:
        lossy = image.format in ("JPEG", "MPO")
    # A sample is enough to tell the kinds apart.
    size = min(stored.size[0], 512), min(stored.size[1], 512)
    colours, photo = (
        np.asarray(each.resize(size, Image.Resampling.NEAREST).convert("RGB"))
        for each in (stored.colours, picture.colours)
    )
    try:
        if stored.alpha and stored.alpha.getextrema() != (255, 255):
            mask, meaning = _transparent(stored, stored.alpha, colours, photo)
        else:
            mask, meaning = _opaque(stored.colours, colours, photo, lossy)
        if invert:
            mask = ImageOps.invert(mask)
        if mask.getbbox() is None:
            raise ValueError("would repaint nothing" + " once it is inverted" * invert)
    except ValueError as fault:
        raise IrisError(
            f"the mask {name} {fault}; paint the part to {'keep' if invert else 'redraw'} white, and the rest black",
            "bad_file",
        ) from None
    if meaning:
        notify(f"{'keeping' if invert else 'repainting'} {meaning} of the mask {name}")
    return mask


def _transparent(
    stored: Original, alpha: Image.Image, colours: Pixels, photo: Pixels
) -> tuple[Image.Image, str | None]:
    """Either something was painted on an empty layer, or a hole was erased in a picture."""
    opacity = np.asarray(alpha.resize(colours.shape[1::-1], Image.Resampling.NEAREST))
    if not opacity.any():  # strokes too fine for the sample, or none
        colours = photo = np.asarray(stored.colours.convert("RGB"))
        opacity = np.asarray(alpha)
    seen = opacity >= max(1, opacity.max() // 2)
    shown, hole, strokes = colours[seen], (ImageOps.invert(alpha), "the transparent part"), (alpha, "the painted part")
    as_painted = Image.composite(stored.colours.convert("L"), Image.new("L", alpha.size), alpha), None
    if not len(shown) or _share(shown.min(1) > 255 - NEAR) > 0.99:
        return as_painted
    if (
        colours is not photo
        and opacity.max() == 255
        and _share(_near(shown, photo[seen])) > 0.9
        and shown.max() >= DARK
    ):
        return hole
    if (
        shown.max() < DARK
    ):  # black strokes, or OpenAI's hole in black: the smaller and inner part is the one that is meant
        border = _share(np.concatenate([seen[0], seen[-1], seen[:, 0], seen[:, -1]]))
        if (_share(seen) - 0.5) * (border - 0.5) <= 0:
            raise ValueError("is black and transparent in like measure, so either part could be meant")
        return hole if border > 0.5 else strokes
    if _is_grey(shown):
        return as_painted
    return strokes if _is_flat(shown) else hole


def _opaque(image: Image.Image, colours: Pixels, photo: Pixels, lossy: bool) -> tuple[Image.Image, str | None]:
    levels = np.asarray(image.convert("L") if image.mode == "L" else image.convert("RGB"))
    brightest, sample = levels if levels.ndim == 2 else levels.max(2), colours.reshape(-1, 3)
    black = sample.max(1) < NEAR
    if brightest.max() < DARK:
        if lossy or (brightest.any() and brightest.all() and np.ptp(brightest)):
            raise ValueError("is all but black, so it would repaint nothing")
        if not brightest.all():
            return _where(brightest > 0), "every label but 0"
    middling = ~black & (sample.min(1) <= 255 - NEAR)
    if _share(middling) > 0.25 and not _is_flat(sample) and _share(_near(sample, photo.reshape(-1, 3))[middling]) > 0.5:
        raise ValueError("is a copy of the picture, with no transparent hole")
    marks = sample[~black] if not black.all() else levels[brightest >= NEAR].reshape(-1, levels[0, 0].size)
    if not _is_grey(marks) and _is_flat(sample):
        if not black.any():
            raise ValueError("has colours but no black, so any of them could be meant")
        return _where(brightest >= (2 * NEAR if lossy else 1)), "every coloured part"
    grey = image.convert("L")
    # JPEG leaves faint ripples around an edge, which would change pixels that are to be kept.
    return grey.point(
        lambda level: 0 if level < NEAR else 255 if level > 255 - NEAR else level
    ) if lossy else grey, None


def _where(chosen: NDArray[np.bool]) -> Image.Image:
    return Image.fromarray(chosen).convert("L")


def _share(chosen: NDArray[np.bool]) -> float:
    return float(chosen.mean()) if chosen.size else 0.0


def _near(a: Pixels, b: Pixels) -> NDArray[np.bool]:
    return np.asarray(np.abs(a.astype(np.int16) - b).max(1) < NEAR)


def _is_grey(pixels: Pixels) -> bool:
    return _share(np.ptp(pixels, axis=1) >= NEAR) < 0.02


def _is_flat(pixels: Pixels) -> bool:
    """Whether a few colours cover nearly all of it, as they don't in a photograph."""
    counts = np.sort(np.unique(pixels.astype(np.int32) @ (1 << 16, 1 << 8, 1), return_counts=True)[1])
    return bool(counts[-32:].sum() > 0.75 * len(pixels))
