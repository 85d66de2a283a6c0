"""Iris: a fast diffusion image generator. The names in `__all__` are its whole public API."""

import time
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from iris_cli.version import __version__ as __version__

STARTED = time.perf_counter()

# Where git checks the two symlinks out as plain files, the real folders are found from the repository's root.
if not (Path(__file__).parent / "kernels").is_dir():
    __path__.append(str(Path(__file__).parents[1]))

if TYPE_CHECKING:
    from iris_cli.engine.pipeline import Pipeline
    from iris_cli.errors import IrisError
    from iris_cli.events import Block, Download, Event, Notice, Phase, Preview, Step
    from iris_cli.request import Request
    from iris_cli.result import Result
    from iris_cli.tags import Verbatim

__all__ = [
    "Block",
    "Download",
    "Event",
    "IrisError",
    "Notice",
    "Phase",
    "Pipeline",
    "Preview",
    "Request",
    "Result",
    "Step",
    "Verbatim",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command can answer without torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    homes = {"IrisError": "errors", "Pipeline": "engine.pipeline", "Request": "request", "Result": "result"}
    homes |= {"Verbatim": "tags"}
    return getattr(import_module(f"{__name__}.{homes.get(name, 'events')}"), name)
