"""Write files so that a reader, or a crash, finds either all of one or none of it."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from iris_cli.errors import IrisError, first_line


@contextmanager
def _staged(path: Path, data: bytes, *, like: Path | None = None, durable: bool = True) -> Iterator[Path]:
    """A file beside the path that holds the data, with the owner and permissions of `like`."""
    temporary = path.with_name(f".iris-{secrets.token_hex(6)}.part")
    try:
        with temporary.open("xb") as file:
            if like:  # before the data, so that it is never open to more people than the old file was
                with suppress(OSError, AttributeError):  # only root may give a file away, and Windows has no chown
                    os.chown(temporary, -1, like.stat().st_gid)
                    os.chown(temporary, like.stat().st_uid, -1)
                with suppress(PermissionError):  # FAT and some shares have no permissions to set
                    shutil.copystat(like, temporary)
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        yield temporary
    except OSError as error:
        raise IrisError(f"can't write {path} ({first_line(error)}); choose another place with -o") from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def check_writable(path: Path) -> None:
    with _staged(path, b"", durable=False), suppress(FileNotFoundError):
        path.lstat()  # fails for a name that is too long


def write_over(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Unless it is told otherwise, the new bytes are on the disk before the old ones go."""
    target = Path(os.path.realpath(path)) if path.is_symlink() else path
    with _staged(target, data, like=target if target.exists() else None, durable=durable) as temporary:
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
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            return False
        temporary.replace(path)
    return True


def identity(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    """The same for all names and links of one file. None if there is no such file."""
    try:
        stat = Path(path).stat()
    except (OSError, ValueError):
        return None
    return stat.st_dev, stat.st_ino
