"""Read one line of the shell: a prompt with its size and references, or a command with its argument."""

import os
import re
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any, NamedTuple

from iris_cli.errors import UsageError
from iris_cli.jobs.batch import cells
from iris_cli.request import MAX_INPUTS, MAX_PROMPT, MIN_SIDE, RANGES, check_range

MAX_EXPLORE = 100
SIZE = re.compile(r"(\d{1,9})[xX×](\d{1,9})", re.ASCII)
REFERENCE = re.compile(r"\$(\d{0,9})\s*", re.ASCII)
Size = tuple[int, int]


class Draw(NamedTuple):
    prompt: str
    size: Size | None = None
    references: tuple[int | None, ...] = ()  # counted from 1; None is the latest image
    copies: int = 1


class Command(NamedTuple):
    name: str
    value: Any = None  # None where there is no argument


def _ranged(read: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def checked(text: str) -> float:
        try:
            if low <= (value := read(text)) <= high:
                return value
        except ValueError:
            pass
        raise ValueError(f"a {'whole ' * isinstance(low, int)}number from {low} to {high}")

    return checked


def _size(text: str) -> Size:
    if not (match := SIZE.fullmatch(text)):
        raise ValueError("a size such as 512x512")
    for name, side in zip(("width", "height"), match.groups(), strict=True):
        check_range(name, int(side), *RANGES[name])
    return int(match[1]), int(match[2])


def _path(text: str) -> str:
    if "\0" in text:
        raise ValueError("a file name")
    # A terminal pastes a dropped file's name in quotes, or with backslashes.
    if len(text) > 2 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    elif os.sep == "/":
        text = re.sub(r"\\(\W)", r"\1", text)
    return os.path.expanduser(text)  # noqa: PTH111, as Path would drop a folder's last /


def _explore(text: str) -> Draw:
    count, *rest = text.split(maxsplit=1)
    if not (count.isascii() and count.isdigit() and len(count) < 9 and 1 <= int(count) <= MAX_EXPLORE and rest):
        raise ValueError(f"a count from 1 to {MAX_EXPLORE} and a prompt")
    return _draw(rest[0])._replace(copies=int(count))


class Syntax(NamedTuple):
    argument: str  # in brackets if it may be left out
    read: Callable[[str], Any] | None
    about: str


COMMANDS = {
    "seed": Syntax("[N]", _ranged(cells.whole, *RANGES["seed"]), "fix the seed; -1 is random"),
    "size": Syntax("[WxH]", _size, "set the size of new images; an edit keeps its first image's"),
    "steps": Syntax("[N]", _ranged(cells.whole, 0, RANGES["steps"][1]), "set the steps; 0 is the model's"),
    "guidance": Syntax("[G]", _ranged(cells.number, *RANGES["guidance"]), "set the guidance; 0 is the model's"),
    "linear": Syntax("", None, "switch the schedule of even steps on or off"),
    "power": Syntax("[A]", _ranged(cells.number, *RANGES["power_alpha"]), "likewise 1 - (i/n)^A; with A it goes on"),
    "sigmoid": Syntax("", None, "likewise FLUX.2's schedule"),
    "flowmatch": Syntax("", None, "likewise a fixed shift of 3"),
    "explore": Syntax("N PROMPT", _explore, "make N images, each with the next seed"),
    "save": Syntax("[PATH]", _path, "copy the latest image to a file or folder, or to a new name here"),
    "load": Syntax("FILE", _path, "make a picture the latest image, to edit it"),
    "show": Syntax("", None, "switch pictures in the terminal on or off"),
    "show-steps": Syntax("", None, "likewise a picture after every step"),
    "zoom": Syntax("[N]", _ranged(cells.whole, 1, 16), "magnify what is shown"),
    "help": Syntax("", None, "print this"),
    "quit": Syntax("", None, "leave; so does Ctrl-D, while Ctrl-C cancels only the image"),
}
ALIASES = {"exit": "quit", "showsteps": "show-steps"}
HELP = "\n".join(
    f"  {usage:<20}{about}"
    for usage, about in (
        ("PROMPT", "make an image; each gets a number, from 1"),
        ("512x512 PROMPT", "at this size, which may come last instead"),
        ("$ PROMPT", "edit the latest image"),
        ("$1 $3 PROMPT", "edit or combine those images"),
        *((f"!{name} {syntax.argument}", syntax.about) for name, syntax in COMMANDS.items()),
    )
)


def parse(line: str) -> Draw | Command | None:
    if len(line) > MAX_PROMPT:
        raise UsageError(f"the line is over {MAX_PROMPT:,} characters; shorten it")
    if not (line := line.strip()):
        return None
    if line.startswith("!"):
        return _command(*line[1:].split(maxsplit=1))
    return Command("size", size) if (size := _inline_size(line)) else _draw(line)


def _command(written: str = "", text: str = "") -> Draw | Command:
    name = ALIASES.get(written.lower(), written.lower())
    if name not in COMMANDS:
        close = get_close_matches(name[:40], COMMANDS, 1)
        raise UsageError(
            f"there is no command !{written[:40]}; " + (f"did you mean !{close[0]}?" if close else "see !help")
        )
    argument, read, _ = COMMANDS[name]
    if not text:
        if argument and not argument.startswith("["):
            raise UsageError(f"!{name} needs more; write !{name} {argument}")
        return Command(name)
    if read is None:
        raise UsageError(f"!{name} takes no argument; write it alone")
    try:
        value = read(text)
    except ValueError as wanted:
        raise UsageError(f"!{name} takes {wanted}, not {text[:40]!r}") from None
    return value if isinstance(value, Draw) else Command(name, value)


def _inline_size(word: str) -> Size | None:
    """Less than the smallest image is part of a prompt: a 4x4 truck, a 16x16 sprite."""
    match = SIZE.fullmatch(word)
    return _size(word) if match and min(map(int, match.groups())) >= MIN_SIDE else None


def _draw(text: str) -> Draw:
    size, references = None, []
    while text:
        if match := REFERENCE.match(text):
            references.append(int(match[1]) if match[1] else None)
            text = text[match.end() :].lstrip()
        elif size is None and (size := _inline_size(first := text.split(maxsplit=1)[0])):
            text = text.removeprefix(first).lstrip()
        else:
            break
        if len(references) > MAX_INPUTS:
            raise UsageError(f"a prompt can refer to at most {MAX_INPUTS} images; leave some out")
    if not text:
        raise UsageError("the prompt is missing; write what to draw after the size or the images")
    if size is None and (size := _inline_size(last := text.rsplit(maxsplit=1)[-1])):
        text = text.removesuffix(last).rstrip()
    return Draw(text, size, tuple(references))
