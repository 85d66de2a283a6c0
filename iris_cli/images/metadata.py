"""The record that an image carries: how it is made from a request, and checked when it is read back.

docs/replay.md specifies the format. A record that was read is untrusted.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from iris_cli import __version__, files
from iris_cli.cache import cache_folder
from iris_cli.errors import IrisError, UsageError, first_line
from iris_cli.model_settings import ModelSettings
from iris_cli.models.loading.layout import PARTS, Sources
from iris_cli.request import Picture, Request, map_files

FORMAT = 1
Record = dict[str, Any]


class Origin(NamedTuple):
    """What made an image, besides its request."""

    model: str
    fingerprint: str
    backend: str
    device: str
    dtype: str
    quantize: str | None
    files: Sequence[Record] = ()  # the replaced parts and the LoRAs


def describe(request: Request, origin: Origin) -> Record:
    settings = map_files(request.values(), describe_file)
    made = {name: value for name, value in origin._asdict().items() if name != "files"}
    made |= {"files": list(origin.files)} if origin.files else {}
    return {"format": FORMAT, "iris": __version__, **made, "settings": settings}


def note_files(sources: Sources, digests: Mapping[tuple[str, Path], bytes]) -> list[Record]:
    """The entries of a record's `files`. This machine remembers where each is."""
    named: list[tuple[str, Path, Record]] = [(part, path, {}) for part, path in sources.replaced.items()]
    named += [("lora", path, {"scale": scale}) for path, scale in sources.loras]
    entries = []
    for part, path, more in named:
        fingerprint = digests[part, path].hex()[:16]
        remember_model(fingerprint, path)
        entries.append({"part": part, "name": path.name, "fingerprint": fingerprint, **more})
    return entries


def describe_file(source: Picture, flag: str) -> dict[str, str]:
    if not isinstance(source, str | os.PathLike):
        return {"name": "", "sha256": hashlib.sha256(source.tobytes()).hexdigest()}
    path = Path(source)
    private = path.is_absolute() or ".." in path.parts
    return {"name": path.name if private else path.as_posix(), "sha256": digest(path)}


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def parse(text: str, source: str) -> Record:
    """A record whose every field has its right type and range."""
    try:
        record: Record = json.loads(text)
        if record["format"] > FORMAT:
            raise IrisError(f"{source} was made by a newer Iris (metadata format {record['format']}); update Iris")
        origin, settings = Origin(*(record[name] for name in Origin._fields[:-1])), record["settings"]
        used = record.get("files", [])
        texts = [record["iris"], *origin[:-2], *(entry["name"] for entry in used)]
        map_files(settings, lambda entry, _: texts.extend([entry["name"], entry["sha256"]]))
        if not all(isinstance(text, str) and "\0" not in text and len(text) < 1000 for text in texts):
            raise ValueError("a name is not text")
        ModelSettings(backend=origin.backend, dtype=origin.dtype, quantize=origin.quantize)
        if not all(re.fullmatch("[0-9a-f]{16}", entry["fingerprint"]) for entry in (record, *used)):
            raise ValueError("a malformed fingerprint")
        for entry in used:
            if entry["part"] not in PARTS and (entry["part"] != "lora" or type(entry["scale"]) not in (int, float)):
                raise ValueError("an unknown kind of file")
        request = Request(**settings)
        record["settings"] = map_files(request.values(), lambda entry, _: entry)  # defaults, for any that it lacks
        if None in (request.width, request.height, request.steps, request.seed, request.guidance):
            raise ValueError("a setting is empty")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, UsageError) as error:
        raise IrisError(f"the settings in {source} are damaged ({first_line(error)}); use the original file") from error
    return record


def parameters(record: Record) -> str:
    """AUTOMATIC1111's text. Readers find its parts by the starts of lines, so each prompt is kept to one line."""
    settings = record["settings"]
    prompt, negative = (" ".join(settings[name].splitlines()) for name in ("prompt", "negative_prompt"))
    model = next((each["name"] for each in record.get("files", ()) if each["part"] == "transformer"), record["model"])
    details = {
        "Steps": settings["steps"],
        "Sampler": "Euler",
        "Schedule type": settings["schedule"] and settings["schedule"].capitalize(),
        "CFG scale": f"{settings['guidance']:g}",
        "Seed": settings["seed"],
        "Size": f"{settings['width']}x{settings['height']}",
        "Model": re.sub(r"[^\w./ -]", "_", model),
        "Denoising strength": settings["strength"],
        "Tiling": (settings["circular_x"] and settings["circular_y"]) or None,
        "Version": f"Iris {record['iris']}",
    }
    last = ", ".join(f"{key}: {value}" for key, value in details.items() if value is not None)
    guard = " " * prompt.startswith(("Steps: ", "Negative prompt:"))
    return "\n".join([guard + prompt, *[f"Negative prompt: {negative}"] * bool(settings["negative_prompt"]), last])


def remember_model(fingerprint: str, path: Path) -> None:
    """Images hold no absolute path, so this machine notes where each model or file is. Without a note, --from asks."""
    note = cache_folder() / "models" / fingerprint
    with suppress(OSError, IrisError):
        path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name  # a link's own name counts
        if recall_model(fingerprint) != path:
            note.parent.mkdir(parents=True, exist_ok=True)
            files.write_over(note, os.fsencode(path))


def recall_model(fingerprint: str) -> Path | None:
    try:
        path = Path(os.fsdecode((cache_folder() / "models" / fingerprint).read_bytes()))
    except OSError:
        return None
    return path if path.exists() else None
