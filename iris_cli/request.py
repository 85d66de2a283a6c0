"""One image's settings, checked when they are made. This module imports nothing slow."""

import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from iris_cli.errors import UsageError
from iris_cli.settings import (
    Choice,
    File,
    Files,
    Number,
    Setting,
    Switch,
    Text,
    Whole,
    check_all,
    declared,
    flag,
    setting,
)

if TYPE_CHECKING:
    from PIL.Image import Image

Picture: TypeAlias = "str | os.PathLike[str] | Image"

SCHEDULES = ("linear", "power", "sigmoid", "flowmatch")
MIN_SIDE, MAX_SIDE = 64, 4096
MAX_SEED = 2**63 - 1
MAX_PROMPT = 100_000  # characters
MAX_INPUTS = 16
SIDE, PROMPT_TEXT, PICTURE = Whole(MIN_SIDE, MAX_SIDE), Text(longest=MAX_PROMPT), File("IMAGE")
IMAGE, SAMPLING, EDITING, TILING, OUTPUT = "Image", "Sampling", "Editing", "Tiling", "Output"


@dataclass(frozen=True)
class Request:
    """Each field is the `iris generate` flag of the same name. None leaves the choice to the model."""

    prompt: str = setting(
        "", PROMPT_TEXT, IMAGE, "What to draw.", "-p", "--prompt", replaces=("embeddings",), kw_only=False
    )
    negative_prompt: str = setting("", PROMPT_TEXT, IMAGE, "What guidance steers away from.")
    embeddings: str | os.PathLike[str] | None = setting(
        None,
        File(),
        IMAGE,
        "Raw f32 text embeddings, in place of a prompt.",
        "-e",
        "--embeddings",
        replaces=("prompt",),
    )
    width: int | None = setting(
        None, SIDE, IMAGE, "In pixels, {}. [the first picture's, or the model's]", "-W", "--width"
    )
    height: int | None = setting(None, SIDE, IMAGE, "In pixels, {}. [as for the width]", "-H", "--height")
    seed: int | None = setting(
        None, Whole(-1, MAX_SEED), IMAGE, "Image k of a run takes this plus k. [-1: random]", "-S", "--seed"
    )
    steps: int | None = setting(None, Whole(1, 256), SAMPLING, "Denoising steps, {}. [the model's]", "-s", "--steps")
    guidance: float | None = setting(
        None, Number(0, 100, "G"), SAMPLING, "The CFG scale, {}; 1 is off. [0: the model's]", "-g", "--guidance"
    )
    base: bool = setting(False, Switch(), SAMPLING, "Take the weights for a base model, which isn't distilled.")
    schedule: str | None = setting(
        None, Choice(*SCHEDULES), SAMPLING, "The noise levels: {}. [the model's]", flags=(), replaces=("power_alpha",)
    )
    power_alpha: float | None = setting(None, Number(0.01, 100, "A"), SAMPLING, "The power schedule's exponent. [2]")
    rng: str = setting(
        "iris", Choice("iris", "torch"), SAMPLING, "The noise: iris is iris.c's, and torch diffusers'. [iris]"
    )
    inputs: Sequence[Picture] = setting(
        (), Files("IMAGE", MAX_INPUTS), EDITING, "A reference picture to edit or combine; repeatable.", "-i", "--input"
    )
    init: "Picture | None" = setting(None, PICTURE, EDITING, "A picture to start from (img2img).")
    strength: float | None = setting(
        None,
        Number(0, 1, "S"),
        EDITING,
        "The noise level to start at: 0 keeps --init, 1 ignores it. [0.75; 1 with a mask]",
    )
    mask: "Picture | None" = setting(None, PICTURE, EDITING, "Repaint --init only where this is white (inpainting).")
    circular_x: bool = setting(False, Switch(), TILING, "Make the left and right edges meet.")
    circular_y: bool = setting(False, Switch(), TILING, "Make the top and bottom edges meet.")
    vae_tiling: bool = setting(False, Switch(), TILING, "Encode and decode in tiles, in less memory. [above 2048x2048]")
    vae_tile_size: int | None = setting(None, SIDE, TILING, "A tile has the area of a square of this side. [512]")

    def __post_init__(self) -> None:
        check_all(self)
        for name in ("prompt", "negative_prompt"):
            _check_prompt(name, getattr(self, name))
        if self.power_alpha is not None and self.schedule != "power":
            raise UsageError("--power-alpha belongs to the power schedule; leave out one of the two")
        if self.embeddings is not None and self.prompt:
            raise UsageError("--embeddings takes the place of a prompt; leave out one of the two")
        for name in ("strength", "mask"):
            if self.init is None and getattr(self, name) is not None:
                raise UsageError(f"{flag(name)} needs a picture to start from; add --init IMAGE")

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SETTINGS}


SETTINGS = declared(Request)
FILES = [name for name, each in SETTINGS.items() if isinstance(each.kind, File)]
# Switches that stand for values of other settings, wherever people write settings. `override` spells them out.
SHORTHANDS = {
    "linear": Setting(Switch(), SAMPLING, "A schedule of even steps."),
    "power": Setting(Switch(), SAMPLING, "The schedule 1 - (i/n)^A."),
    "sigmoid": Setting(Switch(), SAMPLING, "FLUX.2's schedule, whose shift follows the size."),
    "flowmatch": Setting(Switch(), SAMPLING, "A schedule with a fixed shift of 3."),
    "circular": Setting(
        Switch(), TILING, "Make a seamless image, whose opposite edges meet.", ("--circular", "--tile")
    ),
}
WRITTEN = SETTINGS | SHORTHANDS


def _check_prompt(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        where = f"at character {error.start + 1}"
        raise UsageError(f"{flag(name)} isn't valid Unicode {where}; pass it as UTF-8") from error


def random_seed() -> int:
    return secrets.randbelow(2**32)


def nth_seed(seed: int, offset: int) -> int:
    return (seed + offset) % (MAX_SEED + 1)


def override(base: Mapping[str, Any], written: Mapping[str, Any]) -> dict[str, Any]:
    """A request's fields with written settings on top, less the fields that those replace."""
    changes = dict(written)
    switches = {name: changes.pop(name) for name in SCHEDULES if name in changes}
    schedules = {name for name, on in switches.items() if on} | ({"power"} if changes.get("power_alpha") else set())
    schedules |= {changes["schedule"]} if changes.get("schedule") else set()
    if len(schedules) > 1:
        raise UsageError(f"{' and '.join(map(flag, sorted(schedules)))} are different schedules; keep one")
    if schedules or base.get("schedule") in switches:  # it may have been switched off
        changes["schedule"] = next(iter(schedules), None)
    if (both := changes.pop("circular", None)) is not None:
        changes = {"circular_x": both, "circular_y": both} | changes
    dropped = {other for name, value in changes.items() if value is not False for other in SETTINGS[name].replaces}
    return {name: value for name, value in base.items() if name not in dropped} | changes


def unlike_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value not in ([], getattr(Request, name))}


def map_files(values: Mapping[str, Any], change: Callable[[Any, str], Any]) -> dict[str, Any]:
    """A request's fields, with `change(file, its flag)` in place of each input file."""
    changed = dict(values)
    for name in FILES:
        if (value := changed.get(name)) is not None:
            option, many = SETTINGS[name].flag(name), SETTINGS[name].kind.repeatable
            changed[name] = [change(each, option) for each in value] if many else change(value, option)
    return changed
