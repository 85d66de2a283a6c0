"""Quantised matrices as their files store them, and how to dequantise each format in plain torch.

The tuned backends have a kernel for each of `FORMATS`, in native/formats.h and vulkan/dequantize.wgsl. A rare format
has none: its decoder turns it into one of those formats, or into plain values, so it works on every backend.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

BY_ROW = ("data", "scales", "run_scales")  # the tensors of a `Packed` that have a row for each of its own
RUN = 16  # a packed matrix's width is a multiple of this, and such a run of values has one scale in every format
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_LEVELS = tuple(sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))


def _bits(data: Tensor, width: int, run: int) -> Tensor:
    """Fields of `width` bits: the lowest of each of `run` bytes, then their next ones, and so on to the next run."""
    shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=data.device)[:, None]
    shifted: Tensor = data.unflatten(1, (-1, 1, run)) >> shifts
    return shifted.bitwise_and(2**width - 1).flatten(1).float()


def _half(block: Tensor, at: int) -> Tensor:
    return block[:, at : at + 2].clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def _times(codes: Tensor, scales: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Each scale and offset serves an equal share of a block's codes."""
    values: Tensor = codes.unflatten(1, (scales.shape[1], -1)) * scales[..., None]
    return values if offsets is None else values + offsets[..., None]


def _look_up(levels: tuple[float, ...], codes: Tensor) -> Tensor:
    return torch.tensor(levels, dtype=torch.float32, device=codes.device)[codes.long()]


def _five_bits(block: Tensor) -> Tensor:
    return _bits(block[:, -16:], 4, 16) + 16 * _bits(block[:, -20:-16], 1, 1)


def _q2_k(b: Tensor) -> Tensor:
    return _times(_bits(b[:, 16:80], 2, 32), _half(b, 80) * (b[:, :16] & 15), -_half(b, 82) * (b[:, :16] >> 4))


def _q3_k(b: Tensor) -> Tensor:
    scales = _bits(b[:, 96:104], 4, 8) + 16 * _bits(b[:, 104:108], 2, 4) - 32
    return _times(_bits(b[:, 32:96], 2, 32) + 4 * _bits(b[:, :32], 1, 32) - 4, _half(b, 108) * scales)


def _q45_k(b: Tensor) -> Tensor:
    codes = _bits(b[:, -128:], 4, 32) + (16 * _bits(b[:, 16:48], 1, 32) if b.shape[1] == 176 else 0)
    scales, offsets = (
        torch.cat([first & 63, rest | first >> 6 << 4], 1)
        for first, rest in ((b[:, 4:8], b[:, 12:16] & 15), (b[:, 8:12], b[:, 12:16] >> 4))
    )
    return _times(codes, _half(b, 0) * scales, -_half(b, 2) * offsets)


def _q6_k(b: Tensor) -> Tensor:
    codes = _bits(b[:, :128], 4, 64) + 16 * _bits(b[:, 128:192], 2, 32) - 32
    return _times(codes, _half(b, 208) * b[:, 192:208].view(torch.int8))


def _iq4_xs(b: Tensor) -> Tensor:
    scales = _bits(b[:, 4:8], 4, 1) + 16 * _bits(b[:, 2:4], 2, 1) - 32
    return _times(_look_up(IQ4_LEVELS, _bits(b[:, 8:], 4, 16)), _half(b, 0) * scales)


def _fp8(data: Tensor, dtype: torch.dtype = torch.float8_e4m3fn) -> Tensor:
    """By table, since not every device has these types."""
    return _byte_values(dtype, data.device)[data.long()]


