"""Stream the rows of a batch file: text, a table or JSON Lines."""

import csv
import io
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from iris_cli.errors import IrisError, UsageError, first_line
from iris_cli.jobs.batch import cells, guess, lock
from iris_cli.jobs.batch.guess import Header
from iris_cli.jobs.batch.source import Row, UnknownColumnsError
from iris_cli.jobs.executor import Place
from iris_cli.settings import plain

MAX_LINE = 1 << 20  # characters
TITLE_LINES = 50  # how far down a table's header may be


class BatchFile:
    def __init__(self, name: str, copy: IO[bytes], skipped: Sequence[str] = ()) -> None:
        """`skipped` are lists of the columns to ignore."""
        self.skipped = {plain(name) for names in skipped for name in names.split(",")}
        self.suffix, self.folder = Path(name).suffix.lower(), Path(name).parent
        self.name = "standard input" if name == "-" else name
        copy.seek(0)
        encoding = json.detect_encoding(copy.read(4))  # UTF-8, or what a byte-order mark says
        self.text = io.TextIOWrapper(copy, encoding, errors="surrogateescape")

    def fault(self, line: int, message: object) -> IrisError:
        return Place(line).fault(UsageError(str(message)), self.name)

    def rows(self) -> Iterator[Row]:
        if self.suffix in (".xlsx", ".xls", ".ods", ".docx", ".rtf"):
            raise self.fault(1, "this is an office document; save it as CSV or plain text")
        lines = self._lines()
        head = list(islice(lines, TITLE_LINES))
        filled = [(number, line.strip()) for number, line in enumerate(head, 1) if not cells.is_comment(line)]
        as_json = self.suffix in (".jsonl", ".ndjson", ".json")
        header = None if as_json or any(line.startswith("{") for _, line in filled[:1]) else guess.find_header(head)
        # A spreadsheet saves tables as .txt too, and a pipe has no name. There the header has to show a table.
        if self.suffix in (".csv", ".tsv") or (header and guess.is_header(head[header.line - 1])):
            if header is None:
                raise self.fault(1, "no header row has a `prompt` column; add one, or name a plain list .txt")
            if line := guess.title_like_data(header, head):
                raise self.fault(
                    line,
                    f"this row is above the header (line {header.line}); move that up, or start a title with `# `",
                )
            return self._table(header, chain(head[header.line :], lines))
        if not as_json and guess.is_bare_table([line for _, line in filled]):
            raise self.fault(filled[0][0], "this is a table, but no header row has a `prompt` column; add one")
        read, numbered = _json_row if as_json else _text_row, enumerate(chain(head, lines), 1)
        filled_lines = ((number, line.strip()) for number, line in numbered if not cells.is_comment(line))
        return (Row(number, partial(read, line, self.skipped)) for number, line in filled_lines)

    def _lines(self) -> Iterator[str]:
        self.text.seek(0)
        number = 1
        try:
            while line := self.text.readline(MAX_LINE + 1):
                if len(line) > MAX_LINE:
                    raise self.fault(number, f"the line is over {MAX_LINE:,} characters; is this the right file?")
                if "\0" in line:
                    raise self.fault(number, "the line holds a NUL byte, so it isn't text; save the file as UTF-8")
                line.encode()
                yield line.lstrip("\ufeff")  # files joined end to end keep their marks
                number += 1
        except UnicodeError as error:
            raise self.fault(
                number, 'this is not UTF-8 text; save the file as UTF-8 (in Excel, "CSV UTF-8")'
            ) from error

    def _table(self, header: Header, lines: Iterator[str]) -> Iterator[Row]:
        try:
            cells.check_names(name for name in header.names if name and not cells.is_skipped(name, self.skipped))
        except UnknownColumnsError as error:
            raise self.fault(header.line, error) from None
        line = header.line + 1  # where the next row begins
        mended = (
            _requoted(text, header.separator) if number == line else text for number, text in enumerate(lines, line)
        )
        reader = csv.reader(mended, delimiter=header.separator, skipinitialspace=True, strict=True)
        try:
            for values in reader:
                filled = [value for value in values if value.strip()]
                comment = len(filled) == 1 and cells.is_comment(filled[0])
                comment |= all(re.fullmatch(r"\s*:?-{3,}:?\s*", value) for value in filled)  # a Markdown table's rule
                if filled and not comment and [value.strip() for value in values] != header.names:
                    yield Row(line, partial(_table_row, header.names, values, self.skipped))
                line = header.line + 1 + reader.line_num
        except csv.Error as error:
            raise self.fault(line, f'{error}; close the quotes, and write a quote inside them as ""') from error


@contextmanager
def open_batch(name: str, skipped: Sequence[str] = ()) -> Iterator[BatchFile]:
    """It reads from a private copy, so that a pipe can be read twice and editing the file mid-run is harmless."""
    with tempfile.TemporaryFile() as copy:
        try:
            with nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb") as source:
                shutil.copyfileobj(source, copy)
        except OSError as error:
            raise IrisError(f"can't read the batch file {name} ({first_line(error)}); check the path") from error
        yield BatchFile(name, copy, skipped)


def _requoted(line: str, separator: str) -> str:
    """A cell that only begins with a quoted word, as in `"OPEN" on a sign`, is text. This quotes it as CSV would."""
    if '"' not in line:
        return line
    end, other = rf"(?=[{separator}\n]|$)", rf'[^"{separator}\n]'
    cell = re.compile(rf' *+(?:("(?:[^"]|"")*+") *{end}|((?:"{other}*"{other}*)+){end}|(?!")[^{separator}\n]*)')
    done, at = [], 0
    while at <= len(line) and (found := cell.match(line, at)):
        loose = found[2] and '"' + found[2].replace('"', '""') + '"'
        done.append((found[1] or loose or found[0]) + line[found.end() : found.end() + 1])
        at = found.end() + 1
    return "".join(done) + line[at:]


def _text_row(line: str, skipped: Collection[str]) -> cells.Flags:
    if line.startswith("--") and "--prompt" in line.split():
        return cells.read_a1111(line)
    if guess.is_json_row(line):
        return _json_row(line, skipped)
    guess.check_literal(line)
    return {"prompt": line}


def _json_row(line: str, skipped: Collection[str]) -> cells.Flags:
    guess.check_whole_json(line)
    try:
        row: Any = json.loads(line, object_pairs_hook=_Object)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "too long or too deep")
        raise UsageError(f"this is not JSON ({reason}); write one whole object on each line") from error
    if not isinstance(row, _Object):
        raise UsageError('this is not a JSON object; write each line as {"prompt": "..."}')
    settings, made = lock.split(row.pairs)
    flags = cells.read_flags(settings, skipped, exact=lock.is_complete(settings))
    return flags | ({"made": made or {}} if lock.is_complete(settings) else {})


class _Object(dict[str, Any]):
    """A JSON object that keeps a key which comes twice."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def _table_row(names: list[str], values: list[str], skipped: Collection[str]) -> cells.Flags:
    if guess.is_totals(values):
        raise UsageError("this is a spreadsheet's row of totals; delete it, or if it is a prompt, add a word to it")
    for column, value in enumerate(values):
        row_number = column == 0 and value.strip().isdecimal()  # as pandas and R write them
        if value.strip() and not row_number and (column >= len(names) or not names[column]):
            raise UsageError(f"cell {column + 1} has no column name; put a prompt that holds the separator in quotes")
    return cells.read_flags(((name, value) for name, value in zip(names, values, strict=False) if name), skipped)
