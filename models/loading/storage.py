"""Map the tensors of one safetensors or GGUF file. Quantised matrices stay as they are stored."""

import errno
import hashlib
import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from iris_cli.errors import IrisError, first_line
from iris_cli.kernels.quant.formats import Matrix, Packed, find_format
from iris_cli.models.loading import header, layout, scaled
from iris_cli.models.loading.header import TensorInfo
from iris_cli.models.loading.mapped_file import MappedFile

DTYPES = {"BF16": torch.bfloat16, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "BOOL": torch.bool}
DTYPES |= {f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)}
DTYPES |= {
    f"{kind[0].upper()}{bits}": getattr(torch, f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}
DTYPES["F8_E8M0"] = torch.uint8  # exponents, which only ever scale a weight
PAGING_FILE_TOO_SMALL = 1455  # Windows' error
DECODING_METADATA = ("_quantization_metadata", "lora_adapter_metadata")  # the entries that change what tensors mean


class Stored(NamedTuple):
    tensors: dict[str, Matrix]
    metadata: dict[str, Any]
    file: MappedFile


def read(path: Path) -> Stored:
    try:
        with header.naming_damage(path):
            container, file = layout.container(path), MappedFile.open(path)
            try:
                listed, metadata = header.parse(path, file, container)
            except Exception:
                file.discard()
                raise
            if container == "gguf":
                return Stored({name: _of_gguf(file, name, each) for name, each in listed.items()}, metadata, file)
            tensors = {name: _plain(file, name, each) for name, each in listed.items()}
            return Stored(scaled.fold(path, tensors, metadata), metadata, file)
    except OSError as error:
        remedy = "check the file and its drive"
        if error.errno == errno.ENOMEM or getattr(error, "winerror", None) == PAGING_FILE_TOO_SMALL:
            remedy = "close other programs, or enlarge the system's paging file or swap"
        raise IrisError(f"can't map {path} into memory ({first_line(error)}); {remedy}") from error


def _plain(file: MappedFile, name: str, info: TensorInfo) -> torch.Tensor:
    if (dtype := DTYPES.get(info.type)) is None:
        raise IrisError(f"{file.path}: the tensor {name} is stored as {info.type[:20]!r}; {scaled.REMEDY}", "bad_file")
    if math.prod(info.shape) * dtype.itemsize != info.size:
        raise ValueError(f"its header's entry for {name[:100]!r} makes no sense")
    return file.tensor(name, info.start, info.size, dtype).view(info.shape)


def _of_gguf(file: MappedFile, name: str, info: TensorInfo) -> Matrix:
    if info.type in DTYPES:
        return _plain(file, name, info)
    if (form := find_format(info.type)) is None:
        remedy = "use a file in another type, such as Q8_0 or Q4_K"
        raise IrisError(f"{file.path}: the tensor {name} is quantised as {info.type}; {remedy}", "bad_file")
    data = file.tensor(name, info.start, info.size, torch.uint8)
    if len(info.shape) == 2 and not info.reshaped:
        return Packed(info.type, data.view(info.shape[0], -1))
    return Packed(info.type, data.view(-1, form.size)).float().view(info.shape)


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