@cache
def _byte_values(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(256, dtype=torch.uint8).view(dtype).float().to(device)


class Format(NamedTuple):
    values: int  # in a block
    size: int  # of a block, in bytes
    decode: Callable[[Tensor], Tensor]  # from one block a row


# In the order of `Format` in native/formats.h. The names in capitals are GGUF's.
FORMATS = {
    "e4m3": Format(RUN, RUN, _fp8),
    "e5m2": Format(RUN, RUN, lambda b: _fp8(b, torch.float8_e5m2)),
    "int8": Format(RUN, RUN, lambda b: b.view(torch.int8).float()),
    "nvfp4": Format(16, 8, lambda b: _look_up(FP4_LEVELS, torch.stack([b >> 4, b & 15], 2))),
    "Q8_0": Format(32, 34, lambda b: _half(b, 0) * b[:, 2:].view(torch.int8)),
    "Q4_0": Format(32, 18, lambda b: _half(b, 0) * (_bits(b[:, 2:], 4, 16) - 8)),
    "Q4_1": Format(32, 20, lambda b: _half(b, 0) * _bits(b[:, 4:], 4, 16) + _half(b, 2)),
    "Q5_0": Format(32, 22, lambda b: _half(b, 0) * (_five_bits(b) - 16)),
    "Q5_1": Format(32, 24, lambda b: _half(b, 0) * _five_bits(b) + _half(b, 2)),
    "Q2_K": Format(256, 84, _q2_k),
    "Q3_K": Format(256, 110, _q3_k),
    "Q4_K": Format(256, 144, _q45_k),
    "Q5_K": Format(256, 176, _q45_k),
    "Q6_K": Format(256, 210, _q6_k),
    "IQ4_NL": Format(32, 18, lambda b: _half(b, 0) * _look_up(IQ4_LEVELS, _bits(b[:, 2:], 4, 16))),
    "IQ4_XS": Format(256, 136, _iq4_xs),
}


@lru_cache(maxsize=4)
def rotation_matrix(size: int) -> Tensor:
    """ComfyUI's ConvRot: a Kronecker power of a regular Hadamard matrix of order 4. It is its own inverse."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix, 0.5 - torch.eye(4).flip(0))
    return matrix


@dataclass(frozen=True)
class Packed:
    """A matrix whose every row is whole blocks of bytes."""

    format: str
    data: Tensor
    scales: Tensor | None = None  # an f32 column, which multiplies the rows
    run_scales: Tensor | None = None  # one for each run of a row, as the format has them. NVFP4's are E4M3 bytes
    rotation: int = 0  # unless 0, each group of so many columns is then multiplied by `rotation_matrix`
    column_scales: Tensor | None = None  # an f32 row, which finally multiplies the columns
    levels: Tensor | None = None  # an f32 row with the value of each code, where the file gives those

    ndim = 2

    @property
    def form(self) -> "Format | RareFormat":
        found = find_format(self.format)
        assert found is not None
        return found

    @property
    def rare(self) -> bool:
        return self.format not in FORMATS

    @property
    def on_host(self) -> bool:
        return isinstance(form := self.form, RareFormat) and form.on_host

    @property
    def shape(self) -> tuple[int, int]:
        form = self.form
        return len(self.data), self.data.shape[1] // form.size * form.values

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in vars(self).values() if isinstance(each, Tensor))

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: slice | list[int]) -> "Packed":
        return self.map_rows(lambda tensor: tensor[rows])

    def split(self, rows: int) -> list["Packed"]:
        return [self[start : start + rows] for start in range(0, len(self), rows)]

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> "Packed":
        scales, run_scales = (None if each is None else change(each) for each in (self.scales, self.run_scales))
        return replace(self, data=change(self.data), scales=scales, run_scales=run_scales)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Packed":
        if self.column_scales is self.levels is None:
            return self.map_rows(change)
        columns, levels = (None if each is None else change(each) for each in (self.column_scales, self.levels))
        return replace(self.map_rows(change), column_scales=columns, levels=levels)

    def common(self) -> "Matrix":
        """The same matrix, exactly, in a form that every backend has a kernel for."""
        if isinstance(form := self.form, Format):
            return self
        decoded = form.decode(self)
        return decoded if isinstance(decoded, Packed) else self._finish(decoded)

    def float(self) -> Tensor:
        if isinstance(form := self.form, RareFormat):
            return self.common().float()
        values = form.decode(self.data.reshape(-1, form.size)).reshape(self.shape)
        if self.run_scales is not None:
            values = _times(values, _fp8(self.run_scales)).flatten(1)
        return self._finish(values)

    def _finish(self, values: Tensor) -> Tensor:
        if self.scales is not None:
            values = values * self.scales
        if self.rotation:
            values = values.float().view(-1, self.rotation) @ rotation_matrix(self.rotation).to(values.device)
        values = values.view(self.shape)
        return values if self.column_scales is None else values * self.column_scales


Matrix = Tensor | Packed


class RareFormat(NamedTuple):
    values: int
    size: int  # of so many values, in bytes
    decode: Callable[[Packed], Matrix]  # to one of `FORMATS`, or to its values before any scales of rows and columns
    on_host: bool = False  # the decoder isn't torch's, so it runs once, as the weight is placed


def _fields(data: Tensor, width: int) -> Tensor:
    """Each byte's fields of `width` bits side by side, the lowest first."""
    return torch.stack([data >> shift & 2**width - 1 for shift in range(0, 8, width)], 2).flatten(1)


def _as_int8(packed: Packed, values: Tensor) -> Packed:
    return replace(packed, format="int8", data=values.to(torch.int8).view(torch.uint8), run_scales=None, levels=None)


def _grouped(packed: Packed, bits: int) -> Packed:
    """A code's level, times its group's scale, rounds to an int8. Six bits are all the nibbles, then the top pairs."""
    assert packed.levels is not None and packed.run_scales is not None
    nibbles = packed.shape[1] // 2
    codes = _fields(packed.data[:, :nibbles], 4)
    if bits == 6:
        codes |= _fields(packed.data[:, nibbles:], 2) << 4
    runs = _fp8(packed.run_scales) if packed.run_scales.itemsize == 1 else packed.run_scales.float()
    return _as_int8(packed, _times(packed.levels[0][codes.long()], runs).flatten(1).round_().clamp_(-127, 127))


def _mxfp8(packed: Packed) -> Tensor:
    """Each run's scale is a power of two, so bf16 holds the products exactly."""
    assert packed.run_scales is not None
    powers = (packed.run_scales.int() << 23).view(torch.float32)
    return _times(_fp8(packed.data), powers).flatten(1).bfloat16()


RARE_FORMATS = {
    "mxfp8": RareFormat(32, 32, _mxfp8),
    "int4": RareFormat(RUN, 8, lambda p: _as_int8(p, (_fields(p.data, 4) ^ 8).view(torch.int8) - 8)),
    "grouped_int4": RareFormat(RUN, 8, partial(_grouped, bits=4)),
    "grouped_int6": RareFormat(RUN, 12, partial(_grouped, bits=6)),
    "nvfp4_modelopt": RareFormat(RUN, 8, lambda p: replace(p, format="nvfp4", data=p.data << 4 | p.data >> 4)),
}


@cache
def find_format(name: str) -> Format | RareFormat | None:
    """One of the tables', or any other GGUF type that the gguf package can decode."""
    if found := FORMATS.get(name) or RARE_FORMATS.get(name):
        return found
    import gguf  # it takes a while

    if (kind := gguf.GGMLQuantizationType.__members__.get(name)) is None:
        return None

    def decode(packed: Packed) -> Tensor:
        return torch.from_numpy(gguf.dequantize(packed.data.numpy(), kind))

    values, size = gguf.GGML_QUANT_SIZES[kind]
    try:
        decode(Packed(name, torch.zeros(1, size, dtype=torch.uint8)))
    except NotImplementedError:
        return None
    return RareFormat(values, size, decode, on_host=True)
