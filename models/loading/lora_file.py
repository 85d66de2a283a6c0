"""Read a LoRA file of any kind, in any trainer's naming, into what it does to each module that it names."""

import json
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from iris_cli.errors import IrisError
from iris_cli.kernels.contract import Packed, Tensor
from iris_cli.kernels.weights import Loha, Lokr, Lora
from iris_cli.models.loading import single_file, storage
from iris_cli.models.loading.config import Config
from iris_cli.models.loading.finite import is_finite
from iris_cli.models.loading.network_kind import NetworkKind

ADAPTER = r"(?:\.(?!weight$|bias$)[\w-]+)?"  # peft's name for one, which is mostly `default`
# What follows a module's name, by the role of that tensor.
ROLES = {
    "down": rf"(?:lora_A{ADAPTER}|lora(?:_linear_layer)?[._]down{ADAPTER})(?:\.weight)?",
    "up": rf"(?:lora_B{ADAPTER}|lora(?:_linear_layer)?[._]up{ADAPTER})(?:\.weight)?",
    "up_bias": rf"lora_B{ADAPTER}\.bias",
    "magnitude": rf"dora_scale|magnitude|lora_magnitude_vector{ADAPTER}(?:\.weight)?",
    "diff": "diff|w_norm",
    "diff_b": "diff_b|b_norm",
    "alpha": "alpha",
    **{f"lokr_w{n}{end}": f"lokr_w{n}{end}{ADAPTER}" for n in "12" for end in ("", "_a", "_b")},
    **{f"hada_w{n}{end}": f"hada_w{n}{end}{ADAPTER}" for n in "12" for end in ("_a", "_b")},
}
KEY = re.compile(r"(?P<module>.+?)(?:\.|_(?=lora\.))(?:" + "|".join(f"(?P<{k}>{v})" for k, v in ROLES.items()) + ")")
TEXT = "text_encoder."  # before its modules and its settings, in the files of diffusers
HALVES = (torch.bfloat16, torch.float16)
COPIED = 1 << 30  # bytes of a file up to which it is copied into memory, and then is free to be replaced
REMEDY = "use a LoRA, LoKr, LoHa or DoRA made for this model"


class Adapter(NamedTuple):
    """What a file does to one module, at a scale of 1."""

    lora: Lora | None
    magnitude: Tensor | None  # a DoRA's: a column for the norms of the rows, or a row for those of the columns
    diff: Tensor | None  # of a matrix or a vector
    bias: Tensor | None


