"""How a setting is declared: as a dataclass field with a kind, a help text and a group.

The flag, the batch column, the HTTP field, the shell's command and the image's record all follow from that field.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from iris_cli.errors import UsageError
from iris_cli.files import expand_home


class Kind:
    """The values that a setting takes. This one takes any text."""

    metavar, wanted = "TEXT", "text"
    repeatable = False  # each use of the flag adds to a list

    def parse(self, text: str) -> Any:
        """The value that the text spells, or a ValueError."""
        return text

    def convert(self, value: Any) -> Any:
        """A Python caller's value in its usual form: NumPy's numbers and arrays become Python's."""
        return value.tolist() if hasattr(value, "tolist") else value

    def accepts(self, value: object) -> bool:
        return isinstance(value, str)


class Text(Kind):
    def __init__(self, metavar: str = "TEXT", longest: int = 10_000) -> None:
        self.metavar, self.longest, self.wanted = metavar, longest, f"text of at most {longest:,} characters"

    def accepts(self, value: object) -> bool:
        return isinstance(value, str) and len(value) <= self.longest


class Whole(Kind):
    metavar = "N"

    def __init__(self, low: int, high: int) -> None:
        self.low, self.high, self.wanted = low, high, f"a whole number from {low} to {high}"

    def parse(self, text: str) -> int:
        return int(text)

    def accepts(self, value: object) -> bool:
        return type(value) is int and self.low <= value <= self.high


class Number(Kind):
    def __init__(self, low: float, high: float, metavar: str = "X") -> None:
        self.low, self.high, self.metavar, self.wanted = low, high, metavar, f"a number from {low:g} to {high:g}"

    def parse(self, text: str) -> float:
        return float(text)

    def accepts(self, value: object) -> bool:
        return isinstance(value, int | float) and not isinstance(value, bool) and self.low <= value <= self.high


class Switch(Kind):
    wanted = "true or false"
    ON, OFF = ("true", "yes", "y", "on", "1", "x"), ("false", "no", "n", "off", "0")

    def parse(self, text: str) -> bool:
        return (self.ON + self.OFF).index(text.strip().lower()) < len(self.ON)

    def accepts(self, value: object) -> bool:
        return isinstance(value, bool)


class Choice(Kind):
    def __init__(self, *names: str, aliases: Mapping[str, str] | None = None) -> None:
        self.names, self.metavar, self.wanted = names, "NAME", f"one of {', '.join(names)}"
        self.spellings = {plain(name): name for name in names} | dict(aliases or {})

    def parse(self, text: str) -> str:
        return self.spellings.get(plain(text), text)

    def accepts(self, value: object) -> bool:
        return isinstance(value, str) and value in self.names


class Duration(Kind):
    """In seconds."""

    metavar, wanted = "DURATION", "a time with its unit, such as 90s, 10m or 1h30m, of at most 7 days, or 0"
    PART = r"(\d+(?:\.\d+)?) *(h|m|s)(?:ours?|rs?|in(?:ute)?s?|ec(?:ond)?s?)? *"

    def parse(self, text: str) -> float:
        if (text := text.strip().lower()) in ("0", "off"):
            return 0
        if not re.fullmatch(f"(?:{self.PART})+", text):
            raise ValueError
        return sum(float(number) * {"h": 3600, "m": 60, "s": 1}[unit] for number, unit in re.findall(self.PART, text))

    def accepts(self, value: object) -> bool:
        return Number(0, 7 * 86400).accepts(value)


