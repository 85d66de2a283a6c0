"""From `-d` and the flags that replace a part or add a LoRA, to the files of a model.

Importing this module doesn't import torch.
"""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from iris_cli.errors import IrisError, UsageError
from iris_cli.events import Callback
from iris_cli.hub import repos
from iris_cli.hub.catalog import DEFAULT, short_name
from iris_cli.model_settings import PARTS, ModelSettings
from iris_cli.models.families import families, family_of, network_kinds, variant
from iris_cli.models.families.family import Family
from iris_cli.models.families.sources import Sources
from iris_cli.models.loading import layout
from iris_cli.models.loading.network_kind import Shapes
from iris_cli.settings import flag

MAX_SCALE = 100


class Choice(NamedTuple):
    """What the flags name, as far as it can be checked without reading a model."""

    model: str | None  # None leaves it to the transformer
    replaced: dict[str, Path]
    loras: list[tuple[Path, float]]


def choose(settings: ModelSettings) -> Choice:
    replaced = {part: Path(name) for part, name in settings.parts.items() if name is not None}
    named = settings.with_named_model().model
    name = os.fspath(named) if named is not None else None if "transformer" in replaced else DEFAULT
    if name and not short_name(name) and (file := Path(name)).is_file():
        if settings.model is not None and "transformer" in replaced:
            raise UsageError("-d FILE and --transformer both name a transformer; keep one")
        name, replaced = None, {"transformer": file, **replaced}
    elif name and name.lower().endswith((".safetensors", ".gguf", ".sft", ".ckpt", ".pt")) and not Path(name).exists():
        raise IrisError(f"there is no file named {name!r}; check the path")
    for part, path in replaced.items():
        inside = "tokenizer.json" if part == "tokenizer" else "config.json"
        if not (path / inside if path.is_dir() else path).is_file():
            raise IrisError(f"{flag(part)} finds nothing at {str(path)!r}; pass a file, or a folder with {inside}")
        if not path.is_dir():
            layout.container(path)
    if name is not None:
        repos.on_disk(name, _others(replaced))
    return Choice(name, replaced, [parse_lora(os.fspath(text)) for text in settings.lora])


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


def assemble(choice: Choice, on_event: Callback) -> Sources:
    """The model's files, downloaded where need be. Files of the user's own are checked first."""
    from iris_cli.models.loading import single_file, storage

    name, replaced = choice.model, dict(choice.replaced)
    for path, _ in choice.loras:
        storage.read(path)
    for part, path in choice.replaced.items():
        if part == "tokenizer" or (path.is_dir() and part != "transformer"):
            continue
        single_file.refuse_shard(path)
        files = [storage.read(file) for file in (layout.weight_files(path, part) if path.is_dir() else [path])]
        stored = files[0]._replace(tensors={name: each for file in files for name, each in file.tensors.items()})
        held = [kind for kind in network_kinds() if kind.prefix(stored.tensors) is not None]
        if (kind := next((kind for kind in held if kind.part == part), None)) is None:
            raise single_file.misplaced(path, stored.tensors, f"a {part.replace('_', ' ')} that Iris runs", held)
        if part != "transformer":
            continue
        family = next(family for family in families() if family.transformer is kind)
        fitting = _fitting(family, path, shapes := single_file.extract(path, stored, kind, held)[1])
        if path.is_file():
            kind.config(shapes, {})
        if name is None:
            name = fitting[0]
            replaced = {other.part: path for other in held} | replaced
        elif (short := short_name(name)) and short not in ("demo", *fitting):
            raise IrisError(f"{path} holds a transformer of {' or '.join(fitting)}, not of {short}; leave out -d")

    assert name is not None
    parts, short, named = _others(replaced), short_name(name), choice.model is not None
    listed = next((family for family in families() if short in family.hub), None)
    if short and listed and not (parts or listed.needs_folder or repos.on_disk(name, parts)):
        return Sources(listed, short, None, replaced, local=False, named=named)
    folder, name, local = repos.locate(name, on_event, parts)
    return Sources(family_of(folder), name, folder, replaced, local, named)


def _others(replaced: Mapping[str, Path]) -> list[str]:
    return [part for part in PARTS if part not in replaced]


def _fitting(family: Family, path: Path, shapes: Shapes) -> list[str]:
    """The known models with such a transformer, the likeliest first."""
    distilled = variant.of_transformer(family, path).distilled is not False
    if family.flow_map_module:
        distilled = f"{family.flow_map_module}.weight" in shapes.tensors
    names = [name for name, model in family.hub.items() if model.width == family.width(shapes)]
    return sorted(names, key=lambda name: family.hub[name].distilled != distilled)
