"""What the demo model learns to draw: emoji, and procedural materials and shapes in named colours."""

import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

SIDE = 128
COLOURS = {
    "red": (0.84, 0.12, 0.10),
    "green": (0.12, 0.72, 0.18),
    "blue": (0.10, 0.24, 0.90),
    "yellow": (0.98, 0.86, 0.10),
    "black": (0.08, 0.08, 0.09),
    "white": (0.96, 0.96, 0.95),
    "orange": (0.97, 0.52, 0.08),
    "purple": (0.52, 0.17, 0.74),
    "pink": (0.97, 0.50, 0.70),
    "brown": (0.55, 0.34, 0.16),
    "grey": (0.52, 0.53, 0.55),
}
SKIPPED = re.compile("Flags|Component|alphanum|arrow|av-symbol|keycap|zodiac|transport-sign|math|punctuation")


@dataclass(frozen=True)
class Subject:
    names: tuple[str, ...]  # the first is its own; the rest are other ways to ask for it
    ideas: tuple[str, ...]  # what the text encoder should find in any of them
    kind: str  # emoji, material or shape
    draw: Callable[["Canvas"], Tensor]

    def phrase(self, chance: random.Random) -> str:
        """A prompt as someone might type it."""
        name = chance.choice(self.names)
        if chance.random() < 0.3 or not name:
            return name
        before = chance.choice(["", "", "a ", "a ", "an ", "the ", "a picture of a ", "a photo of a ", "a cute "])
        ends = {
            "emoji": [" emoji", " icon"],
            "material": [" texture", " pattern", ", seamless"],
            "shape": [" background"],
        }
        text = before + name + chance.choice(["", "", ".", *ends[self.kind]])
        return chance.choice([text, text, text, text.capitalize(), text.title()])


class Canvas:
    """Pixel coordinates for a batch of pictures, and random numbers that are constant over each picture."""

    def __init__(self, count: int, side: int, device: str) -> None:
        self.count, self.side, self.device = count, side, device
        self.x = torch.arange(side, device=device).view(1, 1, 1, side) + 0.5
        self.y = self.x.mT

    def between(self, low: float, high: float) -> Tensor:
        return torch.empty(self.count, 1, 1, 1, device=self.device).uniform_(low, high)

    def crop(self) -> tuple[Tensor, Tensor]:
        """A random window on an endless surface. Periods are random real numbers, so no crop tiles."""
        return self.x + self.between(0, 1000), self.y + self.between(0, 1000)

    def colour(self, name: str) -> Tensor:
        return torch.tensor(COLOURS[name], device=self.device).view(1, 3, 1, 1)

    def ground(self, name: str) -> Tensor:
        return self.colour("black") + 0.12 if name in ("white", "yellow") else self.colour("white")


def cover(distance: Tensor) -> Tensor:
    """How much of a pixel lies inside a shape, from its signed distance in pixels."""
    return (0.5 - distance / 1.5).clamp(0, 1)


def gap(position: Tensor, period: Tensor) -> Tensor:
    """The distance to the nearest multiple of the period."""
    return ((position + period / 2) % period - period / 2).abs()


def shade(colour: Tensor, amount: Tensor | float) -> Tensor:
    """Darker, or lighter where the colour is already dark."""
    return colour + amount * (0.8 if float(colour.max()) < 0.3 else -colour)


def bricks(c: Canvas, name: str) -> Tensor:
    (x, y), height = c.crop(), c.between(19, 23.5)
    x = x + (y / height).floor() % 2 * height
    edge = torch.minimum(gap(x, 2 * height), gap(y, height))
    face = shade(c.colour(name), 0.16 * (y % height / height) + 0.14 * cover(edge - 3.2))
    return torch.lerp(face, torch.tensor(0.45 if name == "white" else 0.8, device=c.device), cover(edge - 1.4))


def planks(c: Canvas, name: str) -> Tensor:
    (x, y), height = c.crop(), c.between(28, 36)
    x = x + (y / height).floor() % 2 * 2 * height
    flow = y / height * 4 + 0.3 * torch.sin(x / height * math.pi + y / height * math.tau)
    face = shade(c.colour(name), 0.22 * (0.5 + 0.5 * torch.sin(math.tau * flow)) ** 2)
    joints = cover(torch.minimum(gap(x, 4 * height) + 0.4, gap(y, height)) - 1.4)
    return torch.lerp(face, shade(c.colour(name), 0.7), joints)


def tiles(c: Canvas, name: str) -> Tensor:
    (x, y), side = c.crop(), c.between(28, 36)
    face = shade(c.colour(name), 0.12 * (x % side + y % side) / side)
    return torch.lerp(face, c.ground(name), cover(torch.minimum(gap(x, side), gap(y, side)) - 1.5))


def checkerboard(c: Canvas, name: str) -> Tensor:
    (x, y), side = c.crop(), c.between(19, 23.5)
    across, down = (cover(gap(axis, 2 * side) - side / 2) for axis in (x, y))
    return shade(c.colour(name), 0.38 * (across + down - 2 * across * down))


