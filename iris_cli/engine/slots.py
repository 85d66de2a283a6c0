"""A network's stem and blocks, each of which can be on the device or not."""

from collections.abc import Mapping
from concurrent.futures import Future, wait
from dataclasses import replace

from iris_cli.kernels.contract import Ops, Tensor
from iris_cli.kernels.runtime.prefetch import Pinned
from iris_cli.kernels.weights import Layer, Lora

SPREAD = 0.618  # multiples of it, modulo 1, are spread evenly however many there are
Overlay = Mapping[str, tuple[Lora, ...]]


class Slot:
    """A stem or a block."""

    def __init__(self, host: Layer, ops: Ops, *, lossy: bool, copy: bool) -> None:
        self.layer, self.ops, self.lossy, self.copy = host, ops, lossy, copy
        self.host = {name: weight for name, weight in host.items() if weight.parts[0].ndim > 1}
        self.host_vectors = {name: weight for name, weight in host.items() if name not in self.host}
        self.own_size = sum(ops.footprint(weight, lossy=lossy) for weight in host.values())
        if copy:
            self.own_size = max(self.own_size, sum(part.nbytes for weight in host.values() for part in weight.parts))
        self.vectors: Layer = {}  # these are small, and outlive a streamed block's turn
        self.kept: Future[Layer] | None = None
        self.pinned: Pinned | None = None
        self.set_loras({})

    def set_loras(self, loras: Overlay) -> None:
        self.loras = loras
        self.placed_loras: Overlay | None = None  # they stay on the device as long as the weights do
        self.size = self.own_size + self.ops.dtype.itemsize * sum(
            each.elements for own in loras.values() for each in own
        )

    def overlaid(self, layer: Layer) -> Layer:
        """The loaded layer with its LoRAs. Neither the kept weights nor their pinned copies ever hold those."""
        if not self.loras:
            return layer
        with self.ops.device.active():
            placed = self.placed_loras or {
                name: tuple(map(self.ops.place_lora, own)) for name, own in self.loras.items()
            }
        self.placed_loras = None if self.kept is None else placed
        return layer | {name: replace(layer[name], loras=own) for name, own in placed.items()}

    def place_vectors(self) -> None:
        if not self.vectors:
            with self.ops.device.active():
                self.vectors = {name: self.ops.place(weight) for name, weight in self.host_vectors.items()}

    def load(self, *, pin: bool, keep: bool = False) -> Layer:
        self.place_vectors()
        with self.ops.device.active():
            if self.pinned:
                return self.vectors | self.pinned.restore()
            layer = {
                name: self.ops.place(weight.map(Tensor.clone) if keep and self.copy else weight, lossy=self.lossy)
                for name, weight in self.host.items()
            }
            if pin and layer:
                self.pinned = Pinned.of(layer, self.ops.device.address)
        return self.vectors | layer

    def drop(self) -> None:
        if self.kept is not None and not self.kept.cancel():
            wait([self.kept])
        self.kept = self.placed_loras = None


class Network:
    def __init__(self, stems: list[Slot], blocks: list[Slot]) -> None:
        self.stems, self.blocks = stems, blocks
        # Kept blocks are spread among the streamed ones, so that each has transfers to hide.
        spread = sorted(range(len(blocks)), key=lambda index: index * SPREAD % 1)
        self.ranked = stems + [blocks[index] for index in spread]
        self.sizes = [sum(slot.size for slot in stems), *(blocks[index].size for index in spread)]

    def first(self, count: int) -> list[Slot]:
        """The slots of that many sizes, in the order of use."""
        chosen = set(self.ranked[: len(self.stems) + count - 1])
        return [slot for slot in self.stems + self.blocks if slot in chosen]
