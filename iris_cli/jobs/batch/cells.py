"""A row's names and values, as people and spreadsheets write them, to flags and their values."""

import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from iris_cli.errors import UsageError
from iris_cli.jobs.executor import COUNT
from iris_cli.request import WRITTEN
from iris_cli.settings import File, Number, Setting, Switch, Whole, plain

Flags = dict[str, Any]


def whole(written: str) -> int:
    if match := re.fullmatch(r"([+-]?\d{1,30})([.,]0{1,2})?", written):
        return int(match[1])
    # 1,024 and 1.024 can only be one whole number, but 1,000 can be two.
    if re.fullmatch(r"[1-9]\d{0,2}([.,'’\s]\d{3}){1,8}", written) and not re.fullmatch(r"\d+[.,]000", written):
        return int(re.sub(r"\D", "", written))
    raise ValueError("a whole number in plain digits (in a spreadsheet, format the column as text)")


def number(written: str) -> float:
    if not re.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?\s?%?", written[:60]) or len(written) > 60:
        raise ValueError("a number")
    return float(written.rstrip("%").replace(",", ".")) / (100 if written.endswith("%") else 1)


COLUMNS = WRITTEN | {"count": COUNT, "output": Setting(File(), None, "A name inside the output folder.")}
NAMES = {
    plain(spelling): name
    for name, each in COLUMNS.items()
    for spelling in (name, *(each.flags or ()))
    if len(spelling) > 2
}
SPREADSHEET_NUMBERS: dict[type, Callable[[str], float]] = {Whole: whole, Number: number}


@lru_cache(maxsize=256)
def setting(name: str) -> str | None:
    """The setting that a column's name means, whatever its letter case, dashes and spaces."""
    return NAMES.get(plain(name))


def is_comment(line: str) -> bool:
    """Blank, a comment, or a Markdown fence."""
    return bool(re.fullmatch(r"#?|# .*|```\w*", line.strip(), re.DOTALL))


def unknown(name: str) -> UsageError:
    close = get_close_matches(name[:40].lower(), COLUMNS, 1)
    remedy = f"did you mean {close[0]}?" if close else "start its name with # to have it ignored"
    return UsageError(f"{name[:40]!r} isn't a setting that a row can have; {remedy}")


def _value(name: str, cell: object) -> Any:
    """Only text can have a spreadsheet's decimal commas and grouped digits. A JSON number means what it says."""
    kind = COLUMNS[name].kind
    try:
        if isinstance(cell, str) and type(kind) in SPREADSHEET_NUMBERS:
            cell = SPREADSHEET_NUMBERS[type(kind)](cell)
        elif isinstance(kind, Switch) and type(cell) is int:
            cell = str(cell)
        elif isinstance(kind, File):
            names = cell if kind.repeatable and isinstance(cell, list) else [cell]
            if not all(isinstance(each, str) and "\0" not in each for each in names):
                raise ValueError(kind.wanted)
            for each in names:
                os.fsencode(str(each))
            cell = names if kind.repeatable else cell
    except UnicodeEncodeError:
        encoding = sys.getfilesystemencoding()
        raise UsageError(f"{name} can't be a file's name in {encoding}; rename it, or use a UTF-8 locale") from None
    except ValueError as wanted:
        raise UsageError(f"{name} is {str(cell)[:40]!r}, but must be {wanted}") from None
    return COLUMNS[name].read(name, cell)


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
        kind, value = COLUMNS[name].kind, _value(name, value)
        if name in flags and not kind.repeatable:
            raise UsageError(f"{name} is given twice; keep one")
        flags[name] = flags[name] + value if name in flags else value
    if "prompt" not in flags:
        raise UsageError("the row has no prompt; add one, or delete the row")
    return flags


# AUTOMATIC1111's options that go by another name here, and those whose one listed value changes nothing.
A1111_NAMES = {"cfg_scale": "guidance", "tiling": "circular", "sampler_name": "sampler"}
A1111_NAMES |= {"subseed": "variation_seed", "subseed_strength": "variation"}
A1111_HARMLESS = {
    "restore_faces": ("false",),
    "do_not_save_samples": ("false",),
    "do_not_save_grid": ("true", "false"),
}


def read_a1111(line: str) -> Flags:
    """Words split as a shell splits them. A prompt runs on to the next option; other options take one word."""
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    lexer.whitespace += "".join(filter(str.isspace, set(line)))  # a web page's no-break spaces too
    try:
        words = list(lexer)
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
        if option[2:] in options:
            raise UsageError(f"{option[:40]} is given twice; keep one")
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
