"""Map the tensors of one safetensors or GGUF file. Quantised matrices stay as they are stored."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from iris_cli.errors import IrisError, first_line
from iris_cli.kernels.weights import Matrix
from iris_cli.models.loading import layout, scaled
from iris_cli.models.loading.mapped_file import MappedFile

DTYPES = {"BF16": torch.bfloat16, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "BOOL": torch.bool}
DTYPES |= {f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)}
DTYPES |= {
    f"{kind[0].upper()}{bits}": getattr(torch, f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}
DECODING_METADATA = ("_quantization_metadata", "lora_adapter_metadata")  # the entries that change what tensors mean


class Stored(NamedTuple):
    tensors: dict[str, Matrix]
    metadata: dict[str, Any]
    file: MappedFile


def read(path: Path) -> Stored:
    try:
        container, file = layout.container(path), MappedFile.open(path)
        if container == "gguf":
            from iris_cli.models.loading import gguf_file  # its library takes a while to import

            return Stored(*gguf_file.read(file), file)
        tensors, metadata = _read_safetensors(file)
        return Stored(scaled.fold(path, tensors, metadata), metadata, file)
    except (SafetensorError, OSError, RuntimeError, ValueError, LookupError, OverflowError) as error:
        raise IrisError(f"{path} is truncated or damaged ({first_line(error)}); download or copy it again") from error


def _read_safetensors(file: MappedFile) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The library checks the header. The tensors are views of our own map, which outlives a write to the file."""
    with safe_open(file.path, framework="numpy") as checked:
        names, metadata = checked.keys(), checked.metadata() or {}
    data = 8 + int.from_bytes(file[:8], "little")
    header, tensors = json.loads(file[8:data]), {}
    for name in names:
        (start, end), kind = header[name]["data_offsets"], header[name]["dtype"]
        if kind not in DTYPES:
            raise IrisError(f"{file.path}: the tensor {name} is stored as {kind}; {scaled.REMEDY}")
        tensors[name] = file.tensor(name, data + start, end - start, DTYPES[kind]).view(header[name]["shape"])
    return tensors, metadata


def fingerprint(files: Iterable[Stored], *configs: dict[str, Any]) -> str:
    """Of every tensor in the files, however they are sharded, and of the configs, whichever release saved them."""
    checksums: dict[str, object] = {}
    for stored in files:
        checksums |= stored.file.checksums
        checksums |= {name: stored.metadata[name] for name in DECODING_METADATA if name in stored.metadata}
    kept = [{key: each[key] for key in each if not key.endswith(("_version", "_name_or_path"))} for each in configs]
    return digest(json.dumps([checksums, kept], sort_keys=True))


def digest(*texts: object) -> str:
    return hashlib.sha256(" ".join(map(str, texts)).encode()).hexdigest()[:16]