def stripes(c: Canvas, name: str, across: int = 1, down: int = 0) -> Tensor:
    (x, y), period = c.crop(), c.between(28, 36)
    distance = (gap(across * x + down * y, period) - 0.33 * period) / math.hypot(across, down)
    return torch.lerp(c.ground(name), c.colour(name), cover(distance))


def zigzag(c: Canvas, name: str) -> Tensor:
    (x, y), period = c.crop(), c.between(28, 36)
    return torch.lerp(c.ground(name), c.colour(name), cover((gap(y + gap(x, period), period) - 0.34 * period) / 1.4))


def dots(c: Canvas, name: str) -> Tensor:
    (x, y), period = c.crop(), c.between(28, 36)
    distance = torch.hypot(*torch.broadcast_tensors(gap(x, period), gap(y, period))) - 0.43 * period
    return torch.lerp(c.ground(name), c.colour(name), cover(distance))


MATERIALS: dict[tuple[str, ...], Callable[[Canvas, str], Tensor]] = {
    ("brick wall", "bricks"): bricks,
    ("wood planks", "wooden planks", "planks", "wooden floor"): planks,
    ("tiles", "floor tiles"): tiles,
    ("checkerboard", "checkers", "checkered floor"): checkerboard,
    ("stripes", "vertical stripes"): stripes,
    ("horizontal stripes",): partial(stripes, across=0, down=1),
    ("diagonal stripes",): partial(stripes, across=1, down=1),
    ("zigzag", "chevrons"): zigzag,
    ("dots", "polka dots"): dots,
}
USUAL_COLOUR = {"brick wall": "red", "wood planks": "brown", "checkerboard": "white"}  # when none is named; else blue
SHAPES = ("circle", "ring", "square", "diamond", "triangle", "star")


def shape(c: Canvas, figure: str, name: str, background: str) -> Tensor:
    x, y = torch.broadcast_tensors(c.x - c.side / 2, c.y - c.side / 2)
    radius, reach = c.between(0.33, 0.38) * c.side, torch.hypot(x, y)
    if figure in ("circle", "ring"):
        distance = reach - radius if figure == "circle" else (reach - 0.8 * radius).abs() - 0.2 * radius
    elif figure in ("square", "diamond"):
        distance = (
            torch.maximum(x.abs(), y.abs()) if figure == "square" else (x.abs() + y.abs()) * 0.707
        ) - 0.8 * radius
    else:  # fold the plane into one half of one point, whose edge is a straight line
        points, lean, lift = (3, math.pi / 6, 0.2) if figure == "triangle" else (5, math.pi / 9, 0.08)
        y = y - lift * radius
        angle, reach = gap(torch.atan2(x.expand_as(y), -y), torch.tensor(math.tau / points)), torch.hypot(x, y)
        distance = reach * angle.sin() * math.cos(lean) + (reach * angle.cos() - 1.15 * radius) * math.sin(lean)
    return torch.lerp(c.colour(background), c.colour(name), cover(distance))


def emoji(font_file: Path, names_file: Path) -> list[Subject]:
    """Every emoji of one code point, less flags and signs, under its name in Unicode's emoji-test.txt."""
    font, subjects, group, subgroup = ImageFont.truetype(font_file, 109), [], "", ""
    for line in names_file.read_text("utf-8").splitlines():
        group = line if line.startswith("# group:") else group
        subgroup = line if line.startswith("# subgroup:") else subgroup
        match = re.fullmatch(r"(\w+)( FE0F)? +; fully-qualified +# \S+ E[\d.]+ (.+)", line)
        if not match or SKIPPED.search(group + subgroup) or re.search("o’clock|-thirty", line):
            continue
        image = Image.new("RGB", (144, 144), "white")
        ImageDraw.Draw(image).text((4, 8), chr(int(match[1], 16)), font=font, embedded_color=True)
        pixels = torch.from_numpy(np.array(image.resize((SIDE, SIDE), Image.Resampling.LANCZOS))).permute(2, 0, 1) / 255
        if pixels.min() < 1:
            name = match[3].lower().replace("’", "'")
            subjects.append(Subject((name,), (f"emoji {name}",), "emoji", partial(_still, pixels)))
    return subjects


def _still(pixels: Tensor, c: Canvas) -> Tensor:
    return pixels.to(c.device).expand(c.count, -1, -1, -1)


def procedural() -> list[Subject]:
    subjects = []
    for colour in COLOURS:
        spellings = (colour, "gray") if colour == "grey" else (colour,)
        for words, draw in MATERIALS.items():
            names = [f"{spelling} {word}" for spelling in spellings for word in words]
            names += words if colour == USUAL_COLOUR.get(words[0], "blue") else ()
            subjects.append(Subject(tuple(names), (colour, words[0]), "material", partial(_material, draw, colour)))
        for background in sorted(COLOURS.keys() - {colour}):
            for figure in SHAPES:
                names = [f"{spelling} {figure} on {background}" for spelling in spellings]
                paint = partial(shape, figure=figure, name=colour, background=background)
                subjects.append(Subject(tuple(names), (colour, figure, f"on {background}"), "shape", paint))
    return subjects


def _material(draw: Callable[[Canvas, str], Tensor], colour: str, c: Canvas) -> Tensor:
    return draw(c, colour).expand(-1, 3, c.side, c.side)
