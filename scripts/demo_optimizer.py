"""The demo's training loop: Muon for matrices and AdamW for the rest, each step replayed as one CUDA graph.

The networks are so small that launching their kernels one by one would take longer than running them.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Loss = Callable[[], Tensor]


class Optimizer:
    def __init__(self, network: torch.nn.Module, rate: float) -> None:
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        device = self.parameters[0].device
        self.rate = torch.tensor(rate, device=device)
        by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        rest: list[Tensor] = []
        for name, parameter in network.named_parameters():
            hidden = parameter.ndim > 1 and min(parameter.shape[:2]) >= 16 and "embed_tokens" not in name
            (by_shape[parameter.shape] if hidden else rest).append(parameter)
        self.groups = [(group, torch.zeros(len(group), *shape, device=device)) for shape, group in by_shape.items()]
        self.adam = torch.optim.AdamW(
            rest, self.rate, (0.9, 0.99), weight_decay=0, fused=True, capturable=device.type == "cuda"
        )

    def step(self, loss: Loss) -> Tensor:
        for parameter in self.parameters:
            parameter.grad = None
        with torch.autocast(self.rate.device.type, torch.bfloat16, cache_enabled=False):
            value = loss()
        value.backward()
        with torch.no_grad():
            torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
            self.adam.step()
            for group, momentum in self.groups:
                gradient = torch.stack([torch.zeros_like(p) if p.grad is None else p.grad for p in group])
                update = orthogonal(gradient.lerp(momentum.lerp_(gradient, 0.05), 0.95).flatten(2)).float()
                update *= 0.2 * max(update.shape[1:]) ** 0.5  # the size of an AdamW step, so one rate serves both
                stacked = torch.stack(group)
                torch._foreach_copy_(
                    group, list(stacked - self.rate * (update.reshape(stacked.shape) + 0.02 * stacked))
                )
        return value.detach()


def orthogonal(matrices: Tensor) -> Tensor:
    """Push every singular value towards 1 with five Newton-Schulz steps (the Muon optimiser, Jordan et al. 2024)."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)).bfloat16()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


def graphed(optimizer: Optimizer, loss: Loss) -> Loss:
    if not optimizer.rate.is_cuda:
        return lambda: optimizer.step(loss)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            optimizer.step(loss)
    with torch.cuda.graph(graph, stream=stream):
        value = optimizer.step(loss)

    def replay() -> Tensor:
        graph.replay()
        return value

    return replay


def train(name: str, network: torch.nn.Module, losses: Sequence[Loss], rate: float, seconds: float) -> None:
    """Take the losses in turn for that long. The rate warms up, holds, and falls to zero."""
    optimizer, began = Optimizer(network, 1e-6), time.monotonic()
    captured = {loss: graphed(optimizer, loss) for loss in dict.fromkeys(losses)}
    print(f"{name}: ready in {time.monotonic() - began:.0f} s", flush=True)
    began, steps, reports = time.monotonic(), 0, 0
    while (progress := (time.monotonic() - began) / seconds) < 1:
        optimizer.rate.fill_(rate * min(1.0, (steps + len(losses)) / 150, (1 - progress) / 0.7))
        values = {loss: captured[loss]() for loss in losses}
        steps += len(losses)
        figures = " ".join(f"{float(value):.4f}" for value in values.values())
        if "nan" in figures:
            raise SystemExit(f"{name}: the loss is not finite at step {steps}")
        if progress * 10 >= reports:
            reports += 1
            print(f"{name}: {progress:4.0%}, step {steps}, loss {figures}", flush=True)
    network.requires_grad_(False)
