"""Which files a model folder in the hub's layout holds. This module doesn't import torch."""

from pathlib import Path

from iris_cli.errors import IrisError
from iris_cli.models.config import AGAIN, Config

INDEX = "model_index.json"
STEMS = {"transformer": "diffusion_pytorch_model", "text_encoder": "model", "vae": "diffusion_pytorch_model"}
# A pipeline's class name, and the module in this package whose `load` opens it.
FAMILIES = {"Flux2KleinPipeline": "klein"}
# All that Iris reads, as glob patterns.
NEEDED = (
    INDEX,
    "scheduler/scheduler_config.json",
    "tokenizer/tokenizer.json",
    "tokenizer/tokenizer_config.json",
    *(
        f"{part}/{name}"
        for part, stem in STEMS.items()
        for name in (
            "config.json",
            f"{stem}.safetensors",
            f"{stem}.safetensors.index.json",
            f"{stem}-*[0-9].safetensors",
        )
    ),
)


def family(folder: Path) -> str:
    if not (folder / INDEX).is_file():
        raise IrisError(f"{folder} has no {INDEX}; pass the folder that holds it, transformer/, text_encoder/ and vae/")
    name = str(Config(folder / INDEX).get("_class_name"))
    if name not in FAMILIES:
        raise IrisError(f"{folder / INDEX} describes a {name}, which Iris can't run; pick one of `iris models`")
    return FAMILIES[name]


def weight_files(part: Path) -> list[Path]:
    """A network's one file, or the shards that its index names."""
    single = part / f"{STEMS[part.name]}.safetensors"
    index = single.with_suffix(".safetensors.index.json")
    files = [single]
    if index.is_file():
        config = Config(index)
        names = config.get("weight_map")
        if not isinstance(names, dict) or not names or any(Path(str(name)).name != name for name in names.values()):
            raise config.fault("weight_map", "the names of files in the same folder")
        files = [part / name for name in sorted(set(names.values()))]
    for path in files:
        if not path.is_file():
            raise IrisError(f"{path} is missing; {AGAIN}")
    return files


def check_complete(folder: Path) -> None:
    family(folder)
    for path in (folder / "tokenizer/tokenizer.json", *(folder / part / "config.json" for part in STEMS)):
        if not path.is_file():
            raise IrisError(f"{path} is missing; {AGAIN}")
    for part in STEMS:
        weight_files(folder / part)
