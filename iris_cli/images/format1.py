"""The migration of record format 1, which Iris 0.2 wrote. Nothing else knows of that format.

It has two halves. `migrate` needs only the record. `complete` needs the opened model too: format 1 fingerprinted fewer
tensors, and left out the schedule's shift, so both are worked out as they were then.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from iris_cli.hub.catalog import short_name
from iris_cli.images import locations
from iris_cli.request import Request, map_files

Record = dict[str, Any]
FLUX3_SHIFT, FLUX3_GUIDANCE = 6.93, 3.5  # its defaults then
KLEIN_REFERENCE = 1024
UNCUT_BYTES = 490  # of a prompt that is sure to have been within the 512 tokens that were read then


def migrate(record: Record, image: Path) -> Record:
    """The record in format 2, with `migrated` set. Its cache notes need no change: each is a list of one path."""

    def entry(file: Record, _: str) -> Record:
        name = Path(file["name"])
        places = [] if name.anchor or ".." in name.parts else [name, image.parent / name, image.parent / name.name]
        return {"sha256": file["sha256"], "size": None, "name": file["name"], "places": list(map(str, places))}

    # A folder named like a known model was recorded as that model. Only the cache's note can tell them apart.
    name = record["model"]
    noted = any(path.name == name != "demo" for path in locations.recall("models", record["fingerprint"]))
    local = noted or not (short_name(name) or "/" in name)
    settings = map_files(record["settings"], entry)
    settings |= _old_reference_size(settings)
    route = {"cuda": "nvcc", "hip": "hipcc"}.get(record["backend"])
    return record | {"format": 2, "migrated": True, "local": local, "parts": {}, "route": route, "settings": settings}


def describe(model: Any, loras: Sequence[Any]) -> Record:
    """What `complete` needs to know of an opened `Model` and its `LoraFile`s, as JSON that a server can send."""
    sources, parts = model.sources, {part: _fingerprint(each.tensors, 16) for part, each in model.parts.items()}
    whole, own = list(parts.values()), [_fingerprint(each.tensors, 2 * len(each.tensors)) for each in loras]
    whole += [each for lora, digest in zip(loras, own, strict=True) for each in (digest, repr(lora.scale).encode())]
    if "tokenizer" in sources.replaced:
        parts["tokenizer"] = hashlib.sha256(sources.path("tokenizer").read_bytes()).digest()
        whole.append(parts["tokenizer"])

    shift = base_shift = model.scheduler_shift
    if model.family.title == "FLUX.3":
        shift = base_shift = FLUX3_SHIFT
    elif model.family.title == "Z-Image":
        shift = shift or (6.0 if sources.folder is None and sources.name == "zimage" else 3.0)
        base_shift = 6.0 if "transformer" in sources.replaced else shift
    return {
        "fingerprint": hashlib.sha256(b"".join(whole)).hexdigest()[:16],
        "files": {part: [digest.hex()[:16]] for part, digest in parts.items()}
        | {"lora": [each.hex()[:16] for each in own]},
        "shifts": [shift, base_shift],
    }


def _fingerprint(tensors: dict[str, Any], samples: int) -> bytes:
    ordered = [tensors[name] for name in sorted(tensors)]
    digest = hashlib.sha256("".join(getattr(each, "format", "") for each in ordered).encode())  # of the packed ones
    for each in ordered[:: len(ordered) // samples + 1]:
        values = each[:1].float() if hasattr(each, "format") else each
        digest.update(values.reshape(-1)[:64].float().numpy().tobytes())
    return digest.digest()


def complete(record: Record, origin: Any) -> Record:
    """With today's fingerprints wherever the `Origin`'s weights are the record's, and with the shift that was used."""
    if not record.get("migrated"):
        return record
    then, settings, files = origin.format1, record["settings"], record.get("files", ())
    parts = {}
    for part in {entry["part"] for entry in files}:
        same = [entry["fingerprint"] for entry in files if entry["part"] == part] == then["files"].get(part)
        parts[part] = origin.parts[part] if same else ""
    fingerprint = origin.fingerprint if record["fingerprint"] == then["fingerprint"] else record["fingerprint"]
    shift = None if settings["schedule"] else then["shifts"][settings["base"]]
    settings = settings | {"shift": shift} | ({"reference_size": None} if _is_flux3(origin) else {})
    return record | {"fingerprint": fingerprint, "parts": parts, "settings": settings}


def with_old_defaults(settings: Record, request: Request, origin: Any) -> Record:
    """A request's resolved settings, with the defaults that it had then. A new default leaves no image unfinished."""
    shift = None if request.schedule or request.sigmas else request.shift or origin.format1["shifts"][request.base]
    guided = _is_flux3(origin) and not request.guidance and settings["guidance"] != 1
    settings = settings | ({} if _is_flux3(origin) or request.reference_size else _old_reference_size(settings))
    return settings | {"shift": shift} | ({"guidance": FLUX3_GUIDANCE} if guided else {})


def _is_flux3(origin: Any) -> bool:
    return bool(origin.format1["shifts"][0] == FLUX3_SHIFT)


def _old_reference_size(settings: Record) -> Record:
    """klein's lone reference was cut to 1 megapixel, however large the image. FLUX.3's wasn't."""
    large = len(settings.get("inputs", ())) == 1 and settings["width"] > KLEIN_REFERENCE**2 / settings["height"]
    return {"reference_size": KLEIN_REFERENCE} if large else {}


def differences(record: Record, image: Path) -> list[str]:
    """Where a replay can't be the same image, because that image was drawn wrongly."""
    settings = record["settings"]
    changes = [
        (
            max(len(settings[name].encode()) for name in ("prompt", "negative_prompt")) > UNCUT_BYTES,
            "cut prompts at 512 tokens",
        ),
        (settings["mask"], "misread some masks, and converted the picture around them"),
        (settings["strength"] == 0, "redrew the picture at strength 0"),
        (
            settings["init"] and (settings["circular_x"] or settings["circular_y"]),
            "faded the edges of a picture that tiles",
        ),
    ]
    found = [text for applies, text in changes if applies and record.get("migrated")]
    return [f"the Iris that made {image} {' and '.join(found)}, so the image may differ"] if found else []
