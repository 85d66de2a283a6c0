"""Put a model's networks on the device, each when it is first needed, and keep them there.

On a GPU, threads send the blocks in the order of use while the first ones already run, which hides the start-up of
the device's libraries behind the transfer.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from os import cpu_count

from iris_cli.kernels.backends import without_f16
from iris_cli.kernels.contract import Ops
from iris_cli.models.checkpoint import Layer, Weights
from iris_cli.models.family import Model
from iris_cli.timeline import Timeline

THREADS = 8  # one thread copies too slowly to fill the bus
DENOISER = ("references", "transformer")  # what --quantize applies to


class Placement:
    def __init__(self, model: Model, ops: Ops, mmap: bool) -> None:
        self.on_host = ops.device.type == "cpu"
        self.copy = self.on_host and not mmap  # only the CPU computes from the mapped files themselves
        self.vae_ops = without_f16(ops)
        self.sources = {
            "text": (model.text.weights, ops),
            "references": (model.for_references, ops),
            "transformer": (model.transformer, ops),
            "encoder": (model.vae.encoder, self.vae_ops),
            "decoder": (model.vae.decoder, self.vae_ops),
        }
        self.layers: dict[str, list[Future[Layer]]] = {}  # a network's stem, then its blocks

    def load(self, names: Sequence[str], timeline: Timeline) -> dict[str, Weights]:
        def usable(name: str) -> bool:
            return name in self.layers and not any(each.done() and each.exception() for each in self.layers[name])

        if missing := [name for name in names if not usable(name)]:
            timeline.phase("load", sum(len(self.sources[name][0].blocks) for name in missing))
            self._start(missing)
            if self.on_host:
                for block in (block for name in missing for block in self.layers[name][1:]):
                    block.result()
                    timeline.block()
        networks = {}
        for name in names:
            parts = [self.layers[part] for part in (DENOISER if name == "transformer" else [name]) if part in names]
            stem = {key: weight for layers in parts for key, weight in layers[0].result().items()}
            networks[name] = Weights(stem, _Arriving([block for layers in parts for block in layers[1:]], timeline))
        return networks

    def _start(self, names: list[str]) -> None:
        pool = ThreadPoolExecutor(min(THREADS, cpu_count() or 1) if self.copy or not self.on_host else 1)
        for name in names:
            weights, ops = self.sources[name]
            self.layers[name] = [pool.submit(self._place, weights.stem, ops, False)]
        for name in names:
            weights, ops = self.sources[name]
            self.layers[name] += [pool.submit(self._place, block, ops, name in DENOISER) for block in weights.blocks]
        pool.shutdown(wait=False)

    def _place(self, layer: Layer, ops: Ops, lossy: bool) -> Layer:
        if self.copy:
            layer = {name: replace(w, parts=tuple(part.clone() for part in w.parts)) for name, w in layer.items()}
        with ops.active():
            return {name: ops.place(weight, lossy=lossy) for name, weight in layer.items()}


class _Arriving:
    def __init__(self, blocks: list[Future[Layer]], timeline: Timeline) -> None:
        self.blocks, self.timeline = blocks, timeline

    def __len__(self) -> int:
        return len(self.blocks)

    def __iter__(self) -> Iterator[Layer]:
        for block in self.blocks:
            if not block.done():
                with self.timeline.aside("load"):
                    block.result()
            yield block.result()
