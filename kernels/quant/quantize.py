"""The 8-bit formats, in plain torch. Weights and activations alike get one scale a row.

FP8 is E4M3, whose exponent copes with outlier channels. int8 has no exponent, so one outlier would round the rest of
its row to zero. There each run of columns is first rotated by a Hadamard matrix, which spreads the outlier over the
run. Both sides of a matmul get the same rotation, so it cancels.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Scaled:
    """A matrix in 8 bits, with an f32 scale for each row."""

    data: Tensor
    scales: Tensor

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: slice) -> "Scaled":
        return Scaled(self.data[rows], self.scales[rows])


def rotation_size(cols: int) -> int:
    return math.gcd(cols, 256)


def quantize_rows(x: Tensor, kind: str) -> Scaled:
    x = x.float()
    if kind == "int8":
        hadamard = x.new_ones(1, 1)
        while len(hadamard) < rotation_size(x.shape[1]):
            hadamard = torch.kron(x.new_tensor([[1, 1], [1, -1]]) * 0.5**0.5, hadamard)
        x = (x.reshape(-1, len(hadamard)) @ hadamard).view(x.shape)
    scales = x.abs().amax(1, keepdim=True).clamp(min=1e-20) / (127 if kind == "int8" else 448)
    x = x / scales
    return Scaled(x.round().to(torch.int8) if kind == "int8" else x.to(torch.float8_e4m3fn), scales)
