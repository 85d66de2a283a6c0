"""Put a model's weights on the device as a plan says: each block stays there, or is streamed for each use.

On a GPU, threads send the blocks in the order of use while the first ones already run, which hides the start-up of
the device's libraries behind the transfer.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from os import cpu_count

from iris_cli.engine import memory_plan
from iris_cli.engine.timeline import Timeline
from iris_cli.errors import IrisError
from iris_cli.events import Notice
from iris_cli.kernels.contract import Ops, Tensor
from iris_cli.kernels.runtime.prefetch import Pinned, Prefetcher
from iris_cli.models.families.model import Model
from iris_cli.models.loading.checkpoint import Layer, Weights

THREADS = 4  # blocks on their way at a time
USABLE = 0.94  # of a budget; the rest is lost to the allocator's rounding and gaps
SHRINK = 0.7  # what is left of the budget each time that memory runs out all the same
LEAST_SHARE = 1e-6  # so little that its plan is the smallest
SPREAD = 0.618  # multiples of it, modulo 1, are spread evenly however many there are
PIN_FROM = 8  # passes in one image; with fewer, pinning costs more than it saves until there is a second image


class Slot:
    """A stem or a block."""

    def __init__(self, host: Layer, ops: Ops, *, lossy: bool, copy: bool) -> None:
        self.ops, self.lossy, self.copy = ops, lossy, copy
        self.host = {name: weight for name, weight in host.items() if weight.parts[0].ndim > 1}
        self.host_vectors = {name: weight for name, weight in host.items() if name not in self.host}
        self.size = sum(ops.footprint(weight, lossy=lossy) for weight in host.values())
        if copy:
            self.size = max(self.size, sum(part.nbytes for weight in host.values() for part in weight.parts))
        self.vectors: Layer = {}  # these are small, and outlive a streamed block's turn
        self.kept: Future[Layer] | None = None
        self.pinned: Pinned | None = None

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
        self.kept = None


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


class Placement:
    plan: memory_plan.Plan

    def __init__(self, model: Model, ops: Ops, mmap: bool, limit: int | None = None) -> None:
        self.model, self.ops, self.limit = model, ops, limit
        self.vae_ops, self.prefetcher = ops.without_f16(), Prefetcher(ops.device)
        self.on_host = ops.device.type == "cpu" and ops.device.threaded
        self.copy = self.on_host and not mmap  # only the CPU computes from the mapped files themselves

        def network(weights: Weights, ops: Ops, lossy: bool = False) -> Network:
            blocks = [Slot(block, ops, lossy=lossy, copy=self.copy) for block in weights.blocks]
            return Network([Slot(weights.stem, ops, lossy=False, copy=self.copy)], blocks)

        self.plain, extra = network(model.transformer, ops, True), network(model.for_references, ops, True)
        self.joined = Network(extra.stems + self.plain.stems, extra.blocks + self.plain.blocks)
        self.networks = {  # in the order in which they keep their place through another's phase
            "decoder": network(model.vae.decoder, self.vae_ops),
            "transformer": self.plain,
            "encoder": network(model.vae.encoder, self.vae_ops),
            "text": network(model.text.weights, ops),
        }
        self.slots = [slot for each in (*self.networks.values(), extra) for slot in each.ranked]
        self.needs: memory_plan.Needs | None = None
        self.share, self.images, self.pin, self.told = 1.0, 0, False, ""

    def begin(self, needs: memory_plan.Needs, phases: Sequence[str], passes: int, timeline: Timeline) -> None:
        """Plan an image. Where everything fits, start loading all that its phases need."""
        self.pin, self.images = self.images > 0 or passes > PIN_FROM, self.images + 1
        for slot in self.slots:
            if slot.kept is not None and slot.kept.done() and slot.kept.exception():
                slot.drop()
        if needs != self.needs:
            self.needs, self.share = None, 1.0
            self.networks["transformer"] = self.joined if needs.references else self.plain
            self._plan(needs)
            self._tell(timeline)
            if self.limit is not None and self.plan.least > self.limit:
                wanted = self.plan.least / USABLE / memory_plan.GIB + 0.05
                raise IrisError(f"this image needs --max-memory {wanted:.1f} or more; raise it, or pass a smaller size")
            self.needs = needs
            if self.plan.resident:  # this leaves only the blocks for references, if the image has none
                self._trim([slot for each in self.networks.values() for slot in each.ranked], self.plan.spare)
        networks = [self.networks[name] for name in phases]
        missing = [slot for each in networks for slot in each.stems + each.blocks if slot.kept is None]
        if missing and (self.plan.resident or self.images == 1):
            timeline.phase("load", len(missing) if self.plan.resident else 0)
        if missing and self.plan.resident:
            self._start(missing)
            for slot in missing if self.on_host else ():
                assert slot.kept is not None
                wait([slot.kept])  # a failure is raised by the phase that needs it, which can try again
                timeline.block()

    def _plan(self, needs: memory_plan.Needs) -> None:
        held = sum(slot.size for slot in self.slots if slot.kept is not None and slot.kept.done())
        free = self.ops.device.free_memory() + held
        sizes = {name: network.sizes for name, network in self.networks.items()}
        usable = int(USABLE * self.share * min(free, self.limit or free))
        self.plan = memory_plan.plan(self.model, self.ops, sizes, needs, usable)

    def _tell(self, timeline: Timeline) -> None:
        if (text := memory_plan.describe(self.plan)) != self.told:
            self.told = text
            timeline.emit(Notice("plan", text))

    def shrink(self, timeline: Timeline) -> bool:
        """After memory ran out: let go of everything, and plan for less. False if no smaller plan is left to try."""
        assert self.needs is not None
        self.prefetcher.release()
        for slot in reversed(self.slots):
            slot.drop()
        self.ops.device.empty_cache()
        if self.share < LEAST_SHARE:
            self.needs = None
            return False
        tried = self.plan.choices
        while self.plan.choices == tried and self.share >= LEAST_SHARE:
            self.share *= SHRINK
            self._plan(self.needs)
        self._tell(timeline)
        return True

    def streams_text(self) -> bool:
        return self.plan.kept["text"] < len(self.networks["text"].sizes)

    def enter(self, phase: str, timeline: Timeline, *, beside: bool = False) -> Weights:
        """A phase's weights. Other networks make way for them, unless the plan has them `beside` another phase."""
        network = self.networks["text" if phase == "group" else phase]
        own = network.first(self.plan.kept[phase])
        missing = [slot for slot in own if slot.kept is None]
        if not self.plan.resident and not beside:
            self.prefetcher.release()
            for slot in set(network.blocks) - set(own):
                slot.drop()
            self._trim(network.ranked, self.plan.room[phase])
            if missing:
                self.ops.device.empty_cache()
        if missing:
            self._start(missing)
        stem: Layer = {}
        for slot in network.stems:
            stem |= _arrived(slot, timeline)
        return Weights(stem, _Arriving(network.blocks, self, timeline))

    def _trim(self, spared: list[Slot], room: int) -> None:
        for slot in self.slots:
            if slot.kept is not None and slot not in spared:
                room -= slot.size
                if room < 0:
                    slot.drop()

    def _start(self, slots: list[Slot]) -> None:
        # Each thread may hold a matrix in full while it quantises it, which only a roomy plan allows for.
        many = THREADS if self.plan.resident else 2
        pool = ThreadPoolExecutor(min(many, cpu_count() or 1) if self.copy or self.ops.device.type == "cuda" else 1)
        blocks = {*self.joined.blocks, *self.networks["text"].blocks}
        for slot in slots:  # one that is loaded again will be dropped again
            again = self.pin and not self.plan.resident and slot in blocks and bool(slot.vectors)
            slot.kept = pool.submit(slot.load, pin=again, keep=True)
        pool.shutdown(wait=not self.ops.device.threaded)


def _arrived(slot: Slot, timeline: Timeline) -> Layer:
    assert slot.kept is not None
    if not slot.kept.done():
        with timeline.aside("load"):
            slot.kept.result()
    return slot.kept.result()


class _Arriving:
    def __init__(self, blocks: list[Slot], placement: Placement, timeline: Timeline) -> None:
        self.blocks, self.placement, self.timeline = blocks, placement, timeline

    def __len__(self) -> int:
        return len(self.blocks)

    def __iter__(self) -> Iterator[Layer]:
        turns: list[tuple[Callable[[], Layer], bool]] = []
        for slot in self.blocks:
            if slot.kept is None:
                slot.place_vectors()  # here, so that they belong to the computing stream
                turns.append((partial(slot.load, pin=self.placement.pin), True))
            else:
                turns.append((partial(_arrived, slot, self.timeline), False))
        return self.placement.prefetcher.stream_blocks(turns)
