"""Attention as two matmuls and a softmax, a few queries at a time, where torch has no fused kernel to rely on."""

import torch

from iris_cli.kernels.contract import Tensor

SCORES = 64 << 20  # held at a time, in f32, and once more as their softmax


def attention(q: Tensor, k: Tensor, v: Tensor, heads: int, causal: bool) -> Tensor:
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
