"""A layer's parameters, on the host or placed on a device."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from iris_cli.kernels.quant.formats import Matrix as Matrix
from iris_cli.kernels.quant.formats import Packed


@dataclass(frozen=True)
class Lora:
    """A change to a weight's rows from `start` on. It stays in its factors, so no format of the weight rounds it away.

    It is `left @ right` (LoRA), or the rows in `window` of `kron(left, right)` (LoKr).
    """

    left: Tensor
    right: Tensor
    window: range | None = None
    start: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        if self.window is None:
            return len(self.left), self.right.shape[1]
        return len(self.window), self.left.shape[1] * self.right.shape[1]

    @property
    def elements(self) -> int:
        return self.left.numel() + self.right.numel()

    def moved(self, rows: range, to: int) -> tuple["Lora", ...]:
        """Its share, if any, of these rows of a weight, once they begin at row `to` of another."""
        low, high = max(rows.start - self.start, 0), min(rows.stop - self.start, self.shape[0])
        if low >= high:
            return ()
        start = to + self.start + low - rows.start
        if self.window is None:
            return (replace(self, left=self.left[low:high], start=start),)
        return (replace(self, window=self.window[low:high], start=start),)

    def add_to(self, out: Tensor, x: Tensor) -> None:
        """Add what it changes in `x @ weight.T`."""
        target = out[:, self.start : self.start + self.shape[0]]
        if self.window is not None:
            y = self.left @ (x.unflatten(1, (self.left.shape[1], -1)) @ self.right.T)
            target += y.flatten(1)[:, self.window.start : self.window.stop]
        else:
            target.addmm_((x @ self.right.T).to(out.dtype), self.left.T.to(out.dtype))


@dataclass(frozen=True)
class Weight:
    """`parts` stack along the first axis, so q, k and v can stay mapped from their files, each in its own format."""

    parts: tuple[Matrix, ...]
    bias: Tensor | None = None
    scales: Tensor | None = None  # a column of f32, where the backend has quantised the one part row by row
    loras: tuple[Lora, ...] = ()
    modules: tuple[tuple[str, int], ...] = ()  # on the host: the checkpoint's modules in it, each with its first row

    @property
    def data(self) -> Tensor:
        return self.parts[0]  # type: ignore[return-value]  # of a weight that is one plain part

    @property
    def rows(self) -> int:
        return sum(part.shape[0] for part in self.parts) if self.scales is None else len(self.scales)

    @property
    def plain(self) -> bool:
        """Whether a matmul needs no more than its parts and scales: nothing dequantised, and nothing added."""
        return self.bias is None and not self.loras and all(isinstance(part, Tensor) for part in self.parts)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Weight":
        """With every tensor in it changed, always in the same order."""
        return Weight(
            tuple(part.map(change) if isinstance(part, Packed) else change(part) for part in self.parts),
            None if self.bias is None else change(self.bias),
            None if self.scales is None else change(self.scales),
            tuple(replace(each, left=change(each.left), right=change(each.right)) for each in self.loras),
        )

    def tensors(self) -> list[Tensor]:
        found: list[Tensor] = []

        def note(tensor: Tensor) -> Tensor:
            found.append(tensor)
            return tensor

        self.map(note)
        return found

    def take(self, rows: range) -> "Weight":
        """Some rows of a host weight of one part and no bias."""
        (part,) = self.parts
        modules = tuple((name, start - rows.start) for name, start in self.modules)
        return Weight((part[rows.start : rows.stop],), modules=modules)


Layer = dict[str, Weight]  # a block or a stem
