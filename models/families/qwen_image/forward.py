"""A pass through Qwen-Image's blocks."""

from collections.abc import Sequence
from typing import Self

from iris_cli.kernels.contract import F32, Operand, Ops, Tensor, Update, Weight, columns
from iris_cli.models import headroom
from iris_cli.models.families.double_stream import DoubleStream, Stream
from iris_cli.models.loading.checkpoint import Layer
from iris_cli.models.sampling.passes import Pass

EPS = 1e-6
LAST_MLP_SCALE = 1 / 8  # in f16, beyond `headroom`'s: the last block's MLP reaches tens of millions


class Rows(DoubleStream):
    """In f16 even q, k and v overflow. So the modulation shrinks their input, and attention's output is born small."""

    def __init__(self, ops: Ops, rope: Tensor, width: int, heads: int) -> None:
        super().__init__(ops, rope, width, heads, EPS)
        self.mlp_scale = headroom.scale(ops)
        self.head_eps = EPS * headroom.scale(ops) ** 2

    def with_headroom(self, w: Layer, stream: str, *, last: bool = False) -> Layer:
        """The block, with a stream's biases at the size of what they are added to."""
        if (small := headroom.scale(self.ops)) == 1:
            return w
        self.mlp_scale = small * LAST_MLP_SCALE if last else small
        return w | {
            f"{stream}.{name}": headroom.with_bias_times(self.ops, w[f"{stream}.{name}"], factor)
            for name, factor in (("qkv", small), ("attention_out", small), ("mlp_out", self.mlp_scale))
        }

    def hidden(self, h: Operand, first: Weight, second: Weight) -> Operand:
        ops, shape = self.ops, (len(h), 4 * self.width)
        if self.mlp_scale == 1:
            return ops.activated_linear("gelu_tanh", h, first, ops.operand(*shape, second))
        ops.activated_linear("gelu_tanh", h, first, out := ops.empty(*shape))
        ops.add(out, out, alpha=self.mlp_scale - 1)
        return out


class Texts(Rows):
    """The text rows of all passes that run side by side. They are so few that reading the weights is all their cost.

    In each block, the first pass projects them all, and the last one mixes them all.
    """

    def __init__(self, ops: Ops, rows: int, width: int, heads: int) -> None:
        super().__init__(ops, ops.empty(rows, width // heads, dtype=F32), width, heads)
        self.qkv, self.attended = ops.empty(rows, 3 * width), ops.empty(rows, width)
        self.updates: Sequence[Update | None] = [None]

    def before_attention(self, w: Layer, vectors: Sequence[Tensor], rows: slice, qkv: Tensor) -> None:
        if rows.start == 0:
            self.project(w, [Stream("text", slice(0, len(self.x)), vectors)], self.updates, self.qkv)
        self.ops.copy(self.qkv[rows], qkv)

    def after_attention(self, w: Layer, vectors: Sequence[Tensor], rows: slice, attended: Tensor) -> None:
        self.ops.copy(attended, self.attended[rows])
        if rows.stop == len(self.x):
            self.updates = self.mix(w, [Stream("text", slice(0, len(self.x)), vectors)], self.attended)


class Forward(Rows):
    """One pass. Its own rows are those of the pictures."""

    texts: Texts
    text_rows: slice

    def __init__(self, ops: Ops, rope: Tensor, width: int, heads: int, text: Tensor, noisy: Tensor) -> None:
        """`rope` starts with the embedded text's rows. `noisy` has the modulations of this noise level, on the host."""
        super().__init__(ops, rope[len(text) :], width, heads)
        self.text, self.text_rope, self.noisy = text, rope[: len(text)], noisy

    def join(self, passes: Sequence[Self]) -> None:
        ops, start = self.ops, 0
        texts = Texts(ops, sum(len(each.text) for each in passes), self.width, self.heads)
        noisy = ops.upload(self.noisy, F32)
        for each in passes:
            each.texts, each.noisy, each.text_rows = texts, noisy, slice(start, start := start + len(each.text))
            ops.copy(each.text, texts.x[each.text_rows])
            ops.copy(each.text_rope, texts.rope[each.text_rows])

    def run(self, stem: Layer, count: int, clean: Tensor | None) -> Pass:
        """The velocity of the first `count` rows. `clean` has the modulations of the others, if they differ."""
        ops, d, words, image = self.ops, self.width, len(self.text), slice(0, count)
        blocks, rows = self.noisy.shape[1] // (12 * d), len(self.x)
        updates: Sequence[Update | None] = [None] * (1 if clean is None else 2)
        for index in range(blocks):
            w = yield self
            last, vectors = index == blocks - 1, columns(self.noisy[:, 12 * d * index :], [d] * 12)
            w = self.with_headroom(self.texts.with_headroom(w, "text"), "image", last=last)
            streams = [Stream("image", slice(0, rows) if clean is None else image, vectors[6:])]
            if clean is not None:
                streams.append(Stream("image", slice(count, rows), columns(clean[:, (12 * index + 6) * d :], [d] * 6)))

            qkv = ops.empty(words + rows, 3 * d)
            self.texts.before_attention(w, vectors[:6], self.text_rows, qkv[:words])
            self.project(w, streams, updates, qkv[words:])
            q, k, v = columns(qkv, [d] * 3)
            attended = ops.attention(q[words:][image] if last else q, k, v, self.heads)
            del qkv, q, k, v
            if last:  # only the image's rows leave it
                updates = self.mix(w, [streams[0]._replace(rows=image)], attended)
            else:
                self.texts.after_attention(w, vectors[:6], self.text_rows, attended[:words])
                updates = self.mix(w, streams, attended[words:])
            del attended

        scale, shift = columns(self.noisy[:, -2 * d :], [d] * 2)
        h = self.norm(image, ops.empty(count, d), updates[0], shift, scale)
        return ops.linear(h, stem["out"], ops.empty(count, stem["out"].rows, dtype=F32))
