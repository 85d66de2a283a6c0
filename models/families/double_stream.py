"""The double-stream block of Esser and others (2024): text and image have weights of their own, and attend together."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from iris_cli.kernels.contract import F32, Operand, Ops, Tensor, Update, Weight
from iris_cli.models import headroom
from iris_cli.models.loading.checkpoint import Layer, Table


def attention_table(d: int) -> Table:
    return {
        "text.qkv": {f"attn.add_{part}_proj": (d, d) for part in "qkv"},
        "text.attention_out": {"attn.to_add_out": (d, d)},
        "image.qkv": {f"attn.to_{part}": (d, d) for part in "qkv"},
        "image.attention_out": {"attn.to_out.0": (d, d)},
    }


def head_norm_table(head: int) -> Table:
    return {
        "text.q_norm": {"attn.norm_added_q": (head,)},
        "text.k_norm": {"attn.norm_added_k": (head,)},
        "image.q_norm": {"attn.norm_q": (head,)},
        "image.k_norm": {"attn.norm_k": (head,)},
    }


class Stream(NamedTuple):
    """Rows that share their weights and their modulation."""

    name: str  # of the weights: text or image
    rows: slice  # with a start and a stop
    vectors: Sequence[Tensor]  # shift, scale and gate for attention, and the same for the MLP


def _by_weights(streams: Sequence[Stream]) -> Iterator[tuple[str, slice, list[tuple[slice, Stream]]]]:
    """Neighbours with the same weights share each matmul. For each group: its name, its rows and their parts."""
    for name, group in groupby(streams, lambda stream: stream.name):
        members = list(group)
        start, stop = members[0].rows.start, members[-1].rows.stop
        parts = [(slice(each.rows.start - start, each.rows.stop - start), each) for each in members]
        yield name, slice(start, stop), parts


class DoubleStream(ABC):
    """One pass. A block is `project`, attention over all rows, and `mix`.

    A block returns its output as an update, which the next norm adds to the residual `x` as it reads it.
    """

    def __init__(self, ops: Ops, rope: Tensor, width: int, heads: int, eps: float) -> None:
        self.ops, self.rope, self.width, self.heads = ops, rope, width, heads
        self.eps = self.head_eps = eps
        self.x = ops.empty(len(rope), width, dtype=F32)

    def embed(self, text: Tensor | None, pictures: Sequence[Tensor], weight: Weight) -> None:
        """Fill x with the embedded text, and then with each picture's tokens."""
        ops, start = self.ops, 0 if text is None else len(text)
        if text is not None:
            ops.copy(text, self.x[:start])
        for tokens in pictures:
            ops.linear(ops.copy(tokens, ops.empty(*tokens.shape)), weight, self.x[start : start + len(tokens)])
            start += len(tokens)

    def norm(self, rows: slice, out: Operand, update: Update | None, shift: Tensor, scale: Tensor) -> Operand:
        return self.ops.norm(self.x[rows], out, self.eps, center=True, scale=scale, shift=shift, update=update)

    def rotate(self, qkv: Tensor, rows: slice, w: Layer, prefix: str = "") -> None:
        qk, q_norm, k_norm = qkv[rows, : 2 * self.width], w[f"{prefix}q_norm"].data, w[f"{prefix}k_norm"].data
        self.ops.head_norm_rope(qk, self.heads, q_norm, k_norm, self.rope[rows], self.head_eps, halves=False)

    def project(self, w: Layer, streams: Sequence[Stream], updates: Sequence[Update | None], qkv: Tensor) -> None:
        """Write each stream's queries, keys and values to its rows of `qkv`."""
        pending = {stream.rows.start: update for stream, update in zip(streams, updates, strict=True)}
        for name, rows, parts in _by_weights(streams):
            weight, out = w[f"{name}.qkv"], qkv[rows]
            h = self.ops.operand(len(out), self.width, weight)
            for part, (_, own, (shift, scale, *_)) in reversed(parts):  # the last rows are still in the cache
                self.norm(own, h[part], pending[own.start], shift, scale)
            self.ops.linear(h, weight, out)
            self.rotate(qkv, rows, w, f"{name}.")

    def mix(self, w: Layer, streams: Sequence[Stream], attended: Tensor) -> list[Update]:
        """The rest of each stream's block, from what its rows attended to, at `headroom`'s size."""
        ops, updates = self.ops, []
        for name, rows, parts in _by_weights(streams):
            first, second = w[f"{name}.mlp_in"], w[f"{name}.mlp_out"]
            y = ops.linear(attended[rows], w[f"{name}.attention_out"])
            h = ops.operand(len(y), self.width, first)
            for part, (_, own, (_, _, gate, shift, scale, _)) in reversed(parts):
                self.norm(own, h[part], headroom.update(ops, y[part], gate), shift, scale)
            y = ops.linear(self.hidden(h, first, second), second)
            updates += [headroom.update(ops, y[part], stream.vectors[5]) for part, stream in parts]
        return updates

    @abstractmethod
    def hidden(self, h: Operand, first: Weight, second: Weight) -> Operand:
        """An MLP's hidden layer, at `headroom`'s size: the input of its `second` weight."""
