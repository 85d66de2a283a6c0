"""Where a run's rows come from: a batch file, or the command line's one prompt."""

from collections.abc import Callable, Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from iris_cli.errors import UsageError
from iris_cli.request import WRITTEN
from iris_cli.text import command_line

Flags = dict[str, Any]


class Row(NamedTuple):
    line: int | None
    flags: Callable[[], Flags]  # raises UsageError if the row is faulty


class RowSource(Protocol):
    name: str
    folder: Path  # that its paths are relative to

    def rows(self) -> Iterator[Row]: ...


class CommandLine:
    """One row, which leaves every setting to the flags."""

    name, folder = "the command line", Path()

    def rows(self) -> Iterator[Row]:
        yield Row(None, dict)


class UnknownColumnsError(UsageError):
    def __init__(self, names: Sequence[str]) -> None:
        self.names = names = [name[:40] for name in names]
        close = [found for name in names for found in get_close_matches(name.lower(), WRITTEN, 1, 0.7)]
        verb = "isn't a setting" if len(names) == 1 else "aren't settings"
        super().__init__(
            f"{', '.join(map(repr, names))} {verb} that a row can have; "
            + f"did you mean {', '.join(close)}? If not, " * bool(close)
            + f"pass --skip-columns {command_line([','.join(names)]).removeprefix('& ')}"
        )
