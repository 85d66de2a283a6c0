"""Iris: a fast diffusion image generator. The names in `__all__` are its whole public API."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

STARTED = time.perf_counter()
__version__ = "0.1.0"

# Where git checks the two symlinks out as plain files, the real folders are found from the repository's root.
if not (Path(__file__).parent / "kernels").is_dir():
    __path__.append(str(Path(__file__).parents[1]))
