"""From `-d` and the flags that replace a part or add a LoRA, to the files of a model.

Importing this module doesn't import torch.
"""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from iris_cli.errors import IrisError, UsageError
from iris_cli.events import Callback, Notice
from iris_cli.hub import repos
from iris_cli.hub.catalog import KNOWN, default_model, short_name
from iris_cli.model_settings import ModelSettings
from iris_cli.models.loading import layout
from iris_cli.settings import flag

MAX_SCALE = 100
# Z-Image's base model has no word of its own: its files are named z_image_bf16, z-image-Q8_0 and the like.
BASE_NAME = re.compile(r"base|^z[-_]?image[-_.](b?fp?\d|i?q\d|int8|nvfp4|safetensors|gguf)")


class Choice(NamedTuple):
    """What the flags name, as far as it can be checked without reading a model."""

    model: str | None  # None leaves it to the transformer's file
    replaced: dict[str, Path]
    loras: list[tuple[Path, float]]


def choose(settings: ModelSettings) -> Choice:
    model, parts, loras = settings.model, settings.parts, settings.lora
    replaced = {part: Path(name) for part, name in parts.items() if name is not None}
    name: str | None
    name = given = default_model() if model is None else os.fspath(model)
    if given and not short_name(given) and Path(given).is_file():
        if model is not None and "transformer" in replaced:
            raise UsageError("-d FILE and --transformer both name a transformer; keep one")
        name, replaced = None, {"transformer": Path(given), **replaced}
    elif given.lower().endswith((".safetensors", ".gguf", ".sft", ".ckpt", ".pt")) and not Path(given).exists():
        raise IrisError(f"there is no file named {name!r}; check the path")
    elif model is None and not os.environ.get("IRIS_MODEL") and replaced.get("transformer", Path()).is_file():
        name = None
    for part, path in replaced.items():
        inside = "tokenizer.json" if part == "tokenizer" else "config.json"
        if not (path / inside if path.is_dir() else path).is_file():
            raise IrisError(f"{flag(part)} finds nothing at {str(path)!r}; pass a file, or a folder with {inside}")
        if not path.is_dir():
            layout.container(path)
    if name is not None:
        repos.on_disk(name, _others(replaced))
    return Choice(name, replaced, [parse_lora(os.fspath(text)) for text in loras])


def parse_lora(text: str) -> tuple[Path, float]:
    """`PATH[:SCALE]`. A colon can also be part of a path, so a file of the whole name comes first."""
    name, _, number = text.rpartition(":")
    path, scale = Path(text), 1.0
    if not path.is_file() and Path(name).is_file():
        try:
            path, scale = Path(name), float(number)
        except ValueError:
            scale = math.nan
        if not abs(scale) <= MAX_SCALE:
            raise UsageError(f"--lora's scale is {number!r}; write a number such as 0.8, from -100 to 100")
    if not path.is_file():
        raise IrisError(f"--lora finds no file {text!r}; pass PATH or PATH:SCALE")
    layout.container(path)
    return path, scale


def assemble(choice: Choice, on_event: Callback) -> tuple[layout.Sources, str]:
    """The files, downloaded where need be, and the model's name. Files of the user's own are checked first."""
    from iris_cli.models.loading import single_file, storage

    name, replaced, loras = choice.model, dict(choice.replaced), choice.loras
    for path, _ in loras:
        storage.read(path)
    for part, path in choice.replaced.items():
        if part == "tokenizer" or path.is_dir():
            continue
        stored = storage.read(path)
        held = single_file.networks(stored.tensors)
        if part != "transformer":
            single_file.extract(path, stored, part)
            continue
        if (family := next((kind for kind in held if kind in layout.FAMILIES.values()), None)) is None:
            raise single_file.misplaced(path, stored.tensors, "a klein or Z-Image transformer")
        embedder = single_file.extract(path, stored, family).get("x_embedder.weight")
        line = _line(family, large=embedder is not None and embedder[1].shape[:1] == (4096,))
        if name is None:
            name = _assume(path, line, on_event)
            replaced |= {other: path for other in ("text_encoder", "vae") if other in held and other not in replaced}
        elif (short := short_name(name)) and short != "demo" and not short.startswith(line):
            raise IrisError(f"{path} holds a transformer of {line}, not of {short}; leave out -d")

    assert name is not None
    parts, short = _others(replaced), short_name(name)
    if not parts and short and not short.startswith("flux3") and not repos.on_disk(name, parts):
        family = "zimage" if short.startswith("zimage") else "klein"
        return layout.Sources(family, None, replaced, loras, KNOWN[short].distilled), short
    folder, name = repos.locate(name, on_event, parts)
    return layout.Sources(layout.family(folder), folder, replaced, loras), name


def _others(replaced: Mapping[str, Path]) -> list[str]:
    return [part for part in layout.PARTS if part not in replaced]


def _line(family: str, *, large: bool) -> str:
    """How the short names of the models with such a transformer begin."""
    return {"klein": "klein-9b" if large else "klein-4b", "flux3": "flux3-klein"}.get(family, family)


def _assume(path: Path, line: str, on_event: Callback) -> str:
    """Base and distilled files have the same tensors, so only a file's name can hint at which it is."""
    distilled, base = sorted((name for name in KNOWN if name.startswith(line)), key=lambda n: not KNOWN[n].distilled)
    if BASE_NAME.search(path.name.lower()):
        text = f"taking {path.name} for {base}, by its name; if it is distilled, pass -d {distilled} --transformer FILE"
        on_event(Notice("model", text))
        return base
    on_event(Notice("model", f"taking {path.name} for the distilled {distilled}; if it is a base model, add --base"))
    return distilled
