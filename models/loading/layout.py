"""Which files a model is made of. This module doesn't import torch."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from iris_cli.errors import IrisError, first_line
from iris_cli.models.loading.config import AGAIN, Config

INDEXES = ("model_index.json", "modular_model_index.json")
STEMS = {"transformer": "diffusion_pytorch_model", "text_encoder": "model", "vae": "diffusion_pytorch_model"}
# A pipeline's class name, and the module in this package whose `load` opens it.
FAMILIES = {
    "Flux2KleinPipeline": "klein",
    "ZImagePipeline": "zimage",
    "Flux3ModularPipeline": "flux3",
    "Flux3DistilledModularPipeline": "flux3",
}
PARTS = (*STEMS, "tokenizer")


@dataclass(frozen=True)
class Sources:
    """A folder in the hub's layout, the files or folders that replace some of its parts, and LoRAs with scales."""

    family: str
    folder: Path | None  # None if every part is replaced
    replaced: Mapping[str, Path] = field(default_factory=dict)
    loras: Sequence[tuple[Path, float]] = ()
    distilled: bool = True  # counts only without a folder

    def path(self, part: str) -> Path:
        if part in self.replaced:
            path = self.replaced[part]
            return path / "tokenizer.json" if part == "tokenizer" and path.is_dir() else path
        assert self.folder is not None
        return tokenizer_folder(self.folder) / "tokenizer.json" if part == "tokenizer" else self.folder / part

    def replaced_config(self, part: str) -> dict[str, Any]:
        path = self.folder and self.folder / part / "config.json"
        return Config(path).values if path and path.is_file() else {}


def needed(parts: Collection[str]) -> list[str]:
    """All that Iris reads of a folder besides its index, if it takes these parts from it, as glob patterns."""
    patterns = ["scheduler/scheduler_config.json", *(f"{part}/config.json" for part in STEMS)]
    for part in parts:
        if part == "tokenizer":
            patterns += [f"{at}/tokenizer{end}.json" for at in ("tokenizer", "text_encoder") for end in ("", "_config")]
        else:
            ends = (".safetensors", ".safetensors.index.json", "-*[0-9].safetensors")
            patterns += [f"{part}/{STEMS[part]}{end}" for end in ends]
    return patterns


def container(path: Path) -> str:
    """`gguf` or `safetensors`, whatever the file's name."""
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as error:
        raise IrisError(f"can't read {path} ({first_line(error)}); check the path") from error
    if head.startswith(b"GGUF"):
        return "gguf"
    if head[8:9] != b"{" and head.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        raise IrisError(f"{path} is a pickle or zip, and loading a pickle can run any code; use safetensors or GGUF")
    if head.lstrip().lower().startswith((b"version https://git-lfs", b"<!doctype", b"<html")):
        raise IrisError(f"{path} is a link or a web page, not the weights; download the file itself")
    return "safetensors"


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


def weight_files(folder: Path, part: str) -> list[Path]:
    """A network's one file, or the shards that its index names."""
    single = folder / f"{STEMS[part]}.safetensors"
    index = single.with_suffix(".safetensors.index.json")
    files = [single]
    if index.is_file():
        config = Config(index)
        names = config.get("weight_map")
        if not isinstance(names, dict) or not names or any(Path(str(name)).name != name for name in names.values()):
            raise config.fault("weight_map", "the names of files in the same folder")
        files = [folder / name for name in sorted(set(names.values()))]
    for path in files:
        if not path.is_file():
            raise IrisError(f"{path} is missing; {AGAIN}")
    return files


def check_complete(folder: Path, parts: Collection[str] = PARTS) -> None:
    sources = Sources(family(folder), folder)
    for part in parts:
        path = sources.path(part) if part == "tokenizer" else sources.path(part) / "config.json"
        if not path.is_file():
            raise IrisError(f"{path} is missing; {AGAIN}")
        if part in STEMS:
            weight_files(path.parent, part)
