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
from iris_cli.kernels.weights import Matrix
from iris_cli.models.loading import layout, scaled
from iris_cli.models.loading.mapped_file import MappedFile

DTYPES = {"BF16": torch.bfloat16, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "BOOL": torch.bool}
DTYPES |= {f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)}
DTYPES |= {
    f"{kind[0].upper()}{bits}": getattr(torch, f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}
MAX_HEADER = 100_000_000  # bytes, as the format lays down
MAX_SPARE = 16 << 20  # bytes of padding or of a signature. More is the sign of a download that resumed wrongly
PAGING_FILE_TOO_SMALL = 1455  # Windows' error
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
    except OSError as error:
        remedy = "check the file and its drive"
        if error.errno == errno.ENOMEM or getattr(error, "winerror", None) == PAGING_FILE_TOO_SMALL:
            remedy = "close other programs, or enlarge the system's paging file or swap"
        raise IrisError(f"can't map {path} into memory ({first_line(error)}); {remedy}") from error
    except (RuntimeError, ValueError, LookupError, OverflowError) as error:
        raise IrisError(f"{path} is truncated or damaged ({first_line(error)}); download or copy it again") from error


def _read_safetensors(file: MappedFile) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The safetensors library would map the whole file again, copy-on-write, only to check the header."""
    data = 8 + int.from_bytes(file[:8], "little")
    if data > min(len(file), MAX_HEADER):
        raise ValueError("its header is too long")
    if not isinstance(header := json.loads(file[8:data].decode()), dict):
        raise ValueError("its header is not a table")
    metadata = {} if (given := header.pop("__metadata__", None)) is None else given
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its metadata is not text")
    tensors = {name: _tensor(file, data, name, header[name]) for name in sorted(header)}
    spare = len(file) - data - sum(size for _, size in file.spans.values())
    if spare > MAX_SPARE:
        raise ValueError(f"{spare} of its bytes belong to no tensor")
    for start, size in sorted(span for span in file.spans.values() if span[1]):
        if start < data:
            raise ValueError("its tensors overlap")
        data = start + size
    return tensors, metadata


def _tensor(file: MappedFile, data: int, name: str, entry: object) -> torch.Tensor:
    match entry:
        case {"dtype": str(kind)} if kind not in DTYPES:
            raise IrisError(f"{file.path}: the tensor {name} is stored as {kind}; {scaled.REMEDY}")
        case {"dtype": str(kind), "shape": [*shape], "data_offsets": [start, end]} if (
            all(type(number) is int and 0 <= number < 2**63 for number in (*shape, start, end))
            and math.prod(shape) * DTYPES[kind].itemsize == end - start
        ):
            if data + end > len(file):
                raise ValueError("its header describes more than the file holds")
            return file.tensor(name, data + start, end - start, DTYPES[kind]).view(shape)
    raise ValueError(f"its header's entry for {name} makes no sense")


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
