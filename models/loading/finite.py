"""Look for NaN and infinity in weights on the host."""

from dataclasses import replace

import torch

from iris_cli.kernels.quant.formats import Matrix, Packed

SLAB = 1 << 20  # elements that are decoded at a time
INTEGERS = ("int8", "int4")  # formats in which only the scales can be at fault


def is_finite(weight: Matrix) -> bool:
    if not isinstance(weight, Packed):
        return not weight.numel() or not weight.is_floating_point() or all(each.isfinite() for each in weight.aminmax())
    if weight.format in INTEGERS:
        return all(is_finite(each) for each in (weight.scales, weight.column_scales) if each is not None)
    slabs = replace(weight, rotation=0).split(max(1, SLAB // max(1, weight.shape[1])))
    return all(is_finite(slab.float()) for slab in slabs)


def look_finite(weights: list[Matrix]) -> bool:
    """By a few values of each, which takes milliseconds. A training run that diverged leaves NaN everywhere."""
    tensors = (each.scales if isinstance(each, Packed) else each for each in weights)
    samples = [each.reshape(-1)[:64] for each in tensors if each is not None]
    return not samples or is_finite(torch.cat(samples))
