"""Read a LoRA or LoKr file, in any trainer's naming, into LoRAs for a transformer's modules."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from iris_cli.errors import IrisError
from iris_cli.kernels.contract import Tensor
from iris_cli.kernels.weights import Lora, Weight
from iris_cli.models.loading import single_file, storage
from iris_cli.models.loading.config import Config
from iris_cli.models.loading.key_maps import KeyMap
from iris_cli.models.loading.network_kind import NetworkKind

KEY = re.compile(r"(.+)\.(?:(lora_[AB]|lora[._](?:down|up))(?:\.default\w*)?\.weight|(alpha|lokr_w[12](?:_[ab])?))")
ROLES = {"lora_A": "down", "lora_B": "up"}
# Trainers join a module's path with dots or with underscores, so all names are compared with underscores.
PREFIX = re.compile(r"(base_model|model|diffusion_model|transformer|unet|lora|lycoris)_+")


class LoraFile:
    def __init__(self, path: Path, scale: float, kinds: Collection[NetworkKind] = ()) -> None:
        self.path, self.scale, self.stored = path, scale, storage.read(path)
        self.tensors, metadata, _ = self.stored
        if not self.tensors or any(kind.prefix(self.tensors) is not None for kind in kinds):
            raise single_file.misplaced(path, self.tensors, "a LoRA", kinds)
        self.modules: dict[str, dict[str, Tensor]] = {}
        for name, tensor in sorted(self.tensors.items()):
            if not (match := KEY.fullmatch(name)):
                raise IrisError(f"{path}: the tensor {name} is no part of a plain LoRA or LoKr; use one of those")
            role = match[3] or ROLES.get(match[2], match[2][5:])
            self.modules.setdefault(match[1], {})[role] = tensor.float()
        self.settings = self._peft_settings(metadata)
        self.fingerprint = storage.fingerprint([self.stored], self.settings.values)

    def loras(self, shapes: Mapping[str, tuple[int, ...]], key_map: KeyMap) -> list[tuple[str, Lora]]:
        """For the matrices of these shapes, by diffusers' module names."""
        known = {_flat(name): targets for name, targets in key_map.items() if targets[0][0] in shapes}
        known |= {_flat(name): ((name, 0),) for name in shapes}
        found = {}
        for module in self.modules:
            name = _flat(module)
            while name not in known and (prefix := PREFIX.match(name)):
                name = name[prefix.end() :]
            if name not in known:
                raise self._foreign(f"the key {module} matches no matrix of the transformer")
            found[module] = name

        # Some files hold one change twice, fused and split. As in diffusers, the one under its own names counts.
        native = {known[name][0][0] for name in found.values() if name == _flat(known[name][0][0])}
        loras = []
        for module, name in found.items():
            targets, lora = known[name], self._lora(module)
            if name != _flat(targets[0][0]) and all(target in native for target, _ in targets):
                continue
            whole = [shapes[target] for target in dict(targets) if target in shapes]
            if lora.shape != (shape := (sum(rows for rows, _ in whole), whole[0][1])):
                raise self._foreign(f"the key {module} is for a {list(lora.shape)} matrix, not {list(shape)}")
            share = shape[0] // len(targets)
            for index, (target, position) in enumerate(targets):
                rows = range(index * share, (index + 1) * share)
                loras += [(target, piece) for piece in lora.moved(rows, position * share)]
        return loras

    def _foreign(self, fault: str) -> IrisError:
        return IrisError(f"{self.path}: {fault}; use a LoRA made for this model")

    def _lora(self, module: str) -> Lora:
        own = dict(self.modules[module])
        alpha, rank = own.pop("alpha", None), None
        broken = IrisError(f"{self.path}: the tensors of {module} don't make a LoRA; download or copy it again")
        if any(t.ndim != 2 or not t.numel() for t in own.values()) or (alpha is not None and alpha.numel() != 1):
            raise broken
        for whole in ("lokr_w1", "lokr_w2"):
            if f"{whole}_a" in own and f"{whole}_b" in own and own[f"{whole}_a"].shape[1] == len(own[f"{whole}_b"]):
                rank = len(own[f"{whole}_b"])
                own[whole] = own.pop(f"{whole}_a") @ own.pop(f"{whole}_b")
        if own.keys() == {"up", "down"} and own["up"].shape[1] == len(own["down"]):
            lora, rank = Lora(own["up"], own["down"]), len(own["down"])
        elif own.keys() == {"lokr_w1", "lokr_w2"}:
            lora = Lora(own["lokr_w1"], own["lokr_w2"], range(len(own["lokr_w1"]) * len(own["lokr_w2"])))
        else:
            raise broken
        factor = 1.0  # a LoKr of two full factors has no rank, and its alpha means nothing
        if rank is not None:
            factor = self._peft_factor(module, rank) if alpha is None else float(alpha) / rank
        return replace(lora, left=lora.left * (factor * self.scale))

    def _peft_settings(self, metadata: Mapping[str, Any]) -> Config:
        """diffusers keeps them in the file's header, and peft in a file beside it."""
        beside = self.path.with_name("adapter_config.json")
        if self.path.name == "adapter_model.safetensors" and beside.is_file():
            return Config(beside)
        try:
            values = json.loads(metadata.get("lora_adapter_metadata", "{}"))
            return Config(self.path, {name.removeprefix("transformer."): value for name, value in values.items()})
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise IrisError(f"{self.path}: lora_adapter_metadata is damaged; download or copy it again") from error

    def _peft_factor(self, module: str, rank: int) -> float:
        settings, pattern = self.settings, self.settings.get("alpha_pattern", {})
        if not isinstance(pattern, dict) or not all(re.fullmatch(r"[\w.-]+", name) for name in pattern):
            raise settings.fault("alpha_pattern", "plain module names")
        own = (value for name, value in pattern.items() if f".{module}".endswith(f".{name}"))
        alpha = Config(settings.path, {"lora_alpha": next(own, settings.get("lora_alpha"))}).number("lora_alpha", rank)
        return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


class LoraSet:
    """The LoRAs of an image. They are laid over a model's weights as those are used, and never become part of them."""

    def __init__(self, files: Sequence[LoraFile], shapes: Mapping[str, tuple[int, ...]], key_map: KeyMap) -> None:
        self.files, self.by_module = files, defaultdict[str, list[Lora]](list)
        self.fingerprint = storage.digest(*((file.fingerprint, float(file.scale)) for file in files))
        for file in files:
            for module, lora in file.loras(shapes, key_map):
                self.by_module[module].append(lora)

    def over(self, weight: Weight) -> tuple[Lora, ...]:
        """Those for the rows of a host weight."""
        return tuple(
            share
            for module, start in weight.modules
            for lora in self.by_module.get(module, ())
            for share in lora.moved(range(-start, weight.rows - start), 0)
        )


def _flat(name: str) -> str:
    return name.replace(".", "_")
