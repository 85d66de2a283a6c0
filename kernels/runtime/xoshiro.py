"""Normal deviates from xoshiro256**, seeded by SplitMix64, through Box-Muller's cosine: iris.c's noise.

It is one long sequence. The generator's step is linear over GF(2), so a jump to the start of any
row is a 256 x 256 bit matrix, and all rows can then advance together in numpy.
"""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

from iris_cli.kernels.contract import Tensor

Words = NDArray[np.uint64]
MASK = (1 << 64) - 1


def normals(seed: int, drawn: tuple[int, int, int], height: int, width: int) -> Tensor:
    channels, rows, cols = drawn
    wanted = (np.arange(channels)[:, None] * rows + np.arange(height) * rows // height).ravel()
    state = np.ascontiguousarray(_row_starts(seed, channels * rows, 2 * cols)[wanted].T)
    kept = {int(col): index for index, col in enumerate(np.arange(width) * cols // width)}
    normals = np.empty((width, len(wanted)), np.float32)
    for col in range(cols):
        if col in kept:
            radius = np.sqrt(-2 * np.log(np.maximum(_uniform(state), np.float32(2**-53))))
            normals[kept[col]] = radius * np.cos(np.float32(2 * np.pi) * _uniform(state))
        else:
            _advance(state, 2)
    return torch.from_numpy(normals).view(width, channels, height).permute(2, 0, 1)


def _uniform(state: Words) -> NDArray[np.float32]:
    word = state[1] * np.uint64(5)
    word = (word << 7 | word >> 57) * np.uint64(9)
    _advance(state, 1)
    return np.asarray((word >> 11).view(np.int64), np.float32) * np.float32(2**-53)


def _advance(state: Words, steps: int) -> None:
    """Step [4, n] states in place."""
    a, b, c, d = state
    for _ in range(steps):
        carry = b << 17
        c ^= a
        d ^= b
        b ^= c
        a ^= d
        c ^= carry
        np.bitwise_or(d << 45, d >> 19, out=d)


def first_state(seed: int) -> list[int]:
    words = []
    for _ in range(4):  # SplitMix64
        seed = z = (seed + 0x9E3779B97F4A7C15) & MASK
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & MASK
        z = (z ^ z >> 27) * 0x94D049BB133111EB & MASK
        words.append(z ^ z >> 31)
    return words


def _row_starts(seed: int, rows: int, draws_per_row: int) -> Words:
    states, doublings = np.array([first_state(seed)], np.uint64), 0
    while len(states) < rows:
        states = np.concatenate([states, _jump(_jump_table(draws_per_row, doublings), states[: rows - len(states)])])
        doublings += 1
    return states


@lru_cache(maxsize=64)
def _jump_table(draws: int, doublings: int) -> Words:
    """A jump of `draws * 2**doublings`, as the image of every value of each of the state's 32 bytes."""
    images = np.packbits(np.eye(256, dtype=np.uint8), axis=1, bitorder="little").view(np.uint64)
    if doublings:
        half = _jump_table(draws, doublings - 1)
        images = _jump(half, _jump(half, images))
    else:
        _advance(images.T, draws)
    table = np.zeros((32, 1, 4), np.uint64)
    for bit in range(8):
        table = np.concatenate([table, table ^ images[bit::8, None]], axis=1)
    return table


def _jump(table: Words, states: Words) -> Words:
    out = np.zeros_like(states)
    for images, byte in zip(table, states.view(np.uint8).T, strict=True):
        out ^= images.take(byte, axis=0)
    return out
