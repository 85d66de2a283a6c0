"""The file by which commands find the warm process. Only its user can read it, and so learn the key."""

import json
import os
import socket
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from iris_cli import files
from iris_cli.cache import cache_folder
from iris_cli.errors import IrisError
from iris_cli.events import Callback, Notice
from iris_cli.text import slug

if TYPE_CHECKING:
    from psutil import Process

END_SECONDS = 30  # for a killed process to give up its memory


class State(TypedDict):
    # Every version of Iris must be able to show and end another's process, so these keys stay.
    id: str  # on its command line, since a process id may be another program's by now
    pid: int
    port: int
    key: str  # which commands send it
    model: str
    device: str
    seconds: float
    # These may change with the version.
    proof: str  # which it sends back, since its port may be another program's by now
    setup: dict[str, Any]  # what it was asked to open
    chosen: dict[str, Any]  # what it chose for the settings that were left open
    replayed: dict[str, Any]  # its model and parts, as a replay of its images names them
    stamps: dict[str, list[int]]  # of its code and its model's files


def folder() -> Path:
    """Several users or machines may share a cache."""
    user = os.environ.get("USERNAME", "") if sys.platform == "win32" else os.getuid()
    return cache_folder() / f"warm-{slug(f'{user} {socket.gethostname()}')}"


def file() -> Path:
    return folder() / "state.json"


def exists() -> bool:
    return os.path.exists(file())  # noqa: PTH110, as it never raises


def read() -> State | None:
    with suppress(OSError, ValueError):
        _check_private()
        found: State = json.loads(file().read_bytes())
        if isinstance(found, dict) and found.keys() >= {"id", "pid", "port", "key", "model", "device", "seconds"}:
            return found
    return None


def write(found: State) -> None:
    files.write_over(file(), json.dumps(found).encode(), durable=False)


def is_current(found: State) -> bool:
    now = read()
    return now is not None and now["id"] == found["id"]


def remove(found: State) -> None:
    if is_current(found):
        with suppress(OSError):  # on Windows, while a command reads it; the next one clears it
            file().unlink()


def _check_private() -> None:
    if sys.platform != "win32" and ((own := folder().stat()).st_uid != os.getuid() or own.st_mode & 0o077):
        raise IrisError(f"other users can reach {folder()}; delete it, or set IRIS_CACHE to a folder of your own")


@contextmanager
def locked(on_event: Callback) -> Iterator[None]:
    """One command at a time starts or replaces the process."""
    from filelock import FileLock, Timeout

    folder().mkdir(0o700, parents=True, exist_ok=True)
    _check_private()
    lock = FileLock(folder() / "lock")
    try:
        lock.acquire(timeout=5)
    except Timeout:
        on_event(Notice("server", "waiting for another command, which is opening a model to keep warm"))
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def stamps(paths: Iterable[str]) -> dict[str, list[int]]:
    """They change when a file is written, replaced or removed, or a link is pointed at another."""

    def stamp(path: str) -> list[int]:
        try:
            found = os.stat(path)  # noqa: PTH116, as pathlib is slow
        except OSError:
            return []
        return [found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]

    return {path: stamp(path) for path in paths}


def process(found: State) -> "Process | None":
    import psutil

    with suppress(psutil.Error):
        if found["id"] in (running := psutil.Process(found["pid"])).cmdline():
            return running
    return None


def end(found: State) -> bool:
    """Whether it was running. It holds nothing that needs saving. Once this returns, its memory is free."""
    import psutil

    running = process(found)
    remove(found)  # first, so that a command at work knows not to start it again
    if running:
        deadline = time.monotonic() + END_SECONDS
        with suppress(psutil.NoSuchProcess):
            running.kill()
            # In a container nothing may reap it. Its other threads hold the memory until they have ended too.
            while (running.status() != psutil.STATUS_ZOMBIE or running.num_threads() > 1) and running.is_running():
                if time.monotonic() > deadline:
                    raise IrisError(f"the warm process {running.pid} doesn't end; its device's driver may be stuck")
                time.sleep(0.01)
    return running is not None
