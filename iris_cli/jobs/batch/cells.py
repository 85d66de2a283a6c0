"""A row's names and values, as people and spreadsheets write them, to flags and their values."""

import re
import shlex
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from iris_cli.errors import UsageError
from iris_cli.request import SCHEDULES, SWITCHES, flag

Flags = dict[str, Any]


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("text")
    return value


def whole(value: Any) -> int:
    written = str(value).strip()
    if match := re.fullmatch(r"([+-]?\d{1,30})([.,]0{1,2})?", written):
        return int(match[1])
    # 1,024 and 1.024 can only be one whole number, but 1,000 can be two.
    if re.fullmatch(r"[1-9]\d{0,2}([.,'’\s]\d{3}){1,8}", written) and not re.fullmatch(r"\d+[.,]000", written):
        return int(re.sub(r"\D", "", written))
    raise ValueError("a whole number in plain digits (in a spreadsheet, format the column as text)")


def number(value: Any) -> float:
    written = str(value).strip()
    if not re.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?\s?%?", written[:60]) or len(written) > 60:
        raise ValueError("a number")
    return float(written.rstrip("%").replace(",", ".")) / (100 if written.endswith("%") else 1)


def switch(value: Any) -> bool:
    written = str(value).strip().lower()
    if written not in ("true", "yes", "y", "on", "1", "x", "false", "no", "n", "off", "0"):
        raise ValueError("true or false")
    return written in ("true", "yes", "y", "on", "1", "x")


READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("prompt", "negative_prompt", "output", "init", "mask"), text),
    **dict.fromkeys(("width", "height", "steps", "seed", "count", "vae_tile_size"), whole),
    **dict.fromkeys(("guidance", "power_alpha", "strength"), number),
    **dict.fromkeys((*SCHEDULES, *SWITCHES, "circular"), switch),
    "input": lambda value: [text(item) for item in (value if isinstance(value, list) else [value])],
    "rng": lambda value: text(value).lower(),
}
NAMES = {name.replace("_", ""): name for name in READERS} | {"tile": "circular"}


@lru_cache(maxsize=256)
def setting(name: str) -> str | None:
    """The setting that a column's name means, whatever its letter case, dashes and spaces."""
    return NAMES.get(re.sub(r"[\s_-]", "", name).lower())


def unknown(name: str) -> UsageError:
    close = get_close_matches(name[:40].lower(), READERS, 1)
    remedy = f"did you mean {close[0]}?" if close else "start its name with # to have it ignored"
    return UsageError(f"{name[:40]!r} isn't a setting that a row can have; {remedy}")


def read_flags(cells: Iterable[tuple[str, Any]]) -> Flags:
    """Empty cells leave a setting to the command line."""
    flags: Flags = {}
    for written, value in cells:
        if written.startswith("#"):
            continue
        if (name := setting(written)) is None:
            raise unknown(written)
        if isinstance(value, str):
            value = value.strip()
        if value is None or value == "":
            continue
        try:
            value = READERS[name](value)
        except ValueError as wanted:
            raise UsageError(f"{flag(name)[2:]} is {str(value)[:40]!r}, but must be {wanted}") from None
        if name in flags and name != "input":
            raise UsageError(f"{name} is given twice; keep one")
        flags[name] = flags[name] + value if name in flags else value
    if "prompt" not in flags:
        raise UsageError("the row has no prompt; add one, or delete the row")
    return flags


# AUTOMATIC1111's options that go by another name here, and those whose one listed value changes nothing.
A1111_NAMES = {"cfg_scale": "guidance", "tiling": "circular"}
A1111_HARMLESS = {
    "sampler_name": ("euler",),
    "restore_faces": ("false",),
    "do_not_save_samples": ("false",),
    "do_not_save_grid": ("true", "false"),
}


def read_a1111(line: str) -> Flags:
    """Words split as a shell splits them. A prompt runs on to the next option; other options take one word."""
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise UsageError(f"{str(error).lower()}; put the prompt in double quotes, or leave out --prompt") from error
    options: dict[str, str] = {}
    while words:
        option, *words = words
        if not option.startswith("--") or not words:
            raise UsageError(f"{option[:40]!r} isn't an option with a value; write it as --name value")
        end = 1
        while option in ("--prompt", "--negative_prompt") and end < len(words) and not words[end].startswith("--"):
            end += 1
        options[option[2:]], words = " ".join(words[:end]), words[end:]

    counts = [options.pop(name) for name in ("batch_size", "n_iter") if name in options]
    for name, value in options.items():
        if not setting(A1111_NAMES.get(name, name)) and value.lower() not in A1111_HARMLESS.get(name, ()):
            raise UsageError(f"Iris has nothing like --{name[:40]} {value[:40]}; remove it")
    flags = read_flags(
        (A1111_NAMES.get(name, name), value) for name, value in options.items() if name not in A1111_HARMLESS
    )
    for count in counts:
        if not re.fullmatch(r"\d{1,9}", count):
            raise UsageError(f"--batch_size and --n_iter must be whole numbers, not {count[:40]!r}")
        flags["count"] = flags.get("count", 1) * int(count)
    return flags
