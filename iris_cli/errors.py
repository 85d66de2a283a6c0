"""The errors that Iris raises for causes a user can mend."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

# Programs rely on these. docs/scripting.md says what each means.
Code = Literal[
    "usage",
    "not_found",
    "bad_file",
    "exists",
    "write_failed",
    "out_of_memory",
    "not_finite",
    "strict",
    "connection",
    "interrupted",
    "failed",
]
_commands: list[object] = []  # those that are running, in any thread


class IrisError(Exception):
    """One line that names the cause and the remedy. It is written with flags, and a Python program sees keywords."""

    code: Code = "failed"

    def __init__(self, message: str = "", code: Code | None = None) -> None:
        super().__init__(message)
        self.code = code or self.code
        self.row: dict[str, Any] = {}  # the line and id of the row that it concerns

    def __str__(self) -> str:
        if _commands:
            return str(self.args[0])
        from iris_cli.keywords import reword

        return reword(str(self.args[0]))


class UsageError(IrisError):
    """A setting that is out of range or contradicts another. The command exits with status 2."""

    code: Code = "usage"


class FatalError(IrisError):
    """A fault that every later image would meet too, so it ends a batch."""


@contextmanager
def naming_flags() -> Iterator[None]:
    """Errors are for the user of a command."""
    _commands.append(None)
    try:
        yield
    finally:
        _commands.pop()


def code_of(error: BaseException) -> Code:
    if isinstance(error, IrisError):
        missing = error.code in ("failed", "bad_file") and isinstance(error.__cause__, FileNotFoundError)
        return "not_found" if missing else error.code
    if isinstance(error, ConnectionError):
        return "connection"
    return "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"


def first_line(error: BaseException) -> str:
    """A library's error, cut to fit inside one of our messages."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
