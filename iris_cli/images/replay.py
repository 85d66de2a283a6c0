"""From an image's record back to its request, its model and its command line.

The record is untrusted. It names no output, an input counts only if its digest matches, and it can start a download
only of a model in our own catalogue.
"""

import shlex
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from iris_cli import __version__
from iris_cli.errors import IrisError
from iris_cli.hub import repos
from iris_cli.hub.catalog import short_name
from iris_cli.images import metadata
from iris_cli.images.metadata import Record
from iris_cli.images.pictures import MAX_BYTES
from iris_cli.model_settings import PARTS, ModelSettings
from iris_cli.request import SETTINGS, map_files, override, unlike_defaults
from iris_cli.settings import flag
from iris_cli.text import UNSAFE


def fields(record: Record, image: Path, changes: Mapping[str, Any]) -> dict[str, Any]:
    def find(entry: dict[str, str], option: str) -> Path:
        name = Path(entry["name"])
        if not name.is_absolute() and ".." not in name.parts:
            for path in (name, image.parent / name, image.parent / name.name):
                with suppress(OSError, ValueError):
                    if path.is_file() and path.stat().st_size <= MAX_BYTES and metadata.digest(path) == entry["sha256"]:
                        return path
        what = entry["name"] or "a picture from memory"
        raise IrisError(f"{image} was made with {what}, which isn't here or has changed; pass it with {option}")

    kept = {name: value for name, value in override(record["settings"], changes).items() if name not in changes}
    return map_files(kept, find) | dict(changes)


def model_settings(given: ModelSettings, record: Record, image: Path) -> ModelSettings:
    """With the image's own model, LoRAs and precision, where the flags name none. -d replaces all parts."""
    parts = [part for part in ("lora", *(() if given.model else PARTS)) if not getattr(given, part)]
    return replace(
        given,
        model=given.model or str(model(record, image)),
        dtype=given.dtype or record["dtype"],
        quantize=given.quantize or record["quantize"],
        **model_files(record, image, parts),
    )


def model(record: Record, image: Path) -> str | Path:
    name: str = record["model"]
    if folder := metadata.recall_model(record["fingerprint"]):
        return name if short_name(name) else folder
    if short_name(name) or (repos.HUB_ID.fullmatch(name) and repos.cached(name)):
        return name
    raise IrisError(f"{image} was made with the model {name}, which Iris can't find here; pass it with -d")


def model_files(record: Record, image: Path, parts: Collection[str]) -> dict[str, Any]:
    """The image's files for these parts, which may include `lora`, as the values of their flags."""
    found: dict[str, Any] = {}
    for entry in record.get("files", ()):
        if (part := entry["part"]) in parts:
            if (path := metadata.recall_model(entry["fingerprint"])) is None:
                lost = f"{entry['name']}, which Iris can't find here"
                raise IrisError(f"{image} was made with {lost}; pass it with {flag(part)}")
            found[part] = (*found.get(part, ()), _argument(entry, path)) if part == "lora" else str(path)
    return found


def _argument(entry: Record, name: object) -> str:
    return f"{name}:{entry['scale']}" if entry["part"] == "lora" else str(name)


def file_flags(record: Record) -> list[tuple[str, str]]:
    return [(entry["part"], _argument(entry, entry["name"])) for entry in record.get("files", ())]


def difference(record: Record, image: Path, origin: metadata.Origin) -> str | None:
    """Why a replay on this pipeline won't be identical."""
    if record["fingerprint"] != origin.fingerprint:
        return f"these aren't the weights that made {image}, so the image will differ"
    if (record["backend"], record["device"]) != (origin.backend, origin.device):
        return f"{image} was made by the {record['backend']} backend on {record['device']}, so rounding will differ"
    if record["iris"] != __version__:
        return f"{image} was made by Iris {record['iris']} and this is {__version__}, so rounding may differ"
    return None


def command(record: Record) -> str:
    """The command for bash or zsh that makes the image again."""
    settings = map_files(record["settings"], lambda entry, _: entry["name"] or "PICTURE")
    words = ["iris", "generate", "-d", record["model"]]
    words += [word for part, value in file_flags(record) for word in (flag(part), value)]
    if not settings["embeddings"]:
        words += ["-p", settings["prompt"]]
    for name, value in unlike_defaults(settings | {"prompt": ""}).items():
        option = SETTINGS[name].flag(name)
        for each in value if SETTINGS[name].kind.repeatable else [value]:
            words += [flag(each)] if name == "schedule" else [option] if each is True else [option, str(each)]
    words += ["--backend", record["backend"], "--dtype", record["dtype"]]
    words += ["--quantize", record["quantize"]] if record["quantize"] else []
    return " ".join(map(_quote, words))


def _quote(word: str) -> str:
    if not UNSAFE.search(word):
        return shlex.quote(word)
    escaped = word.replace("\\", "\\\\").replace("'", "\\'")
    return "$'" + UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", escaped) + "'"
