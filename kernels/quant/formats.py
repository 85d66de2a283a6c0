"""Quantised matrices as their files store them, and how to dequantise each format in plain torch.

native/formats.h decodes the same formats for the tuned backends.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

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
    return torch.arange(256, dtype=torch.uint8).view(dtype).float().to(data.device)[data.long()]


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
    run_scales: Tensor | None = None  # NVFP4's: an E4M3 byte for each run
    rotation: int = 0  # unless 0, each group of so many columns is finally multiplied by `rotation_matrix`

    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        form = FORMATS[self.format]
        return len(self.data), self.data.shape[1] // form.size * form.values

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.data, self.scales, self.run_scales) if each is not None)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: slice | list[int]) -> "Packed":
        return self.map(lambda tensor: tensor[rows])

    def split(self, rows: int) -> list["Packed"]:
        return [self[start : start + rows] for start in range(0, len(self), rows)]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Packed":
        scales, run_scales = (None if each is None else change(each) for each in (self.scales, self.run_scales))
        return replace(self, data=change(self.data), scales=scales, run_scales=run_scales)

    def float(self) -> Tensor:
        form = FORMATS[self.format]
        values = form.decode(self.data.reshape(-1, form.size)).reshape(self.shape)
        if self.run_scales is not None:
            values = _times(values, _fp8(self.run_scales)).flatten(1)
        if self.scales is not None:
            values = values * self.scales
        if self.rotation:
            values = values.view(-1, self.rotation) @ rotation_matrix(self.rotation).to(values.device)
        return values.view(self.shape)
