"""GGUF files, through the `gguf` package's reader."""

import math
import struct
from typing import Any

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField, ReaderTensor

from iris_cli.errors import IrisError
from iris_cli.kernels.quant.formats import FORMATS, Packed
from iris_cli.kernels.weights import Matrix
from iris_cli.models.loading.mapped_file import MappedFile

PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I64": torch.int64}
MAX_ENTRIES = 20_000  # of tensors, or of settings
MAX_STRINGS = 2_000_000  # in one list
KEPT_LIST = 8  # a longer one is a vocabulary, which the library would take many seconds to parse


class _Reader(GGUFReader):
    """Skips long lists, and checks each size in the header before anything loops over it."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise ValueError("its header describes more than the file holds")
        return super()._get(offset, dtype, count, override_order)

    def _build_fields(self, offs: int, count: int) -> int:
        if self.byte_order != "I":
            raise ValueError("it is in the other byte order")
        if max(count, self.fields["GGUF.tensor_count"].contents()) > MAX_ENTRIES:
            raise ValueError(f"its header claims over {MAX_ENTRIES} entries")
        return super()._build_fields(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = struct.unpack("<IQ", self._get(orig_offs, np.uint8, 12))
        end, data = orig_offs + 12, self.data.data
        if kind != GGUFValueType.STRING:
            if count <= KEPT_LIST and kind != GGUFValueType.ARRAY:
                return super()._get_field_parts(orig_offs, raw_type)
            end += self._get(end, self.gguf_scalar_to_np[GGUFValueType(kind)], count).nbytes
        elif count > MAX_STRINGS:
            raise ValueError(f"its header claims a list of {count} texts")
        else:
            for _ in range(count):
                end += 8 + int.from_bytes(data[end : end + 8], "little")
        return end - orig_offs, [self._get(orig_offs, np.uint8, end - orig_offs)], [], []

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        for field in fields:
            dims, number, offset = (part.tolist() for part in field.parts[3:])
            kind = GGMLQuantizationType(number[0]).name if number[0] in GGML_QUANT_SIZES else f"type {number[0]}"
            if kind not in PLAIN and kind not in FORMATS:
                raise _Unknown(field.name, kind)
            if not 0 < len(dims) <= 8 or max(math.prod(dims) // 8, *dims, *offset) > len(self.data):
                raise ValueError(f"its header claims an impossible size for {field.name}")
        super()._build_tensors(int(start_offs), fields)


class _Unknown(Exception):
    pass


def read(file: MappedFile) -> tuple[dict[str, Matrix], dict[str, Any]]:
    path = file.path
    try:
        reader = _Reader(path)
    except _Unknown as error:
        name, kind = error.args
        kinds = ", ".join(name for name in FORMATS if name.isupper())
        raise IrisError(f"{path}: the tensor {name} is quantised as {kind}; use a file in {kinds}") from None
    metadata = {name: field.contents() for name, field in reader.fields.items()}
    return {each.name: _tensor(file, each, metadata) for each in reader.tensors}, metadata


def _tensor(file: MappedFile, stored: ReaderTensor, metadata: dict[str, Any]) -> Matrix:
    kind, shape = stored.tensor_type.name, stored.shape.tolist()[::-1]
    wanted = metadata.get(f"comfy.gguf.orig_shape.{stored.name}", shape)
    if not isinstance(wanted, list) or any(type(size) is not int for size in wanted):
        raise ValueError(f"the original shape of {stored.name} is not a list of sizes")
    data = file.tensor(stored.name, stored.data_offset, stored.n_bytes, torch.uint8)
    if kind in PLAIN:
        return data.view(PLAIN[kind]).view(wanted)
    packed = Packed(kind, data.view(math.prod(shape[:-1]), -1))
    return packed if list(packed.shape) == wanted else packed.float().view(wanted)
