"""`--each`: the pictures of a folder or a pattern."""

import glob
import os
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from iris_cli import files
from iris_cli.errors import IrisError
from iris_cli.text import file_stem

SUFFIXES = {
    ".avif",
    ".bmp",
    ".gif",
    ".heic",
    ".heif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}


class Picture(NamedTuple):
    path: Path
    name: str  # of its output, without a suffix


def find_pictures(where: str, but: Collection[str] = ()) -> list[Picture]:
    """In the order of their names, with 2 before 10. `but` are files that the run itself writes."""
    if (given := Path(where)).exists():
        paths = list(given.iterdir()) if given.is_dir() else [given]
    else:
        paths = list(map(Path, glob.glob(where, recursive=True)))  # noqa: PTH207  (Path's takes no absolute pattern)
    own = set(map(files.identity, but))
    paths = [
        path
        for path in paths
        if path.suffix.lower() in SUFFIXES
        and path.name[0] != "."
        and path.is_file()
        and files.identity(path) not in own
    ]
    if not paths:
        raise IrisError(
            f"--each finds no picture at {where!r}; pass a folder of them, or a pattern in quotes", "not_found"
        )
    paths.sort(key=_natural)
    top = os.path.commonpath([os.path.abspath(path.parent) for path in paths])  # noqa: PTH100  (it must drop "..")
    names = [Path(os.path.relpath(path.parent, top), file_stem(path.stem)).as_posix() for path in paths]
    uses = Counter(map(str.casefold, names))
    return [
        Picture(path, name if uses[name.casefold()] == 1 else f"{name}-{path.suffix[1:].lower()}")
        for path, name in zip(paths, names, strict=True)
    ]


def _natural(path: Path) -> tuple[str, Path]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(30), path.as_posix().casefold()), path
