"""Images hold no paths. Instead this machine's cache notes where each model and input file was last seen."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from iris_cli import files
from iris_cli.cache import cache_folder
from iris_cli.errors import IrisError

KEPT = 8  # places of one file's copies
Kind = Literal["models", "inputs"]


def remember(kind: Kind, key: str, path: Path) -> None:
    """The key is a fingerprint or a hash. If the cache can't be written, a replay asks for the file instead."""
    with suppress(OSError, IrisError):
        path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name  # a link's own name counts
        if (known := recall(kind, key))[:1] != [path]:
            (folder := cache_folder() / kind).mkdir(0o700, parents=True, exist_ok=True)
            paths = list(dict.fromkeys([path, *known]))[:KEPT]
            files.write_over(folder / key, b"\0".join(map(os.fsencode, paths)), durable=False)


def recall(kind: Kind, key: str) -> list[Path]:
    """The places that still exist, the latest first."""
    try:
        paths = (cache_folder() / kind / key).read_bytes().split(b"\0")
    except OSError:
        return []
    return [Path(os.fsdecode(path)) for path in paths if os.path.exists(path)]  # noqa: PTH110, as it never raises
