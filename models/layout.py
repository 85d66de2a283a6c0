"""Which files a model folder in the hub's layout holds. This module doesn't import torch."""

from pathlib import Path

from iris_cli.errors import IrisError
from iris_cli.models.config import AGAIN, Config

INDEXES = ("model_index.json", "modular_model_index.json")
STEMS = {"transformer": "diffusion_pytorch_model", "text_encoder": "model", "vae": "diffusion_pytorch_model"}
# A pipeline's class name, and the module in this package whose `load` opens it.
FAMILIES = {
    "Flux2KleinPipeline": "klein",
    "ZImagePipeline": "zimage",
    "Flux3ModularPipeline": "flux3",
    "Flux3DistilledModularPipeline": "flux3",
}
# All that Iris reads besides the index, as glob patterns.
NEEDED = (
    "scheduler/scheduler_config.json",
    *(f"{part}/{name}.json" for part in ("tokenizer", "text_encoder") for name in ("tokenizer", "tokenizer_config")),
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


def index_file(folder: Path) -> Path:
    return next((folder / name for name in INDEXES if (folder / name).is_file()), folder / INDEXES[0])


def tokenizer_folder(folder: Path) -> Path:
    """FLUX.3 keeps its tokenizer beside the text encoder."""
    return folder / ("text_encoder" if (folder / "text_encoder/tokenizer.json").is_file() else "tokenizer")


def family(folder: Path) -> str:
    if not (index := index_file(folder)).is_file():
        raise IrisError(f"{folder} has no {index.name}; pass the folder that holds it, transformer/ and vae/")
    name = str(Config(index).get("_class_name"))
    if name not in FAMILIES:
        raise IrisError(f"{index} describes a {name}, which Iris can't run; pick one of `iris models`")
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
    for path in (tokenizer_folder(folder) / "tokenizer.json", *(folder / part / "config.json" for part in STEMS)):
        if not path.is_file():
            raise IrisError(f"{path} is missing; {AGAIN}")
    for part in STEMS:
        weight_files(folder / part)
