"""Where Iris keeps what it can make again."""

import os
from pathlib import Path

from iris_cli.files import expand_home


def cache_folder() -> Path:
    if chosen := os.environ.get("IRIS_CACHE"):
        return Path(expand_home(chosen)).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "iris"
