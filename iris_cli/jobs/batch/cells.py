"""A row's names and values, as people and spreadsheets write them, to flags and their values."""

import os
import re
import shlex
import sys
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from typing import Any

from iris_cli.errors import UsageError
from iris_cli.jobs.batch.source import Flags as Flags
from iris_cli.jobs.batch.source import UnknownColumnsError
from iris_cli.jobs.destination import FORMAT
from iris_cli.jobs.executor import COUNT
from iris_cli.request import WRITTEN
from iris_cli.settings import File, Number, Setting, Switch, Text, Whole, plain
from iris_cli.tags import TAG, Verbatim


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


COLUMNS = WRITTEN | {
    "count": COUNT,
    "output": Setting(File(), None, "A name inside the output folder."),
    "name": Setting(Text(longest=1000), None, "A template for that name."),
    "format": Setting(FORMAT, None, "Of a name that has no suffix."),
    "size": Setting(Text(), None, "The width and the height."),
    "id": Setting(Text(longest=1000), None, "What events and seeds know the row by."),
}
NAMES = {
    plain(spelling): name
    for name, each in COLUMNS.items()
    for spelling in (name, *(each.flags or ()))
    if not re.fullmatch("-.", spelling)
}
SPREADSHEET_NUMBERS: dict[type, Callable[[str], float]] = {Whole: whole, Number: number}


@lru_cache(maxsize=256)
def setting(name: str) -> str | None:
    """The setting that a column's name means, whatever its letter case, dashes and spaces."""
    return NAMES.get(plain(name))


def is_comment(line: str) -> bool:
    """Blank, a comment, or a Markdown fence."""
    return bool(re.fullmatch(r"#?|# .*|```\w*", line.strip(), re.DOTALL))


def is_skipped(name: str, skipped: Collection[str]) -> bool:
    return name.startswith("#") or plain(name) in skipped


def check_names(names: Iterable[str]) -> None:
    if unknown := [name for name in names if not setting(name)]:
        raise UnknownColumnsError(unknown)


def read_cell(name: str, cell: object) -> Flags:
    if name == "size":
        if not (sides := re.fullmatch(r"(\d{1,9})\s*[x×*]\s*(\d{1,9})(\s*px)?", str(cell), re.IGNORECASE)):
            raise UsageError(f"size is {str(cell)[:40]!r}, but must be a width and a height, such as 1024x768")
        return {"width": _value("width", sides[1]), "height": _value("height", sides[2])}
    if name == "lora" and isinstance(cell, str) and cell.lower() == "none":
        return {"lora": ()}
    return {name: cell if name == "id" and type(cell) is int else _value(name, cell)}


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
            if not all(isinstance(each, dict) or (isinstance(each, str) and "\0" not in each) for each in names):
                raise ValueError(kind.wanted)
            for each in names:
                os.fsencode(str(each))
            cell = names if kind.repeatable else cell
            if name == "output":  # a ~ there is only a name
                return str(cell)
    except UnicodeEncodeError:
        encoding = sys.getfilesystemencoding()
        raise UsageError(f"{name} can't be a file's name in {encoding}; rename it, or use a UTF-8 locale") from None
    except ValueError as wanted:
        raise UsageError(f"{name} is {str(cell)[:40]!r}, but must be {wanted}") from None
    return COLUMNS[name].read(name, cell)


def read_flags(cells: Iterable[tuple[str, Any]], skipped: Collection[str] = (), *, exact: bool = False) -> Flags:
    """Empty cells leave a setting to the command line. `exact` values are Iris's own, and aren't tidied."""
    cells = [(written, value) for written, value in cells if not is_skipped(written, skipped)]
    check_names(written for written, _ in cells)
    flags: Flags = {}
    try:
        for written, value in sorted(cells, key=lambda cell: setting(cell[0]) != "id"):
            name, value = str(setting(written)), value.strip() if isinstance(value, str) and not exact else value
            if value is None or (value == "" and not exact):
                continue
            own_size = exact and name in ("width", "height") and type(value) is int  # the request checks it
            for each, read in ({name: value} if own_size else read_cell(name, value)).items():
                if each in flags and not COLUMNS[each].kind.repeatable:
                    raise UsageError(f"{each} is given twice; keep one")
                flags[each] = flags[each] + read if each in flags else read
        if "prompt" not in flags:
            raise UsageError("the row has no prompt; add one, or delete the row")
    except UsageError as error:
        error.row = {"id": flags["id"]} if "id" in flags else {}
        raise
    for name in ("prompt", "negative_prompt") if exact else ():
        if name in flags and not TAG.search(flags[name]):  # a tag has been added by hand
            flags[name] = Verbatim(flags[name])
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
