"""Decoders in plain torch for the blocks of quantised formats. Each takes bytes, one block a row."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_LEVELS = tuple(sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))


def bits(data: Tensor, width: int, run: int) -> Tensor:
    """Fields of `width` bits: the lowest of each of `run` bytes, then their next ones, and so on to the next run."""
    shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=data.device)[:, None]
    shifted: Tensor = data.unflatten(1, (-1, 1, run)) >> shifts
    return shifted.bitwise_and(2**width - 1).flatten(1).float()


def fields(data: Tensor, width: int) -> Tensor:
    """Each byte's fields of `width` bits side by side, the lowest first."""
    return torch.stack([data >> shift & 2**width - 1 for shift in range(0, 8, width)], 2).flatten(1)


def half(block: Tensor, at: int) -> Tensor:
    return block[:, at : at + 2].clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def times(codes: Tensor, scales: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Each scale and offset serves an equal share of a block's codes."""
    values: Tensor = codes.unflatten(1, (scales.shape[1], -1)) * scales[..., None]
    return values if offsets is None else values + offsets[..., None]


def pick(table: Tensor, codes: Tensor) -> Tensor:
    """`table[codes]`, in a fraction of the time."""
    return table.index_select(0, codes.int().flatten()).view(codes.shape)


def look_up(levels: tuple[float, ...], codes: Tensor) -> Tensor:
    return torch.tensor(levels, dtype=torch.float32, device=codes.device)[codes.long()]


def five_bits(block: Tensor) -> Tensor:
    return bits(block[:, -16:], 4, 16) + 16 * bits(block[:, -20:-16], 1, 1)


def q2_k(b: Tensor) -> Tensor:
    return times(bits(b[:, 16:80], 2, 32), half(b, 80) * (b[:, :16] & 15), -half(b, 82) * (b[:, :16] >> 4))


def q3_k(b: Tensor) -> Tensor:
    scales = bits(b[:, 96:104], 4, 8) + 16 * bits(b[:, 104:108], 2, 4) - 32
    return times(bits(b[:, 32:96], 2, 32) + 4 * bits(b[:, :32], 1, 32) - 4, half(b, 108) * scales)


def q45_k(b: Tensor) -> Tensor:
    codes = bits(b[:, -128:], 4, 32) + (16 * bits(b[:, 16:48], 1, 32) if b.shape[1] == 176 else 0)
    scales, offsets = (
        torch.cat([first & 63, rest | first >> 6 << 4], 1)
        for first, rest in ((b[:, 4:8], b[:, 12:16] & 15), (b[:, 8:12], b[:, 12:16] >> 4))
    )
    return times(codes, half(b, 0) * scales, -half(b, 2) * offsets)


def q6_k(b: Tensor) -> Tensor:
    codes = bits(b[:, :128], 4, 64) + 16 * bits(b[:, 128:192], 2, 32) - 32
    return times(codes, half(b, 208) * b[:, 192:208].view(torch.int8))


def iq4_xs(b: Tensor) -> Tensor:
    scales = bits(b[:, 4:8], 4, 1) + 16 * bits(b[:, 2:4], 2, 1) - 32
    return times(look_up(IQ4_LEVELS, bits(b[:, 8:], 4, 16)), half(b, 0) * scales)


def fp8(data: Tensor, dtype: torch.dtype = torch.float8_e4m3fn) -> Tensor:
    """By table, since not every device has these types."""
    return pick(_byte_values(dtype, data.device), data)


@cache
def _byte_values(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(256, dtype=torch.uint8).view(dtype).float().to(device)


@cache
def _grid(name: str, device: torch.device) -> Tensor:
    """The runs of magnitudes that an IQ type's codes stand for, which the gguf package carries."""
    from gguf import quants  # it takes a while to import

    kind = getattr(quants, name)
    kind.init_grid()
    return torch.tensor(kind.grid[0, 0], device=device)


@cache
def _signs(device: torch.device) -> Tensor:
    return (1 - 2 * bits(torch.arange(256, dtype=torch.uint8)[:, None], 1, 1)).to(device)


def _from_grid(name: str, codes: Tensor, signs: Tensor, scales: Tensor) -> Tensor:
    """Each of `signs` is a byte, with a bit for each of eight values."""
    magnitudes = F.embedding(codes.int(), _grid(name, codes.device)).flatten(1)
    return times(magnitudes.mul_(F.embedding(signs.int(), _signs(codes.device)).flatten(1)), scales)


def _with_parity(signs: Tensor) -> Tensor:
    """Seven signs are stored. The eighth makes the number of negative values even."""
    odd = signs ^ signs >> 4
    odd ^= odd >> 2
    return signs | ((odd ^ odd >> 1) & 1) << 7


def _integers(data: Tensor, dtype: torch.dtype) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(dtype).int()


def _xxs(name: str, codes: Tensor, words: Tensor, step: Tensor) -> Tensor:
    """A word holds four times seven signs, and then the scale of their 32 values."""
    signs = torch.stack([words >> shift & 127 for shift in range(0, 28, 7)], 2).flatten(1)
    return _from_grid(name, codes, _with_parity(signs), step * ((words >> 28 & 15) + 0.5))


def iq2_xxs(b: Tensor) -> Tensor:
    codes, words = (each.flatten(1) for each in b[:, 2:].unflatten(1, (-1, 2, 4)).unbind(2))
    return _xxs("IQ2_XXS", codes, _integers(words, torch.int32), half(b, 0) / 4)


def iq3_xxs(b: Tensor) -> Tensor:
    return _xxs("IQ3_XXS", b[:, 2:66], _integers(b[:, 66:], torch.int32), half(b, 0) / 2)


def iq2_xs(b: Tensor) -> Tensor:
    words, scales = _integers(b[:, 2:66], torch.int16), half(b, 0) / 4 * (bits(b[:, 66:], 4, 1) + 0.5)
    return _from_grid("IQ2_XS", words & 511, _with_parity(words >> 9 & 127), scales)


def iq2_s(b: Tensor) -> Tensor:
    codes, scales = b[:, 2:34] + 256 * bits(b[:, 66:74], 2, 1), half(b, 0) / 4 * (bits(b[:, 74:], 4, 1) + 0.5)
    return _from_grid("IQ2_S", codes, b[:, 34:66], scales)


def iq3_s(b: Tensor) -> Tensor:
    codes, scales = b[:, 2:66] + 256 * bits(b[:, 66:74], 1, 1), half(b, 0) * (2 * bits(b[:, 106:], 4, 1) + 1)
    return _from_grid("IQ3_S", codes, b[:, 74:106], scales)
