"""A finished image."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from iris_cli.request import Request


@dataclass(frozen=True)
class Result:
    image: Image.Image
    request: Request  # with the seed, size, steps and guidance that were used
    metadata: dict[str, Any]  # the record that a saved file carries
    seconds: dict[str, float]  # by phase
    step_seconds: list[float]
    saver: Callable[["Result", Path, bool, str | None], None] = field(repr=False)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False, metadata: str | None = None) -> None:
        """Write the file atomically, in the format that its extension names. The options are the command's flags."""
        self.saver(self, Path(path), overwrite, metadata)
