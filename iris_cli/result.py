"""A finished image."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from iris_cli import files
from iris_cli.images import formats
from iris_cli.request import Request


@dataclass(frozen=True)
class Result:
    image: Image.Image
    request: Request  # with the seed, size, steps and guidance that were used
    metadata: dict[str, Any]  # what a saved file carries
    seconds: dict[str, float]  # by phase
    step_seconds: list[float]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file atomically, in the format that its extension names, replacing any file there."""
        files.write_over(Path(path), formats.encode(self.image, self.metadata, Path(path)))
