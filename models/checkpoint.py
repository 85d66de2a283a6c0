"""Map a network's safetensors files, and match them strictly against its key table. No weight is read here."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open

from iris_cli.errors import IrisError, first_line
from iris_cli.kernels.contract import Tensor, Weight
from iris_cli.models.config import AGAIN, Config
from iris_cli.models.layout import weight_files

# Our name for a weight, and the checkpoint's modules that stack into it, each with its shape.
Table = Mapping[str, Mapping[str, tuple[int, ...]]]
Layer = dict[str, Weight]


class Blocks(Protocol):
    """A list, or anything else that hands out blocks in order. Progress hooks in here."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Layer]: ...


@dataclass(frozen=True)
class Weights:
    """A network's parameters. Each forward pass iterates over `blocks` once."""

    stem: Layer
    blocks: Blocks


class Checkpoint:
    def __init__(self, part: Path) -> None:
        self.part = part
        self.config = Config(part / "config.json")
        self.tensors: dict[str, Tensor] = {}
        self.files: dict[str, Path] = {}
        for path in weight_files(part):
            try:
                with safe_open(path, framework="pt") as file:
                    found = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            except (SafetensorError, OSError, RuntimeError) as error:
                raise IrisError(f"{path} is truncated or damaged ({first_line(error)}); {AGAIN}") from error
            self.tensors |= found
            self.files |= dict.fromkeys(found, path)
        self.unused = set(self.tensors)

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self.tensors:
            files = set(self.files.values())
            raise IrisError(f"{files.pop() if len(files) == 1 else self.part} lacks the tensor {name}; {AGAIN}")
        tensor, where = self.tensors[name], f"{self.files[name]}: the tensor {name}"
        if tensor.shape != shape:
            raise IrisError(f"{where} is {list(tensor.shape)}, but config.json implies {list(shape)}; {AGAIN}")
        if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise IrisError(f"{where} is stored as {tensor.dtype}; use a model in bf16, f16 or f32")
        self.unused.discard(name)
        return tensor

    def layer(self, table: Table, prefix: str = "", *, bias: bool = False) -> Layer:
        layer = {}
        for ours, modules in table.items():
            parts = tuple(self.tensor(f"{prefix}{name}.weight", shape) for name, shape in modules.items())
            biases = [self.tensor(f"{prefix}{name}.bias", shape[:1]) for name, shape in modules.items() if bias]
            layer[ours] = Weight(parts, torch.cat(biases) if bias else None)
        return layer

    def finish(self, *unneeded: str) -> None:
        """Refuse tensors that nothing took, apart from those with these prefixes: they would belong in the result."""
        for name in sorted(self.unused):
            if not name.startswith(unneeded):
                raise IrisError(f"{self.files[name]} holds the tensor {name}, which config.json doesn't imply; {AGAIN}")

    def fingerprint(self) -> bytes:
        """A digest of a few values from all over the network: enough to tell two models apart, and quick."""
        names = sorted(self.tensors)
        samples = (self.tensors[name].reshape(-1)[:64].float() for name in names[:: len(names) // 16 + 1])
        return hashlib.sha256(b"".join(sample.numpy().tobytes() for sample in samples)).digest()
