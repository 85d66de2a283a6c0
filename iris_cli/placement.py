"""Put a model's networks on the device, each when it is first needed, and keep them there."""

from collections.abc import Iterable
from dataclasses import replace

from iris_cli.kernels.backends import without_f16
from iris_cli.kernels.contract import Ops, Weight
from iris_cli.models.checkpoint import Layer, Weights
from iris_cli.models.family import Model
from iris_cli.timeline import Timeline


class Placement:
    def __init__(self, model: Model, ops: Ops, mmap: bool) -> None:
        self.mmap = mmap
        self.vae_ops = without_f16(ops)
        self.sources = {
            "text": (model.text.weights, ops),
            "transformer": (model.transformer, ops),
            "encoder": (model.vae.encoder, self.vae_ops),
            "decoder": (model.vae.decoder, self.vae_ops),
        }
        self.placed: dict[str, Weights] = {}

    def __getitem__(self, name: str) -> Weights:
        return self.placed[name]

    def load(self, names: Iterable[str], timeline: Timeline) -> None:
        missing = {name: self.sources[name] for name in names if name not in self.placed}
        if missing:
            timeline.phase("load", sum(len(weights.blocks) for weights, _ in missing.values()))
        for name, (weights, ops) in missing.items():
            stem = self._place(weights.stem, ops)
            self.placed[name] = Weights(stem, [self._place(block, ops) for block in timeline.watch(weights).blocks])

    def _place(self, layer: Layer, ops: Ops) -> Layer:
        return {name: ops.place(self._read(weight, ops)) for name, weight in layer.items()}

    def _read(self, weight: Weight, ops: Ops) -> Weight:
        """Only the CPU computes from mapped files, so only there does reading up front take a copy."""
        if self.mmap or ops.device.type != "cpu":
            return weight
        return replace(weight, parts=tuple(part.clone() for part in weight.parts))
