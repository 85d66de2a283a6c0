"""Qwen-Image 2.1: one stack of blocks over a block-causal sequence of text, references and, last, the canvas.

Text sees what stands before it, and a picture sees itself too. Text and references are at noise level 0 and never see
the canvas, so they are a prefix whose keys and values are computed once for an image.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import torch

from iris_cli.kernels.contract import F32, Operand, Ops, Tensor, Update, columns
from iris_cli.models import headroom
from iris_cli.models.families.model import Model
from iris_cli.models.families.sources import Sources
from iris_cli.models.families.stages import Stage, Workload
from iris_cli.models.loading.checkpoint import Layer, Table, Weights
from iris_cli.models.positions import axis_table, grid_table, timestep_embedding
from iris_cli.models.sampling.passes import Conditioning, Pass, Predict
from iris_cli.models.sampling.prefix import Prefix
from iris_cli.models.text.qwen import LAST, Qwen
from iris_cli.models.text.tower import Seen
from iris_cli.models.vae.wan import RgbaVae

TEMPLATE = (
    "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
PICTURE = "<image{n}><|vision_start|><|image_pad|><|vision_end|>"  # each goes before the prompt, with spaces between
THETA, TIME_SIZE = 10000, 256


def stem_table(d: int, channels: int, text: int) -> Table:
    return {
        "image_in": {"img_in": (d, channels)},
        "text_norm": {"txt_in.text_norm": (text,)},  # stored less one
        "text_in": {"txt_in.in_layer": (d, text)},
        "text_out": {"txt_in.out_layer": (d, d)},
        "time_in": {"time_text_embed.timestep_embedder.linear_1": (d, TIME_SIZE)},
        "time_out": {"time_text_embed.timestep_embedder.linear_2": (d, d)},
        "modulation": {"modulation.1": (4 * d, d), "norm_out.linear": (d, d)},
        "out": {"proj_out": (channels, d)},
    }


def block_table(d: int, mlp: int, head: int) -> Table:
    return {
        "qkv": {f"attn.to_{part}": (d, d) for part in "qkv"},
        "q_norm": {"attn.norm_q": (head,)},
        "k_norm": {"attn.norm_k": (head,)},
        "attention_out": {"attn.to_out.0": (d, d)},
        "mlp_in": {"img_mlp.gate_layer": (mlp, d), "img_mlp.proj": (mlp, d)},
        "mlp_out": {"img_mlp.out": (d, mlp)},
    }


class Span(NamedTuple):
    """A run of text, or a picture."""

    rows: range  # of the sequence
    inputs: Tensor | None  # the text encoder's rows, or a reference's latent tokens. The canvas's change at each step
    is_text: bool = False


class QwenImage21(Model):
    size = 2048
    multiple = reference_multiple = 32
    license_note = "is for non-commercial use only, under the Qwen Research License"

    def __init__(self, sources: Sources) -> None:
        super().__init__(sources)
        self.text = text = Qwen(self.parts["text_encoder"], "qwen3_vl", [LAST], tower=True)
        self.vae, self.no_references = RgbaVae(self.parts["vae"]), text.no_tower
        checkpoint = self.parts["transformer"]
        config = checkpoint.config
        config.require(patch_size=1, causal_condition=True)
        self.heads, head = config.size("num_attention_heads"), config.size("attention_head_dim")
        self.width = d = self.heads * head
        self.mlp, self.eps = d * config.size("mlp_ratio", 3), config.number("eps", 1e-6)
        self.axes, channels = config.axes("axes_dims_rope", 3, head), config.size("in_channels")
        self.check_fit(config.size("context_in_dim"), channels)

        table = block_table(d, self.mlp, head)
        blocks = [checkpoint.layer(table, f"transformer_blocks.{i}.") for i in range(config.size("num_layers"))]
        self.transformer = Weights(checkpoint.layer(stem_table(d, channels, text.output_width)), blocks)
        checkpoint.finish()
        self.open_tokenizer(TEMPLATE, PICTURE, " ")
        self.read_schedule()

    def stages(self, ops: Ops, load: Workload) -> dict[str, Stage]:
        stages = super().stages(ops, load)
        ops, prefix = stages["transformer"].ops, load.text_tokens + load.reference_tokens
        row = self.width * ops.dtype.itemsize
        # One stream is at work at a time. The others hold their rows, their updates, and their part of q, k and v.
        longest = max(load.tokens - load.reference_tokens, load.text_tokens + load.encoded_pixels // self.vae.patch**2)
        waiting = prefix * (load.passes * (4 * self.width + 4 * row) + 2 * row)
        work = self.transformer_work(ops, longest, load.passes) + waiting
        kept = [load.passes * prefix * 2 * row] * len(self.transformer.blocks)
        return stages | {"transformer": replace(stages["transformer"], work=lambda _: work, prefix=kept)}

    def tokens(self, prompt: str, pictures: Sequence[int] = ()) -> list[int]:
        return super().tokens(prompt or " ", pictures)

    def _runs(self, ids: Sequence[int]) -> list[range]:
        """The prompt's tokens between its pictures, from the user's turn on."""
        slots = self.tokenizer.slots(ids)
        starts = [ids.index(ids[0], 1), *(slot.stop for slot in slots)]
        return list(map(range, starts, [*(slot.start for slot in slots), len(ids)]))

    def encode_text(self, ops: Ops, weights: Weights, ids: Sequence[int]) -> Tensor:
        return self.encode_edit(ops, weights, ids, ())

    def encode_edit(self, ops: Ops, weights: Weights, ids: Sequence[int], seen: Sequence[Seen]) -> Tensor:
        """Only the rows of text. In the transformer, a picture's latent takes the place of its rows."""
        states = self.text.encode(ops, weights, ids, pictures=list(zip(self.tokenizer.slots(ids), seen, strict=True)))
        runs, end = self._runs(ids), 0
        out = ops.empty(sum(map(len, runs)), states.shape[1], dtype=states.dtype)
        for run in runs:
            ops.copy(states[run.start : run.stop], out[end : (end := end + len(run))])
        return out

    def predictor(self, ops: Ops, stem: Layer, conditioning: Conditioning) -> Predict:
        """Text counts up on all three axes. A picture takes the count for its frame, then adds its longer side."""
        text, references = conditioning.text, conditioning.references
        leading = [len(run) for run in self._runs(self.tokens("", [1] * len(references)))[:-1]]
        canvas, *grids = conditioning.grids(centred=True)
        spans, tables, count, end = [], [], 0, 0
        for words, tokens, (rows, cols) in zip(
            text.split([*leading, len(text) - sum(leading)]),
            [*(reference.flatten(0, 1) for reference in references), None],
            [*grids, canvas],
            strict=True,
        ):
            positions = range(count, count := count + len(words))
            tables.append(torch.cat([axis_table(positions, size, THETA) for size in self.axes], dim=1))
            spans.append(Span(range(end, end := end + len(words)), words, is_text=True))
            tables.append(grid_table(((count,), rows, cols), self.axes, THETA, conditioning.wrap))
            spans.append(Span(range(end, end := end + len(rows) * len(cols)), tokens))
            count += max(len(rows), len(cols))
        rope, prefix = ops.upload(torch.cat(tables), F32), conditioning.prefix or Prefix(ops)
        return lambda latent, sigma, _: Forward(self, ops, stem, spans, rope).run(prefix, latent, sigma)


