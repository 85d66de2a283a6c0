"""From what `-d` names to a folder on disk, by way of the Hugging Face cache and hub where need be."""

import os
import re
import warnings
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from iris_cli.errors import IrisError, UsageError
from iris_cli.events import Callback, Event
from iris_cli.hub.catalog import DEMO, KNOWN, short_name
from iris_cli.model_settings import PARTS
from iris_cli.models.families import family_of
from iris_cli.models.loading import layout

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
REVISION = re.compile(r"(?!.*\.\.)\w[\w.+-]{0,99}(/\w[\w.+-]{0,99}){0,5}", re.ASCII)
COMMIT = re.compile(r"[0-9a-f]{40}", re.IGNORECASE)


class Located(NamedTuple):
    folder: Path
    name: str  # a short name, a hub id, or a folder's last component
    local: bool  # the name is a folder's
    revision: str | None = None  # the commit, if the folder is the hub's


def split_revision(text: str) -> tuple[str, str | None]:
    """`NAME@REVISION`, where the name is one for the hub. Any other `@` is part of a path."""
    name, at, revision = text.partition("@")
    if not at or not (short_name(name) or HUB_ID.fullmatch(name)) or os.path.exists(text):  # noqa: PTH110
        return text, None
    if short_name(name) == "demo":
        raise UsageError("the demo is part of Iris and has no revisions; pass -d demo")
    if not REVISION.fullmatch(revision):
        raise UsageError(f"{revision[:60]!r} can't be a revision; pass a commit, a tag or a branch after the @")
    return name, revision.lower() if COMMIT.fullmatch(revision) else revision


def locate(
    model: str | os.PathLike[str], on_event: Callback, parts: Collection[str] = PARTS, *, may_download: bool = True
) -> Located:
    """The folder has at least these parts."""
    text = os.fspath(model)
    if folder := on_disk(text, parts):
        return Located(folder, folder.resolve().name, folder != DEMO)
    name = split_revision(text)[0]
    if not (folder := cached(text, parts)):
        if not may_download:
            lacking = ", ".join(_missing(text, parts)).replace("_", " ") or "configs"
            raise IrisError(f"{text} isn't downloaded ({lacking}); use it once with `iris generate`", "not_found")
        folder = download(text, on_event, parts)
    return Located(folder, short_name(name) or name, False, folder.name if COMMIT.fullmatch(folder.name) else None)


def on_disk(name: str, parts: Collection[str] = PARTS) -> Path | None:
    """The complete model folder of that name, or None if the name is one for the hub."""
    if split_revision(name)[1]:
        return None
    path, short = Path(name), short_name(name)
    if name and os.path.isdir(path) and (layout.index_file(path).is_file() or not short):  # noqa: PTH112
        family_of(path)
        layout.check_complete(path, parts)
        return path
    if short == "demo":
        return DEMO
    if not short and os.path.isfile(path):  # noqa: PTH113
        raise IrisError(f"{name!r} is not a folder; pass the folder that holds {layout.INDEXES[0]}", "not_found")
    if not short and not HUB_ID.fullmatch(name):
        remedy = "pass a folder, a hub id or one of `iris models`"
        raise IrisError(f"there is no folder or model named {name!r}; {remedy}", "not_found")
    return None


def _repo(text: str) -> tuple[str, str | None]:
    name, revision = split_revision(text)
    return KNOWN[short].repo if (short := short_name(name)) else name, revision


def cached(name: str, parts: Collection[str] = PARTS) -> Path | None:
    """The model's folder in the cache, if these parts are all there. It never asks the hub."""
    from huggingface_hub.constants import HF_HUB_CACHE  # its own look-up would import an HTTP client

    with suppress(IrisError, OSError, ValueError):  # no download or an unfinished one, or no valid name
        repo, revision = _repo(name)
        root, revision = Path(HF_HUB_CACHE, f"models--{repo.replace('/', '--')}"), revision or "main"
        commit = revision if COMMIT.fullmatch(revision) else (root / "refs" / revision).read_text().strip()
        if HUB_ID.fullmatch(repo) and layout.index_file(folder := root / "snapshots" / commit).is_file():
            layout.check_complete(folder, parts)
            return folder
    return None


def _missing(name: str, parts: Collection[str]) -> list[str]:
    return [part for part in parts if not cached(name, [part])]


def download(name: str, on_event: Callback, parts: Collection[str] = PARTS) -> Path:
    from huggingface_hub import logging

    from iris_cli.hub import downloading, refusals

    def emit(event: Event) -> None:
        try:
            on_event(event)
        except Exception as error:
            raise _Cancelled(error) from error

    (repo, revision), verbosity = _repo(name), logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings():
            # Most Windows accounts can't make symlinks. That costs space only where two revisions share a file.
            warnings.filterwarnings("ignore", ".*uses symlinks by default")
            return downloading.fetch(repo, revision, emit, parts)
    except _Cancelled as cancelled:
        raise cancelled.error from None
    except IrisError:
        raise
    except Exception as error:  # the HTTP library, and so its error types, differs between hub releases
        raise refusals.explain(error, repo, revision, _missing(name, parts)) from error
    finally:
        logging.set_verbosity(verbosity)


class _Cancelled(BaseException):
    """Carries a callback's own exception past the handlers for network faults."""

    def __init__(self, error: Exception) -> None:
        self.error = error
