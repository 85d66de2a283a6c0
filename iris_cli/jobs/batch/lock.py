"""The line that `--json` prints for an image, which is also a row that makes the image again."""

from collections.abc import Sequence
from typing import Any

from iris_cli.images import formats, inputs
from iris_cli.images.metadata import Origin, Record
from iris_cli.jobs.executor import Job
from iris_cli.request import FILES, SETTINGS, Request, map_files

MADE = ("iris", *Origin._fields)  # the keys that say what made the image
OUTCOME = ("path", "seconds", "step_seconds", "notices")
Pairs = Sequence[tuple[str, Any]]


def as_row(job: Job, record: Record, loras: Sequence[str]) -> dict[str, Any]:
    """`loras` are the model's own."""
    request, named = job.request, {"id": job.place.id, "output": job.output}
    row: dict[str, Any] = {name: value for name, value in named.items() if value is not None} | record["settings"]
    paths = iter(request.files())
    row |= map_files({name: row[name] for name in FILES}, lambda entry, _: entry | {"path": str(next(paths))})
    row |= {name: getattr(request, name) for name, setting in SETTINGS.items() if not setting.recorded}
    row |= {"lora": request.loras(loras), "format": formats.format_of(job.path).lower()}
    return row | {name: record[name] for name in MADE if name in record}


def unresolved(request: Request) -> Record:
    """What is known of a request's record without its model."""
    settings = {name: value for name, value in request.values().items() if SETTINGS[name].recorded}
    return {"settings": map_files(settings, lambda file, _: inputs.entry(file)) | {"prompt": request.text}}


def split(row: Pairs) -> tuple[Pairs, Record | None]:
    """The row's settings, and what made its image if the row is a line of `--json` or of `iris info --json`."""
    keys = dict(row)
    if "fingerprint" not in keys:
        return [(name, value) for name, value in row if name != "path" or not is_complete(row)], None  # of a dry run
    made = {name: keys[name] for name in MADE if name in keys}
    if isinstance(keys.get("settings"), dict):
        return [*keys["settings"].items()], made
    return [(name, value) for name, value in row if name not in (*MADE, *OUTCOME)], made


def is_complete(row: Pairs) -> bool:
    """Whether Iris wrote these settings, so that they hold just as they are."""
    return {"rng", "circular_x", "vae_tile_size", "power_alpha"} <= dict(row).keys()
