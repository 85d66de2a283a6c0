"""Join the FP8, int8 and NVFP4 weights of BFL's and ComfyUI's safetensors to the scales stored beside them."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from iris_cli.errors import IrisError
from iris_cli.kernels.quant.formats import RUN, Packed
from iris_cli.kernels.weights import Matrix

FP8 = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
FORMATS = {**FP8, torch.int8: "int8", torch.uint8: "nvfp4"}
MARKED = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "int8_tensorwise": "int8", "nvfp4": "nvfp4"}
# For quantised activations, a marker, and ComfyUI's choice of attention kernel.
UNNEEDED = ("input_scale", "scale_input", "scaled_fp8", "comfy_attention.config")
UNKNOWN = ("pre_quant_scale", "weight_scale_inv", "qweight", "weight.absmax", "weight_packed")  # AWQ, bitsandbytes, ...
PREFIX = re.compile(r"^(model\.)?(diffusion_model\.)?")
REMEDY = "use a file in bf16, FP8, int8, NVFP4 or GGUF"


def fold(path: Path, tensors: dict[str, Tensor], metadata: Mapping[str, str]) -> dict[str, Matrix]:
    if other := next((name for name in tensors if name.endswith(UNKNOWN)), None):
        raise IrisError(f"{path}: the tensor {other} belongs to a quantisation that Iris doesn't read; {REMEDY}")
    listed = _object(_object(json.loads(metadata.get("_quantization_metadata", "{}"))).get("layers", {}))
    markers = {PREFIX.sub("", name): marker for name, marker in listed.items()}
    rest = {name: tensor for name, tensor in tensors.items() if not name.endswith(UNNEEDED)}
    folded: dict[str, Matrix] = {}
    for module in [name.removesuffix(".weight") for name in rest if name.endswith(".weight")]:
        marker = markers.get(PREFIX.sub("", module), {})
        if (own := rest.pop(f"{module}.comfy_quant", None)) is not None:
            marker = json.loads(own.flatten().view(torch.uint8).numpy().tobytes().rstrip(b"\0"))
        marker = {"format": marker} if isinstance(marker, str) else _object(marker)
        if isinstance(nested := marker.get("params"), dict):  # as in ComfyUI, the top level comes first
            marker = nested | marker
        folded[f"{module}.weight"] = _weight(f"{path}: the tensor {module}.weight", module, rest, marker)
    return folded | {name: tensor.float() if tensor.dtype in FP8 else tensor for name, tensor in rest.items()}


def _object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("a description of its quantisation is not a JSON object")
    return value


def _weight(where: str, module: str, rest: dict[str, Tensor], marker: dict[str, Any]) -> Matrix:
    """Takes the module's weight and scales out of `rest`."""
    data = rest.pop(f"{module}.weight")
    scale = rest.pop(f"{module}.weight_scale", rest.pop(f"{module}.scale_weight", None))
    kind, named = FORMATS.get(data.dtype), marker.get("format")
    if named is not None and str(named) not in MARKED:
        raise IrisError(f"{where} is quantised as {str(named)[:40]}; {REMEDY}")
    if named and data.dtype == torch.uint8:  # some tools save FP8 as plain bytes
        kind = MARKED[named]
    if kind is None:  # older ComfyUI files give a scale of 1 to layers that they leave alone
        return data if scale is None or bool((scale.float() == 1).all()) else data.float() * _column(scale, data)
    if named and MARKED[named] != kind:
        raise ValueError(f"{module} is marked as {named} but stored as {data.dtype}")
    if scale is None and (named or data.dtype not in FP8):
        raise IrisError(f"{where} is stored as {data.dtype} without a scale; {REMEDY}")
    if kind == "nvfp4":
        assert scale is not None
        if (overall := rest.pop(f"{module}.weight_scale_2", None)) is None or data.ndim != 2 or data.shape[1] % 8:
            raise IrisError(f"{where} is in a 4-bit format other than NVFP4; {REMEDY}")
        return Packed(kind, data, _column(overall, data), _untiled(scale, len(data), 2 * data.shape[1] // RUN))
    if kind == "int8" and scale is not None and scale.numel() > 1 and not marker:
        raise IrisError(f"{where} is int8 with no marker to say whether it is rotated; use a file saved by ComfyUI")

    rotation = marker.get("convrot_groupsize", 256) if marker.get("convrot") else 0
    if rotation and (rotation not in (16, 64, 256, 1024) or data.ndim != 2 or data.shape[1] % rotation):
        raise ValueError(f"{module} can't be rotated in groups of {rotation}")
    scales = None if scale is None else _column(scale, data)
    if data.ndim == 2 and data.shape[1] % RUN == 0:
        return Packed(kind, data.view(torch.uint8), scales, rotation=int(rotation))
    values = data.view({name: dtype for dtype, name in FORMATS.items()}[kind]).float()
    return values if scales is None else values * scales


def _column(scale: Tensor, data: Tensor) -> Tensor:
    """One scale for each row."""
    return scale.float().reshape(-1).expand(len(data)).contiguous().view(-1, *[1] * (data.ndim - 1))


def _untiled(scales: Tensor, rows: int, cols: int) -> Tensor:
    """NVFP4's scales are stored as cuBLAS reads them: in padded tiles of 128 x 4, whose rows are interleaved."""
    tiles = scales.view(torch.uint8).view(-(-rows // 128), -(-cols // 4), 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).flatten(3).flatten(0, 2)[:rows, :cols].contiguous()
