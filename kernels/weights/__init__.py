"""A layer's parameters, on the host or placed on a device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate

from torch import Tensor

from iris_cli.kernels.quant.formats import Matrix, Packed
from iris_cli.kernels.quant.quantize import KIND_NAMES
from iris_cli.kernels.weights.lora import Gain, Loha, Lokr, Lora, Patch, Stacked

__all__ = ["Gain", "Layer", "Loha", "Lokr", "Lora", "Matrix", "Patch", "Stacked", "Weight"]


@dataclass(frozen=True)
class Weight:
    """`parts` stack along the first axis, so q, k and v can stay mapped from their files, each in its own format."""

    parts: tuple[Matrix, ...]
    bias: Tensor | None = None
    scales: Tensor | None = None  # a column of f32, where the one part is placed in 8 bits, as in `Scaled`
    loras: tuple[Lora, ...] = ()
    modules: tuple[tuple[str, int], ...] = ()  # on the host: the checkpoint's modules in it, each with its first row
    gains: tuple[Gain, ...] = ()  # only ever with LoRAs
    rotation: int = 0  # of the 8-bit part, as in `Scaled`

    @property
    def data(self) -> Tensor:
        return self.parts[0]  # type: ignore[return-value]  # of a weight that is one plain part

    @property
    def kind(self) -> str | None:
        """int8 or fp8, if its matmul is in 8 bits."""
        return None if self.scales is None else KIND_NAMES[self.data.dtype]

    @property
    def rows(self) -> int:
        return sum(part.shape[0] for part in self.parts) if self.scales is None else len(self.scales)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Weight":
        """With every tensor in it changed, always in the same order."""
        return Weight(
            tuple(part.map(change) if isinstance(part, Packed) else change(part) for part in self.parts),
            None if self.bias is None else change(self.bias),
            None if self.scales is None else change(self.scales),
            tuple(each.map(change) for each in self.loras),
            gains=tuple(each.map(change) for each in self.gains),
            rotation=self.rotation,
        )

    def patched(self, patch: Patch) -> "Weight":
        """A placed weight, under a placed patch."""
        parts = self.parts if patch.vector is None else (patch.vector,)
        bias = self.bias if patch.bias is None else patch.bias
        return replace(self, parts=parts, bias=bias, loras=patch.loras, gains=patch.gains)

    def tensors(self) -> list[Tensor]:
        found: list[Tensor] = []

        def note(tensor: Tensor) -> Tensor:
            found.append(tensor)
            return tensor

        self.map(note)
        return found

    def take(self, rows: range) -> "Weight":
        """Some rows of a matrix that the backend hasn't quantised, without its bias and its LoRAs."""
        starts = accumulate(map(len, self.parts), initial=0)
        cuts = (slice(max(rows.start - start, 0), max(rows.stop - start, 0)) for start in starts)
        parts = (part[cut] for part, cut in zip(self.parts, cuts, strict=False))
        modules = tuple((name, start - rows.start) for name, start in self.modules)
        return Weight(tuple(part for part in parts if len(part)), modules=modules)


Layer = dict[str, Weight]  # a block or a stem
