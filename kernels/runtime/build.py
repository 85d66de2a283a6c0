"""Run a compiler on first use, and keep what it builds in the cache."""

import shutil
import subprocess
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path

from iris_cli.errors import IrisError, first_line

NATIVE = Path(__file__).parents[1] / "backends" / "native"


def is_whole(target: Path) -> bool:
    """Whether the file is as `once` built it. Loading a library that was cut short would kill the process."""
    try:
        return _seal(target).read_bytes() == _checksum(target)
    except OSError:
        return False


def _seal(target: Path) -> Path:
    return target.with_suffix(".crc32")


def _checksum(path: Path) -> bytes:
    return b"%08x" % zlib.crc32(path.read_bytes())


def once(target: Path, build: Callable[[Path], Path]) -> None:
    """Have `build` make a file in a scratch folder, and move it to `target`, whose folder is its own.

    The lock spares a second process the work. The rename means that a killed build leaves no target.
    """
    from filelock import FileLock

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.parent / "lock"):
            if is_whole(target):
                return
            for abandoned in target.parent.glob("build-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            with tempfile.TemporaryDirectory(prefix="build-", dir=target.parent, ignore_cleanup_errors=True) as folder:
                built = build(Path(folder))
                _seal(target).write_bytes(_checksum(built))
                built.replace(target)
    except OSError as error:
        raise IrisError(
            f"can't build kernels in {target.parent} ({first_line(error)}); set IRIS_CACHE to a writable folder"
        ) from error


def run(command: list[str], folder: Path, what: str) -> None:
    """Run a compiler in the scratch folder of `once`. If it fails, its output is kept beside that folder."""
    done = subprocess.run(command, capture_output=True, cwd=folder)
    if done.returncode:
        log = folder.parent / "build.log"
        log.write_bytes(done.stdout + done.stderr)
        raise IrisError(f"{command[0]} failed to build the {what} kernels; its output is in {log}")