class Texts(Text):
    repeatable = True

    def convert(self, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    def accepts(self, value: object) -> bool:
        return isinstance(value, list | tuple) and all(map(super().accepts, value))


class Levels(Kind):
    metavar, wanted = "A,B,...", "up to 256 noise levels that fall from at most 1 towards 0, such as 1,0.75,0.4"

    def parse(self, text: str) -> tuple[float, ...]:
        return tuple(map(float, re.split(r"[,;\s]+", text.strip(" [](),"))))

    def accepts(self, value: object) -> bool:
        if not (isinstance(value, list | tuple) and all(map(Number(0, 1).accepts, value))):
            return False
        return 0 < sum(map(bool, value)) <= 256 and all(high > low for high, low in pairwise(value))


class File(Kind):
    """A path, or something that stands for a file. Whoever reads it checks it."""

    wanted = "a file's name"

    def __init__(self, metavar: str = "FILE") -> None:
        self.metavar = metavar

    def convert(self, value: Any) -> Any:
        if isinstance(value, Path) and value.parts[:1] == ("~",):
            return value.expanduser()
        return expand_home(value) if isinstance(value, str) else value

    def accepts(self, value: object) -> bool:
        return not isinstance(value, int | float | list | tuple)


class Files(File):
    repeatable = True

    def __init__(self, metavar: str, most: int) -> None:
        self.metavar, self.most, self.wanted = metavar, most, f"a list of at most {most} files"

    def convert(self, value: Any) -> Any:
        return type(value)(map(File().convert, value)) if type(value) in (list, tuple) else value

    def accepts(self, value: object) -> bool:
        return isinstance(value, list | tuple) and len(value) <= self.most and all(map(File().accepts, value))


class Names(Kind):
    """Names or paths of files that are the model's to find. Unlike input files, they never travel with a request."""

    repeatable = True

    def __init__(self, metavar: str, most: int) -> None:
        self.metavar, self.most, self.wanted = metavar, most, f"a list of at most {most} names, each as {metavar}"

    def convert(self, value: Any) -> Any:
        names = [value] if isinstance(value, str | os.PathLike) else value
        if not isinstance(names, list | tuple):
            return value
        return tuple(os.fspath(each) if isinstance(each, os.PathLike) else each for each in names)

    def accepts(self, value: object) -> bool:
        if not isinstance(value, list | tuple) or len(value) > self.most:
            return False
        return all(isinstance(each, str) and 0 < len(each) < 4096 and "\0" not in each for each in value)


@dataclass(frozen=True)
class Setting:
    kind: Kind
    group: str | None  # its title in --help; None hides it
    help: str  # "{}" stands for the range or the choices, and a default that Iris works out ends it in brackets
    flags: tuple[str, ...] | None = None  # by default the long form of its name
    replaces: tuple[str, ...] = ()  # inherited settings that no longer hold once this one is given
    recorded: bool = True

    def check(self, name: str, value: object, given: object = None) -> None:
        """`given` is what the value was made from."""
        if not self.kind.accepts(value):
            given = value if given is None else given
            shown = repr(given[:40]) if isinstance(given, str) else " ".join(repr(given)[:40].split())
            raise UsageError(f"{self.flag(name)} must be {self.kind.wanted}, not {shown}")

    def read(self, name: str, value: object) -> Any:
        """The checked value of some text, or of a JSON value. JSON has one type for 7 and 7.0."""
        given = value
        try:
            if isinstance(value, str):
                value = self.kind.parse(value)
            elif isinstance(self.kind, Whole) and isinstance(value, float) and value == int(value) < 2**53:
                value = int(value)
        except (ValueError, OverflowError):
            pass
        self.check(name, value := self.kind.convert(value), given)
        return value

    def flag(self, name: str) -> str:
        return next((each for each in self.flags or () if each.startswith("--")), flag(name))


def setting(
    default: Any, kind: Kind, group: str | None, about: str, *flags: str, kw_only: bool = True, **more: Any
) -> Any:
    """A dataclass field that declares a setting."""
    more.setdefault("flags", flags or None)
    declaration = Setting(kind, group, about, **more)
    return field(default=default, kw_only=kw_only, metadata={"setting": declaration})


@cache
def declared(cls: type) -> dict[str, Setting]:
    return {each.name: each.metadata["setting"] for each in fields(cls) if "setting" in each.metadata}


@cache
def _defaults(cls: type) -> dict[str, Any]:
    return {name: getattr(cls, name) for name in declared(cls)}


def check_all(values: object, but: tuple[str, ...] = ()) -> None:
    """Convert and check each setting of a dataclass that isn't at its default."""
    cls: type = type(values)
    held, defaults = vars(values), _defaults(cls)
    for name, each in declared(cls).items():
        if (given := held[name]) is not defaults[name]:
            held[name] = value = each.kind.convert(given)
            if name not in but:
                each.check(name, value, given)


def take(cls: type, flags: dict[str, Any]) -> dict[str, Any]:
    """Remove that class's settings from the flags, and return them."""
    return {name: flags.pop(name) for name in declared(cls) if name in flags}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def plain(name: str) -> str:
    """A name without the letter case, dashes and spaces that people vary."""
    return re.sub(r"[\s_-]", "", name).lower()