class Modulation(NamedTuple):
    """All blocks share it."""

    attention_scale: Tensor
    attention_gate: Tensor
    mlp_scale: Tensor
    mlp_gate: Tensor
    last_scale: Tensor


@dataclass
class Stream:
    """Consecutive spans that go through a block together. The next norm adds the `update` to x as it reads it."""

    spans: Sequence[Span]
    modulation: Modulation
    x: Tensor
    update: Update | None = None

    @property
    def rows(self) -> slice:
        return slice(self.spans[0].rows.start, self.spans[-1].rows.stop)

    def part(self, matrix: Tensor, span: Span) -> Tensor:
        """That span's rows, of a matrix that has the stream's."""
        return matrix[span.rows.start - self.rows.start : span.rows.stop - self.rows.start]


class Forward:
    """One pass. Each stream writes its q, k and v to its own rows of one buffer, and attends to the rows so far."""

    def __init__(self, model: QwenImage21, ops: Ops, stem: Layer, spans: list[Span], rope: Tensor) -> None:
        self.model, self.ops, self.stem, self.spans, self.rope = model, ops, stem, spans, rope
        self.qkv = ops.empty(len(rope), 3 * model.width)

    def run(self, prefix: Prefix, latent: Tensor, sigma: float) -> Pass:
        ops, d, depth = self.ops, self.model.width, len(self.model.transformer.blocks)
        canvas = self.embed([self.spans[-1]._replace(inputs=latent)], self.modulation(sigma))
        keys_and_values = self.qkv[: canvas.rows.start, d:]
        for index in range(depth):
            w = yield None
            prefix.fill(index, keys_and_values, partial(self.prefix_block, w, last=index == depth - 1))
            self.project(w, canvas)
            self.block(w, canvas)
        h = self.norm(canvas, ops.empty(len(latent), d), canvas.modulation.last_scale)
        return ops.linear(h, self.stem["out"], ops.empty(*latent.shape, dtype=F32))

    @cached_property
    def prefix_streams(self) -> list[Stream]:
        """One for each reference, with the text around it, so that ten need no more room to work in than one."""
        spans, modulation = self.spans[:-1], self.modulation(0)
        starts = range(0, max(1, len(spans) - 1), 2)
        return [self.embed(spans[start : None if start == starts[-1] else start + 2], modulation) for start in starts]

    def prefix_block(self, w: Layer, *, last: bool) -> None:
        for stream in self.prefix_streams:
            self.project(w, stream)
            if not last:  # nothing reads its output
                self.block(w, stream)

    def modulation(self, sigma: float) -> Modulation:
        ops, stem, d = self.ops, self.stem, self.model.width
        time = ops.upload(timestep_embedding(1000 * sigma, TIME_SIZE))
        for name in ("time_in", "time_out"):
            ops.activated_linear("silu", time, stem[name], hidden := ops.empty(1, d))
            time = hidden
        vectors = columns(ops.linear(time, stem["modulation"], ops.empty(1, 5 * d, dtype=F32)), [d] * 5)
        modulation, one = Modulation(*vectors), ops.upload(torch.ones(1, d), F32)
        for gate in (modulation.attention_gate, modulation.mlp_gate):  # tanh(x) is 2 * sigmoid(2 * x) - 1
            ops.add(gate, gate)
            ops.activate("sigmoid", gate, gate)
            ops.add(gate, gate)
            ops.add(gate, one, alpha=-1)
        return modulation

    def embed(self, spans: Sequence[Span], modulation: Modulation) -> Stream:
        ops, stem, d = self.ops, self.stem, self.model.width
        stream = Stream(spans, modulation, ops.empty(sum(len(span.rows) for span in spans), d, dtype=F32))
        for span in spans:
            inputs = span.inputs
            assert inputs is not None
            h, x = ops.empty(*inputs.shape), stream.part(stream.x, span)
            if span.is_text:
                wide = ops.copy(inputs, ops.empty(*inputs.shape, dtype=F32))
                ops.norm(wide, h, self.model.eps, center=False, scale=stem["text_norm"].data)
                hidden = ops.activated_linear("gelu_tanh", h, stem["text_in"], ops.empty(len(h), d))
                ops.linear(hidden, stem["text_out"], x)
            else:
                ops.linear(ops.copy(inputs, h), stem["image_in"], x)
        return stream

    def norm(self, stream: Stream, out: Operand, scale: Tensor) -> Operand:
        update, stream.update = stream.update, None
        return self.ops.norm(stream.x, out, self.model.eps, center=True, scale=scale, update=update)

    def project(self, w: Layer, stream: Stream) -> None:
        """A block's first part: q, k and v, normalised and rotated."""
        ops, model, rows = self.ops, self.model, stream.rows
        h = ops.operand(len(stream.x), model.width, w["qkv"])
        qkv = ops.linear(self.norm(stream, h, stream.modulation.attention_scale), w["qkv"], self.qkv[rows])
        q_norm, k_norm, qk = w["q_norm"].data, w["k_norm"].data, qkv[:, : 2 * model.width]
        ops.head_norm_rope(qk, model.heads, q_norm, k_norm, self.rope[rows], model.eps, halves=False)

    def block(self, w: Layer, stream: Stream) -> None:
        """The rest of it: attention, then the MLP."""
        ops, model, modulation = self.ops, self.model, stream.modulation
        (count, d), (q, k, v) = stream.x.shape, columns(self.qkv, [model.width] * 3)
        y = ops.empty(count, d)
        for span in stream.spans:
            start, stop, causal = span.rows.start, span.rows.stop, span.is_text
            attended = ops.attention(
                q[start:stop], k[:stop], v[:stop], model.heads, causal=causal, offset=start if causal else 0
            )
            ops.linear(headroom.shrunk(ops, attended), w["attention_out"], stream.part(y, span))
        stream.update = headroom.update(ops, y, modulation.attention_gate)
        h = self.norm(stream, ops.operand(count, d, w["mlp_in"]), modulation.mlp_scale)
        gated = headroom.gated_linear(ops, h, w["mlp_in"], ops.operand(count, model.mlp, w["mlp_out"]))
        stream.update = headroom.update(ops, ops.linear(gated, w["mlp_out"], y), modulation.mlp_gate)
