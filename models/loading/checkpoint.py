"""One network's mapped tensors, matched strictly against its key table. No weight is read here."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import torch

from iris_cli.errors import IrisError
from iris_cli.kernels.contract import Packed, Tensor, Weight
from iris_cli.kernels.weights import Layer as Layer
from iris_cli.kernels.weights import Lora, Matrix
from iris_cli.models.loading import layout, single_file, storage
from iris_cli.models.loading.config import AGAIN, Config

# Our name for a weight, and the checkpoint's modules that stack into it, each with its shape.
Table = Mapping[str, Mapping[str, tuple[int, ...]]]


class Blocks(Protocol):
    """A list, or anything else that hands out blocks in order. Progress and streaming hook in here.

    A block's matrices may be gone once the next is asked for. Its vectors stay.
    """

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Layer]: ...


@dataclass(frozen=True)
class Weights:
    """A network's parameters. Each forward pass iterates over `blocks` once."""

    stem: Layer
    blocks: Blocks


class Checkpoint:
    def __init__(self, sources: layout.Sources, part: str) -> None:
        self.path = path = sources.path(part)
        self.tensors: dict[str, Matrix] = {}
        self.origins: dict[str, tuple[Path, str]] = {}  # each tensor's file, and its name there
        self.loras: dict[str, list[Lora]] = defaultdict(list)  # by module
        if path.is_dir():
            self.config, self.basis = Config(path / "config.json"), "config.json"
            for file in layout.weight_files(path, part):
                found = storage.read(file).tensors
                self.tensors |= found
                self.origins |= {name: (file, name) for name in found}
        else:
            stored, kind = storage.read(path), sources.family if part == "transformer" else part
            for name, (theirs, tensor) in single_file.extract(path, stored, kind).items():
                self.tensors[name], self.origins[name] = tensor, (path, theirs)
            values = single_file.config(path, kind, self.tensors, stored.metadata, sources.replaced_config(part))
            self.config, self.basis = Config(path, values), "the rest of the model"
        self.unused = set(self.tensors)

    def matrix(self, name: str, shape: tuple[int, ...]) -> Matrix:
        """Still packed, if it is stored so."""
        if name not in self.tensors:
            files = {file for file, _ in self.origins.values()}
            raise IrisError(f"{files.pop() if len(files) == 1 else self.path} lacks the tensor {name}; {AGAIN}")
        tensor, where = self.tensors[name], "{}: the tensor {}".format(*self.origins[name])
        if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
            raise IrisError(f"{where} is {list(tensor.shape)}, but {self.basis} implies {list(shape)}; {AGAIN}")
        self.unused.discard(name)
        if isinstance(tensor, Packed):
            return tensor if tensor.shape == shape else tensor.float().view(shape)
        if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise IrisError(f"{where} is stored as {tensor.dtype}; use a model in bf16, f16 or f32")
        return tensor.view(shape)

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        found = self.matrix(name, shape)
        return found.float() if isinstance(found, Packed) else found

    def layer(self, table: Table, prefix: str = "", *, bias: bool = False) -> Layer:
        layer = {}
        for ours, modules in table.items():
            parts: list[Matrix] = []
            loras = []
            for name, shape in modules.items():
                start = sum(map(len, parts))
                loras += [replace(each, start=start + each.start) for each in self.loras.get(prefix + name, ())]
                parts.append(self.matrix(f"{prefix}{name}.weight", shape))
            biases = [self.tensor(f"{prefix}{name}.bias", shape[:1]) for name, shape in modules.items() if bias]
            layer[ours] = Weight(tuple(parts), torch.cat(biases) if bias else None, None, tuple(loras))
        return layer

    def matrices(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the modules that a LoRA can change."""
        weights = ((name, tensor) for name, tensor in self.tensors.items() if name.endswith(".weight"))
        return {name.removesuffix(".weight"): tuple(tensor.shape) for name, tensor in weights if tensor.ndim == 2}

    def finish(self, *unneeded: str) -> None:
        """Refuse tensors that nothing took, apart from those with these prefixes: they would belong in the result."""
        for name in sorted(self.unused):
            if not name.startswith(unneeded):
                file, theirs = self.origins[name]
                raise IrisError(f"{file} holds the tensor {theirs}, which {self.basis} doesn't imply; {AGAIN}")


def fingerprint(tensors: Mapping[str, Matrix], samples: int = 16) -> bytes:
    """A digest of a few values from all over a network: enough to tell two models apart, and quick."""
    ordered = [tensors[name] for name in sorted(tensors)]
    digest = hashlib.sha256("".join(each.format for each in ordered if isinstance(each, Packed)).encode())
    for each in ordered[:: len(ordered) // samples + 1]:
        values = each[:1].float() if isinstance(each, Packed) else each
        digest.update(values.reshape(-1)[:64].float().numpy().tobytes())
    return digest.digest()
