"""Start the warm process, apart from this command's folder, environment and terminal, and show its load."""

import json
import os
import secrets
import subprocess
import sys
from pathlib import Path
from typing import Any

import iris_cli
from iris_cli.cache import cache_folder
from iris_cli.errors import IrisError, UsageError
from iris_cli.events import Callback
from iris_cli.server.client import read_event
from iris_cli.server.keep_warm import environment, state

_started: list[subprocess.Popen[bytes]] = []  # Python would warn of each one that it found still running


def start(setup: dict[str, Any], seconds: float, on_event: Callback) -> state.State:
    """It returns once the model is open. Until then, an interruption ends the process too."""
    child = _spawn()
    assert child.stdin and child.stdout
    try:
        with child.stdin, child.stdout:
            order = {"setup": setup, "seconds": seconds, "lent": environment.lent()}
            child.stdin.write(f"{json.dumps(order)}\n".encode())
            child.stdin.flush()
            for line in map(json.loads, child.stdout):
                if line["event"] == "ready":
                    _started.append(child)
                    ready: state.State = line["state"]
                    return ready
                if line["event"] == "error":
                    raise (UsageError if line["code"] == "usage" else IrisError)(line["message"], line["code"])
                if event := read_event(line):
                    on_event(event)
        raise IrisError(f"the warm process failed to start; see {state.folder() / 'log'}, or pass --keep-warm 0")
    except BaseException:
        child.kill()
        child.wait()
        raise


def _spawn() -> subprocess.Popen[bytes]:
    search = [os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]  # noqa: PTH100
    if Path(sys.path[0]).absolute() == (root := Path(iris_cli.__file__).parents[1]):  # run from a checkout
        search.insert(0, str(root))
    own = {"IRIS_CACHE": str(cache_folder()), "PYTHONPATH": os.pathsep.join(search)}
    apart: dict[str, Any] = {"start_new_session": True}
    if sys.platform == "win32":  # a console of its own that isn't shown; with none, a compiler's would open a window
        apart = {"creationflags": subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP}
    with (state.folder() / "log").open("wb") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __package__, secrets.token_hex(8)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd=state.folder(),
            env=environment.kept() | own,
            **apart,
        )
