"""Write files so that a reader, or a crash, finds either all of one or none of it."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from iris_cli.errors import IrisError, first_line


@contextmanager
def _staged(path: Path, data: bytes) -> Iterator[Path]:
    temporary = path.with_name(f".iris-{secrets.token_hex(6)}.part")
    try:
        temporary.write_bytes(data)
        yield temporary
    except OSError as error:
        raise IrisError(f"can't write {path} ({first_line(error)}); choose another place with -o") from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def check_writable(path: Path) -> None:
    with _staged(path, b""), suppress(FileNotFoundError):
        path.lstat()  # fails for a name that is too long


def write_over(path: Path, data: bytes) -> None:
    target = Path(os.path.realpath(path)) if path.is_symlink() else path
    with _staged(target, data) as temporary:
        temporary.replace(target)


def variants(path: Path) -> Iterator[Path]:
    """cat.png, cat-2.png, cat-3.png and so on."""
    yield path
    for number in count(2):
        yield path.with_name(f"{path.stem}-{number}{path.suffix}")


def write_new(path: Path, data: bytes) -> Path:
    """Write under the first of the path's variants that is free, even with another process doing the same."""
    with _staged(path, data) as temporary:
        return next(candidate for candidate in variants(path) if _claim(temporary, candidate))


def _claim(temporary: Path, path: Path) -> bool:
    try:
        os.link(temporary, path)
    except OSError:  # taken, or a file system without links, such as exFAT
        if os.path.lexists(path):
            return False
        temporary.rename(path)
    return True
