"""From what `-d` names to a folder on disk, by way of the Hugging Face cache and hub where need be."""

import os
import re
import shutil
import warnings
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from iris_cli.errors import IrisError, first_line
from iris_cli.events import Callback, Download, Notice
from iris_cli.hub.catalog import DEMO, KNOWN, short_name
from iris_cli.model_settings import PARTS
from iris_cli.models.families import family_of
from iris_cli.models.loading import layout

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


class Located(NamedTuple):
    folder: Path
    name: str  # a short name, a hub id, or a folder's last component
    local: bool  # the name is a folder's


def locate(model: str | os.PathLike[str], on_event: Callback, parts: Collection[str] = PARTS) -> Located:
    """The folder has at least these parts."""
    name = os.fspath(model)
    if folder := on_disk(name, parts):
        return Located(folder, folder.resolve().name, folder != DEMO)
    short = short_name(name)
    repo = KNOWN[short].repo if short else name
    return Located(cached(repo, parts) or download(repo, on_event, parts), short or repo, False)


def on_disk(name: str, parts: Collection[str] = PARTS) -> Path | None:
    """The complete model folder of that name, or None if the name is one for the hub."""
    path, short = Path(name), short_name(name)
    if name and (layout.index_file(path).is_file() or (path.is_dir() and not short)):
        family_of(path)
        layout.check_complete(path, parts)
        return path
    if short == "demo":
        return DEMO
    if not short and path.is_file():
        raise IrisError(f"{name!r} is not a folder; pass the folder that holds {layout.INDEXES[0]}")
    if not short and not HUB_ID.fullmatch(name):
        raise IrisError(f"there is no folder or model named {name!r}; pass a folder, a hub id or one of `iris models`")
    return None


def cached(repo: str, parts: Collection[str] = PARTS) -> Path | None:
    """The repo's folder in the cache, if these parts are all there. It never asks the hub."""
    from huggingface_hub import try_to_load_from_cache

    try:
        found = (try_to_load_from_cache(repo, name) for name in layout.INDEXES)
        if (index := next((path for path in found if isinstance(path, str)), None)) is None:
            return None
        layout.check_complete(Path(index).parent, parts)
    except (IrisError, ValueError):  # an unfinished download, or no valid id
        return None
    return Path(index).parent


def download(repo: str, on_event: Callback, parts: Collection[str]) -> Path:
    from huggingface_hub import constants, errors, logging

    page = f"https://huggingface.co/{repo}"
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings():
            # Most Windows accounts can't make symlinks. That costs space only where two revisions share a file.
            warnings.filterwarnings("ignore", ".*uses symlinks by default")
            return _fetch(repo, on_event, parts)
    except _Cancelled as cancelled:
        raise cancelled.error from None
    except IrisError:
        raise
    except errors.GatedRepoError as error:
        raise IrisError(
            f"{repo} is gated: accept its licence at {page}, then run `hf auth login` or set HF_TOKEN"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise IrisError(
            f"{repo} is no folder here and no model on the hub; check the name, or set HF_TOKEN if it is private"
        ) from error
    except Exception as error:  # the HTTP library, and so its error types, differs between hub releases
        if isinstance(error, OSError) and error.filename:
            raise IrisError(f"can't write to {constants.HF_HUB_CACHE} ({first_line(error)}); set HF_HOME") from error
        cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else first_line(error)[:120]
        raise IrisError(
            f"can't download {repo} from the hub ({cause}); check the connection and run this again, "
            "pass a model folder with -d, or try the small built-in model with -d demo"
        ) from error
    finally:
        logging.set_verbosity(verbosity)


class _Cancelled(BaseException):
    """Carries a callback's own exception past the handlers for network faults."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def _fetch(repo: str, on_event: Callback, parts: Collection[str]) -> Path:
    from huggingface_hub import HfApi, hf_hub_download
    from tqdm import tqdm

    def emit(event: Download | Notice) -> None:
        try:
            on_event(event)
        except Exception as error:
            raise _Cancelled(error) from error

    class Meter(tqdm):  # type: ignore[type-arg]
        """Turns the library's progress bar for one file into our events."""

        def __init__(self, *args: Any, initial: int = 0, **options: Any) -> None:
            super().__init__(initial=initial, disable=True)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if total:
                emit(Download(min(total, done + int(self.n)), total))

    done = total = 0
    info = HfApi().model_info(repo, files_metadata=True, timeout=20)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    if (index := next((name for name in layout.INDEXES if name in sizes), None)) is None:
        raise IrisError(f"{repo} has no index, so it is not in diffusers' layout; pick one of `iris models`")
    # The index comes first: it shows a gate or an unsupported model before any large file is fetched.
    folder = Path(hf_hub_download(repo, index, tqdm_class=Meter)).parent
    family_of(folder)
    needed = [name for name in sizes if any(fnmatchcase(name, pattern) for pattern in layout.needed(parts))]
    missing = sorted((name for name in needed if not (folder / name).is_file()), key=sizes.__getitem__)
    total, free = sum(sizes[name] for name in missing), shutil.disk_usage(folder).free
    if total > free:
        raise IrisError(
            f"{repo} needs {size_text(total)} and {folder} has {size_text(free)}; free some, or set HF_HOME"
        )
    emit(Notice("download", f"downloading {size_text(total)} of {repo} into {folder.parents[1]}"))
    for name in missing:
        hf_hub_download(repo, name, revision=folder.name, tqdm_class=Meter)
        done += sizes[name]
        emit(Download(done, total))
    layout.check_complete(folder, parts)
    return folder


def size_text(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