class LoraFile:
    def __init__(self, path: Path, kinds: Collection[NetworkKind] = ()) -> None:
        stored = storage.read(path)
        if not stored.tensors or any(kind.prefix(stored.tensors) is not None for kind in kinds):
            raise single_file.misplaced(path, stored.tensors, "a LoRA", kinds)
        self.path, self.mapped = path, stored.file if len(stored.file) > COPIED else None
        self.settings = self._peft_settings(stored.metadata)
        self.fingerprint = storage.fingerprint([stored], self.settings.values)
        self.tensors = stored.tensors
        if self.mapped is None:
            self.tensors = {
                name: t.map(Tensor.clone) if isinstance(t, Packed) else t.clone() for name, t in self.tensors.items()
            }
        if stored.file.was_written():
            raise self.fault("it was written to while Iris read it", "try again once it is saved")
        modules: dict[str, dict[str, Tensor]] = {}
        for name, tensor in sorted(self.tensors.items()):
            if not (match := KEY.fullmatch(name)):
                raise self.fault(f"the tensor {name} is of a kind of adapter that Iris doesn't read")
            if (role := str(match.lastgroup)) in (own := modules.setdefault(match["module"], {})):
                raise self.fault(f"it holds several adapters for {match['module']}", "save each to a file of its own")
            if not is_finite(tensor):
                raise self.fault(f"the tensor {name} is damaged, with NaN or infinity in it", "use another checkpoint")
            own[role] = tensor if isinstance(tensor, Tensor) and tensor.dtype in HALVES else tensor.float()
        self.adapters = {module: self._adapter(module, own) for module, own in modules.items()}

    def fault(self, fault: str, remedy: str = REMEDY) -> IrisError:
        return IrisError(f"{self.path}: {fault}; {remedy}", "bad_file")

    def _adapter(self, module: str, own: dict[str, Tensor]) -> Adapter:
        alpha, magnitude, diff, bias, up_bias = (
            own.pop(role, None) for role in ("alpha", "magnitude", "diff", "diff_b", "up_bias")
        )
        broken = self.fault(f"the tensors of {module} don't make a LoRA")
        if any(t.ndim != 2 or not t.numel() for t in own.values()) or (alpha is not None and alpha.numel() != 1):
            raise broken
        if not own:
            if magnitude is not None or up_bias is not None or (diff is None and bias is None):
                raise broken
            return Adapter(None, None, diff, bias)

        def pair(left: str, right: str) -> tuple[Tensor, Tensor]:
            if not {left, right} <= own.keys() or own[left].shape[1] != len(own[right]):
                raise broken
            return own.pop(left), own.pop(right)

        def scale(rank: int) -> float:
            return self._peft_scale(module, rank) if alpha is None else float(alpha) / rank

        if "up" in own:
            up, down = pair("up", "down")
            lora = Lora(up, down, scale=scale(len(down)))
        elif "hada_w1_a" in own:
            first, second = pair("hada_w1_a", "hada_w1_b"), pair("hada_w2_a", "hada_w2_b")
            lora = Loha(*first, *second, scale=scale(len(first[1])))
            if Lora(*second).shape != lora.shape:
                raise broken
        else:
            factors, factor = [], 1.0  # a LoKr of two full factors has no rank, and its alpha means nothing
            for name in ("lokr_w1", "lokr_w2"):
                if name not in own:
                    a, b = pair(f"{name}_a", f"{name}_b")
                    own[name], factor = a.float() @ b.float(), scale(len(b))
                factors.append(own.pop(name))
            lora = Lokr(factors[0], factors[1], range(len(factors[0]) * len(factors[1])), scale=factor)
        if own or (up_bias is not None and bias is not None):
            raise broken
        if magnitude is not None:
            magnitude = magnitude.float()[:, None] if magnitude.ndim == 1 else magnitude.float()
            if magnitude.shape not in ((lora.shape[0], 1), (1, lora.shape[1])):
                raise broken
        return Adapter(lora, magnitude, diff, bias if up_bias is None else up_bias.float() * lora.scale)

    def _peft_settings(self, metadata: Mapping[str, Any]) -> Config:
        """diffusers keeps them in the file's header, and peft in a file beside it."""
        if beside := settings_file(self.path):
            return Config(beside)
        try:
            values = json.loads(metadata.get("lora_adapter_metadata", "{}"))
            return Config(self.path, {name.removeprefix("transformer."): value for name, value in values.items()})
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise self.fault("its lora_adapter_metadata is not a JSON object") from error

    def _peft_scale(self, module: str, rank: int) -> float:
        settings = self.settings
        if module.startswith(TEXT) and (
            own := {k[len(TEXT) :]: v for k, v in settings.values.items() if k.startswith(TEXT)}
        ):
            settings = Config(settings.path, own)
        pattern = settings.get("alpha_pattern", {})
        if not isinstance(pattern, dict) or not all(re.fullmatch(r"[\w.-]+", name) for name in pattern):
            raise settings.fault("alpha_pattern", "plain module names")
        found = (value for name, value in pattern.items() if f".{module}".endswith(f".{name}"))
        alpha = Config(settings.path, {"lora_alpha": next(found, settings.get("lora_alpha"))}).number(
            "lora_alpha", rank
        )
        return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def settings_file(path: Path) -> Path | None:
    beside = path.with_name("adapter_config.json")
    return beside if path.name == "adapter_model.safetensors" and beside.is_file() else None
