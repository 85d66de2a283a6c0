"""Starting noise: iris.c's, or torch's as diffusers and ComfyUI draw it."""

import torch

from iris_cli.kernels.contract import F32, Ops, Tensor

GRID = 112  # iris.c's smaller latents pick from a grid of this side, so that a seed keeps its composition across sizes


def draw(ops: Ops, rng: str, seed: int, height: int, width: int, channels: int) -> Tensor:
    if rng == "torch":
        values = torch.randn(channels, height, width, generator=torch.Generator().manual_seed(seed))
        return ops.upload(values.permute(1, 2, 0), F32)
    rows, cols = (GRID, GRID) if max(height, width) <= GRID else (height, width)
    return ops.normals(seed, (channels, rows, cols), height, width)
