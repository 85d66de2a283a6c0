"""Attention in torch: by a fused kernel where this build has one for this device, and else a few queries at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from iris_cli.kernels.contract import Tensor
from iris_cli.kernels.runtime.device import is_out_of_memory

SCORES = 64 << 20  # held at a time, in f32, and once more as their softmax
GPU_KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_failed: set[tuple[Any, ...]] = set()


def first_available(kernels: Sequence[str], q: Tensor, k: Tensor, v: Tensor, heads: int, causal: bool) -> Tensor:
    """By the first of these `GPU_KERNELS` that runs. Nothing is timed, so that every run chooses the same one."""
    batch = _batched(q, k, v, heads)
    for name in _offered(kernels, batch, causal):
        if (attempt := (name, q.device, q.dtype, q.shape, k.shape, heads, causal)) in _failed:
            continue
        try:
            with sdpa_kernel(GPU_KERNELS[name]):
                return _attend(batch, causal).reshape(q.shape)
        except RuntimeError as error:  # torch offers kernels that then have no code, or no plan, for this card
            if is_out_of_memory(error):
                raise
            _failed.add(attempt)
    return bounded(q, k, v, heads, causal)


def by_torch(q: Tensor, k: Tensor, v: Tensor, heads: int, causal: bool) -> Tensor:
    """By torch's own choice, unless that is to hold every score on a GPU."""
    batch = _batched(q, k, v, heads)
    if q.is_cuda and not any(_offered(list(GPU_KERNELS), batch, causal)):
        return bounded(q, k, v, heads, causal)
    return _attend(batch, causal).reshape(q.shape)


def _offered(kernels: Sequence[str], batch: list[Tensor], causal: bool) -> Iterator[str]:
    parameters = torch.backends.cuda.SDPAParams(batch[0], batch[1], batch[2], None, 0.0, causal, False)
    return (name for name in kernels if getattr(torch.backends.cuda, f"can_use_{name}_attention")(parameters))


def _batched(q: Tensor, k: Tensor, v: Tensor, heads: int) -> list[Tensor]:
    """Shared keys become a batch of groups with a stride of 0, which all of torch's fused kernels accept."""
    size = q.shape[1] // heads
    groups = k.shape[1] // size
    batch = 1 if groups == heads else groups

    def split(x: Tensor) -> Tensor:
        (rows, cols), shared = x.shape, x is not q and groups < heads
        strides = (rows * x.stride(0) if batch == 1 else cols // batch, 0 if shared else size, x.stride(0), 1)
        return x.as_strided((batch, heads // batch, rows, size), strides)

    return [split(q), split(k), split(v)]


def _attend(batch: list[Tensor], causal: bool) -> Tensor:
    return F.scaled_dot_product_attention(batch[0], batch[1], batch[2], is_causal=causal).permute(2, 0, 1, 3)


def bounded(q: Tensor, k: Tensor, v: Tensor, heads: int, causal: bool) -> Tensor:
    """As two matmuls and a softmax."""
    size = q.shape[1] // heads
    keys = k.unflatten(1, (-1, size)).permute(1, 2, 0).float().contiguous()
    values = v.unflatten(1, (-1, size)).transpose(0, 1).float().contiguous()
    out, step = q.new_empty(q.shape), max(1, SCORES // (heads * len(k)))
    for start in range(0, len(q), step):
        rows = min(step, len(q) - start)
        queries = (q[start : start + rows].float() * size**-0.5).unflatten(1, (heads, size)).transpose(0, 1)
        scores = torch.bmm(queries.contiguous().view(len(keys), -1, size), keys)
        if causal:
            ahead = torch.arange(len(k), device=q.device) > torch.arange(start, start + rows, device=q.device)[:, None]
            scores.view(heads, rows, -1).masked_fill_(ahead, -torch.inf)
        attended = torch.bmm(scores.softmax(2), values).view(heads, rows, size)
        out[start : start + rows] = attended.transpose(0, 1).flatten(1)
    return out
