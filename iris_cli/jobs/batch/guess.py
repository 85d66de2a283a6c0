"""Tell prompts from text that is plainly something else: a table, JSON, or another tool's settings."""

import csv
import json
import re
from collections.abc import Sequence
from difflib import get_close_matches
from typing import NamedTuple

from iris_cli.errors import UsageError
from iris_cli.jobs.batch import cells
from iris_cli.settings import plain

ONE_COLUMN = "\x1f"  # a separator that never occurs, so that commas in a lone column are text
SEPARATORS = (",", ";", "\t", "|")
PROMPT_NAMES = ("prompt", "prompts", "text", "caption", "positive", "positiveprompt")
# Keys of the structured prompts that FLUX models read. Such JSON is a prompt, not a row.
SCENE_KEYS = {
    "scene",
    "subject",
    "subjects",
    "style",
    "composition",
    "lighting",
    "camera",
    "background",
    "mood",
    "colorpalette",
}
# The options of Midjourney, kohya's sample prompts and AUTOMATIC1111 that aren't also Iris's.
OTHER_OPTIONS = re.compile(
    r"ar|aspect|version|niji|quality|styl(e|ize)|raw|chaos|no|iw|[sc]ref|weird|[vqscwhdln]|ni|ss"
    r"|cfg(scale)?|neg(ative)?|samplername|model|lora"
)
OPTION = re.compile(r"(?:^|\s)((?:--|—(?=ar |v \d))([A-Za-z][\w-]*)|-[WHSsg](?= \d))")
SETTING_LINE = re.compile(
    r"(-\s+)?[\"']?((negative[ _-]?)?prompt[\"']?\s*[:=]"
    r"|(steps|seed|cfg[ _]?(scale)?|guidance|width|height|size)[\"']?\s*[:=]\s*-?\d)"
    r"|(\./)?(iris|sd|sd-cli)( generate)? -|-p |<\?xml",
    re.IGNORECASE,
)
TOTAL = re.compile(r"((grand |sub-?)?totals?|sum):?", re.IGNORECASE)
LITERAL = 'to draw it as it is, write the line as {"prompt": "..."}'


class Header(NamedTuple):
    line: int  # counted from 1
    separator: str
    names: list[str]


def split(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line[:4096]], delimiter=separator, skipinitialspace=True), [])]


def find_header(lines: Sequence[str]) -> Header | None:
    """The first line that has a `prompt` column."""
    for number, line in enumerate(lines, 1):
        for separator in (ONE_COLUMN, *SEPARATORS):
            if "prompt" in map(cells.setting, names := split(line, separator)) and (
                separator != ONE_COLUMN or "\t" not in line
            ):
                return Header(number, separator, names)
    return None


def is_header(line: str) -> bool:
    """Whether a line among prompts is a header, even a misspelt one. But `mask, gold, tile` is a prompt."""
    if plain(line.strip().strip('"')) == "prompt":
        return True
    for separator in SEPARATORS:
        names = [plain(name) for name in split(line, separator) if name] if separator in line else []
        if 1 < len(names) < 40 and all(len(name) < 30 for name in names):
            known = sum(bool(cells.setting(name)) for name in names)
            near = [name for name in names if not cells.setting(name) and get_close_matches(name, PROMPT_NAMES, 1, 0.8)]
            if ("prompt" in names and (known > 1 or f"{separator} " not in line or len(names) == 2)) or (
                near and known
            ):
                return True
    return False


def is_bare_table(lines: Sequence[str]) -> bool:
    """Whether they all have the same cells, with no space after the separator and a column of numbers."""
    for separator in SEPARATORS:
        rows = [split(line, separator) for line in lines if separator in line]
        if len(rows) == len(lines) > 1 and len(set(map(len, rows))) == 1 and len(rows[0]) > 1:
            tight = all(
                re.search(rf"\D{re.escape(separator)}-?\d|^\d+{re.escape(separator)}\S", line) for line in lines[1:]
            )
            if tight and any(
                all(re.fullmatch(r"-?[\d.]+", cell) for cell in column[1:]) for column in zip(*rows, strict=True)
            ):
                return True
    return False


def foreign_option(prompt: str) -> str | None:
    """The first word that is an option of Iris's or of another generator's. A lone `--` or `--flag` may be prose."""
    for match in OPTION.finditer(prompt) if "-" in prompt or "—" in prompt else ():
        if not match[2] or cells.setting(match[2]) or OTHER_OPTIONS.fullmatch(plain(match[2])):
            return match[1]
    return None


def is_json_row(line: str) -> bool:
    if not re.match(r"\{\s*[\"']", line):
        return False
    try:
        keys = {plain(key) for key in json.loads(line)}
    except (ValueError, RecursionError):
        return True
    return not keys & SCENE_KEYS or any(cells.setting(key) or key in PROMPT_NAMES for key in keys)


def check_whole_json(line: str) -> None:
    """Refuse a line of a JSON array, or of an object that is spread over several lines."""
    if re.fullmatch(r"[\[\]{}],?|\[\s*[{\[].*|\[\s*\".*[\",\]]|\"[^\"]*\",", line):
        raise UsageError(
            "this is part of a JSON array or object; write one whole object on each line (jq -c '.[]' does)"
        )


def check_literal(line: str) -> None:
    """Refuse a line of a text file that nobody would want drawn."""
    check_whole_json(line)
    if is_header(line):
        raise UsageError("this is a table's header; put it first, with a `prompt` column, and name the file .csv")
    if re.search(r"\S\t+\S", line):
        raise UsageError("tabs make this a table's row; add a header with a `prompt` column")
    if SETTING_LINE.match(line):
        raise UsageError(f"this is another tool's setting; put settings in a CSV's columns, or {LITERAL}")
    if option := foreign_option(line):
        raise UsageError(f"{option} would be drawn as text; start the line with --prompt to have it read, or {LITERAL}")


def is_totals(values: Sequence[str]) -> bool:
    """Whether a table's row is the one that a spreadsheet adds below its columns: a label, and then only numbers."""
    label, *sums = [value.strip() for value in values if value.strip()]
    return bool(sums and TOTAL.fullmatch(label)) and all(re.fullmatch(r"[-+\d.,'’\s]+", each) for each in sums)


def title_like_data(header: Header, head: Sequence[str]) -> int | None:
    """The line of a row above the header, as after sorting a whole sheet. A title is one cell, or is set apart."""
    column = list(map(cells.setting, header.names)).index("prompt")
    rows = [[] if cells.is_comment(line) else split(line, header.separator) for line in head]
    prompts = [row[column].casefold() if column < len(row) else "" for row in rows]
    above = [at for at in range(header.line - 1) if any(rows[at]) and not head[at].lower().startswith("sep=")]
    for at in above:
        if prompts[at] and sum(map(bool, rows[at])) > 1 and (header.line - 2 in above or _is_row(header, rows[at])):
            return at + 1
    lone = [at for at in above if prompts[at]]
    if header.line - 2 not in lone:
        return None
    order = [prompt for prompt in prompts[lone[0] :] if prompt]
    is_sorted = sorted(order) in (order, order[::-1])
    return lone[0] + 1 if len(lone) > 1 or is_sorted or not head[lone[0]].lstrip('"')[:1].isupper() else None


def _is_row(header: Header, values: list[str]) -> bool:
    try:
        cells.read_flags((name, value) for name, value in zip(header.names, values, strict=False) if name)
    except UsageError:
        return False
    return True
