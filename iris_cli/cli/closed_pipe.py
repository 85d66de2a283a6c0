"""End a command quietly when whatever read its output has gone."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

CLOSED_PIPE = 141  # as a shell reports a program that SIGPIPE ended


@contextmanager
def ending_at_a_closed_pipe() -> Iterator[None]:
    """Windows' C library calls a write to one an invalid argument."""
    try:
        yield
    except OSError as error:
        on_windows = sys.platform == "win32" and error.errno == errno.EINVAL and not (error.filename or error.winerror)
        if on_windows or isinstance(error, BrokenPipeError):
            raise click.exceptions.Exit(CLOSED_PIPE) from error
        raise
