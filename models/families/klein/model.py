"""FLUX.2 klein: double-stream blocks, then single-stream blocks, over one buffer of text, image and reference rows.

In klein KV the references attend only to each other, at noise level 0. They run apart and once, as a prefix.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from iris_cli.kernels.contract import F32, Operand, Ops, Tensor, Update, Weight, columns
from iris_cli.models import headroom
from iris_cli.models.families.double_stream import DoubleStream, Stream, attention_table, head_norm_table
from iris_cli.models.families.klein import LARGE, kv
from iris_cli.models.families.model import Model
from iris_cli.models.families.sources import Sources
from iris_cli.models.families.stages import Stage, Workload
from iris_cli.models.loading.checkpoint import Layer, Table, Weights
from iris_cli.models.positions import grid_table, joined, timestep_embedding
from iris_cli.models.sampling.passes import Conditioning, Pass, Predict
from iris_cli.models.sampling.prefix import Prefix
from iris_cli.models.text.qwen import Qwen
from iris_cli.models.vae.flux import FluxVae

TEMPLATE = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
TEXT_LENGTH = 512  # a shorter prompt is padded to it, and the transformer attends to the padding
TAPS = (9, 18, 27)
REFERENCE_TIME = 10  # reference n sits at n times this on the first rotary axis


def stem_table(d: int, channels: int, text: int, time: int) -> Table:
    return {
        "image_in": {"x_embedder": (d, channels)},
        "text_in": {"context_embedder": (d, text)},
        "time_in": {"time_guidance_embed.timestep_embedder.linear_1": (d, time)},
        "time_out": {"time_guidance_embed.timestep_embedder.linear_2": (d, d)},
        "modulation": {
            "double_stream_modulation_txt.linear": (6 * d, d),
            "double_stream_modulation_img.linear": (6 * d, d),
            "single_stream_modulation.linear": (3 * d, d),
            "norm_out.linear": (2 * d, d),
        },
        "out": {"proj_out": (channels, d)},
    }


def double_table(d: int, mlp: int, head: int) -> Table:
    return {
        **attention_table(d),
        **head_norm_table(head),
        "text.mlp_in": {"ff_context.linear_in": (2 * mlp, d)},
        "text.mlp_out": {"ff_context.linear_out": (d, mlp)},
        "image.mlp_in": {"ff.linear_in": (2 * mlp, d)},
        "image.mlp_out": {"ff.linear_out": (d, mlp)},
    }


def single_table(d: int, mlp: int, head: int) -> Table:
    return {
        "in": {"attn.to_qkv_mlp_proj": (3 * d + 2 * mlp, d)},
        "q_norm": {"attn.norm_q": (head,)},
        "k_norm": {"attn.norm_k": (head,)},
        "out": {"attn.to_out": (d, d + mlp)},
    }


class Klein(Model):
    lone_reference_pixels = 2024 * 2024  # its maker's limit

    def __init__(self, sources: Sources) -> None:
        super().__init__(sources)
        self.text, self.vae = Qwen(self.parts["text_encoder"], "qwen3", TAPS, padded=True), FluxVae(self.parts["vae"])
        checkpoint = self.parts["transformer"]
        config = checkpoint.config
        config.require(patch_size=1, guidance_embeds=False)
        self.heads, head = config.size("num_attention_heads"), config.size("attention_head_dim")
        self.width = d = self.heads * head
        self.mlp = mlp = int(d * config.number("mlp_ratio", 3.0))
        self.axes, self.theta = config.axes("axes_dims_rope", 4, head), config.number("rope_theta", 2000)
        self.eps, self.time_size = config.number("eps", 1e-6), config.size("timestep_guidance_channels", 256)
        channels = config.size("in_channels")
        self.check_fit(config.size("joint_attention_dim"), channels)

        stem = checkpoint.layer(stem_table(d, channels, self.text.output_width, self.time_size))
        blocks = [
            checkpoint.layer(table(d, mlp, head), f"{prefix}.{i}.")
            for prefix, table, count in (
                ("transformer_blocks", double_table, "num_layers"),
                ("single_transformer_blocks", single_table, "num_single_layers"),
            )
            for i in range(config.size(count, least=0))
        ]
        checkpoint.finish()
        for block in blocks:
            if both := block.pop("in", None):
                block["qkv"], block["mlp_in"] = both.take(range(3 * d)), both.take(range(3 * d, both.rows))
        self.transformer = Weights(stem, blocks)
        self.open_tokenizer(TEMPLATE)
        self.kv = kv.is_kv(sources)
        self.header_notes = kv.NOTE if self.kv else {}
        self.read_scheduler(may_vary=True)
        self.size = self.parts["vae"].config.size("sample_size", 1024)
        if d == LARGE:  # a folder carries no other sign of its licence
            self.license_note = "is for non-commercial use only, under the FLUX Non-Commercial License"

    def stages(self, ops: Ops, load: Workload) -> dict[str, Stage]:
        stages = super().stages(ops, load)
        if self.kv and load.reference_tokens:
            own = stages["transformer"]
            size = load.reference_tokens * 2 * self.width * own.ops.dtype.itemsize
            stages["transformer"] = replace(own, prefix=[size] * len(self.transformer.blocks), shares_prefix=True)
        return stages

    def encode_text(self, ops: Ops, weights: Weights, ids: Sequence[int]) -> Tensor:
        return self.text.encode(ops, weights, ids, [self.tokenizer.pad] * (TEXT_LENGTH - len(ids)))

    def predictor(self, ops: Ops, stem: Layer, conditioning: Conditioning) -> Predict:
        text = conditioning.text
        tables = [grid_table(((0,), (0,), (0,), range(len(text))), self.axes, self.theta)]
        for index, (rows, cols) in enumerate(conditioning.grids()):
            tables.append(
                grid_table(((REFERENCE_TIME * index,), rows, cols, (0,)), self.axes, self.theta, conditioning.wrap)
            )
        rope = ops.upload(joined(*tables), F32)
        embedded = headroom.embed_text(ops, text, stem["text_in"], ops.empty(len(text), self.width, dtype=F32))
        references = [reference.flatten(0, 1) for reference in conditioning.references]
        if not (self.kv and references):
            return lambda latent, sigma, _: Forward(self, ops, rope, stem, embedded, [latent, *references], sigma).run()
        own, prefix = len(text) + conditioning.rows * conditioning.cols, conditioning.prefix or Prefix(ops)

        def predict(latent: Tensor, sigma: float, _: float) -> Pass:
            apart = References(self, ops, rope[own:], stem, references, prefix)
            return Forward(self, ops, rope[:own], stem, embedded, [latent], sigma).run(apart)

        return predict


class Forward(DoubleStream):
    """One pass over the text, if there is any, and the tokens of the pictures."""

    def __init__(
        self,
        model: Klein,
        ops: Ops,
        rope: Tensor,
        stem: Layer,
        text: Tensor | None,
        pictures: list[Tensor],
        sigma: float,
    ) -> None:
        super().__init__(ops, rope, model.width, model.heads, model.eps)
        self.model, self.stem, self.blocks = model, stem, len(model.transformer.blocks)
        time = ops.upload(timestep_embedding(1000 * sigma, model.time_size))
        for name in ("time_in", "time_out"):
            time = ops.linear(time, stem[name])
            ops.activate("silu", time, time)
        modulation = ops.linear(time, stem["modulation"], ops.empty(1, stem["modulation"].rows, dtype=F32))
        self.vectors = columns(modulation, [model.width] * 17)

        self.embed(text, pictures, stem["image_in"])
        start = 0 if text is None else len(text)
        self.image = slice(start, start + len(pictures[0]))
        self.streams = [Stream("text", slice(0, start), self.vectors[:6])] if start else []
        self.streams.append(Stream("image", slice(start, len(rope)), self.vectors[6:12]))
        self.pending: list[tuple[slice, Update | None]] = [(stream.rows, None) for stream in self.streams]

    def run(self, references: "References | None" = None) -> Pass:
        """The first picture's velocity."""
        ops, count = self.ops, self.image.stop - self.image.start
        for index in range(self.blocks):
            w = yield None
            qkv = ops.empty(len(self.x) + (len(references.rope) if references else 0), 3 * self.width)
            if references:
                references.fill(index, w, qkv[len(self.x) :])
            self.block(w, qkv, slice(len(self.x)) if index + 1 < self.blocks else self.image)
            del qkv  # before the pass waits for the next block

        update, (scale, shift) = self.pending[-1][1], self.vectors[15:]  # of the rows from the image's first on
        update = update and Update(update.value[:count], update.gate)
        h = self.norm(self.image, ops.empty(count, self.width), update, shift, scale)
        return ops.linear(h, self.stem["out"], ops.empty(count, self.stem["out"].rows, dtype=F32))

    def block(self, w: Layer, qkv: Tensor, wanted: slice | None) -> None:
        """`qkv` takes its own rows, and may hold further keys and values below them.

        Only the `wanted` rows need leave the block. With None, its work ends at the keys and values.
        """
        if "out" in w:
            self.single(w, qkv, wanted)
        else:
            self.double(w, qkv, wanted)

    def double(self, w: Layer, qkv: Tensor, wanted: slice | None) -> None:
        self.project(w, self.streams, [update for _, update in self.pending], qkv)
        if wanted:
            attended = headroom.shrunk(self.ops, self.attend(qkv, slice(len(self.x))))
            updates = self.mix(w, self.streams, attended)
            self.pending = [(stream.rows, update) for stream, update in zip(self.streams, updates, strict=True)]

    def attend(self, qkv: Tensor, rows: slice) -> Tensor:
        d = self.width
        return self.ops.attention(qkv[rows, :d], qkv[:, d : 2 * d], qkv[:, 2 * d :], self.heads)

    def hidden(self, h: Operand, first: Weight, second: Weight) -> Operand:
        return headroom.gated_linear(self.ops, h, first, self.ops.operand(len(h), self.model.mlp, second))

    def single(self, w: Layer, qkv: Tensor, wanted: slice | None) -> None:
        ops, d, own, (shift, scale, gate) = self.ops, self.width, slice(len(self.x)), self.vectors[12:15]
        h = ops.operand(len(self.x), d, w["qkv"], w["mlp_in"])
        for rows, update in self.pending:
            self.norm(rows, h[rows], update, shift, scale)
        ops.linear(h, w["qkv"], qkv[own])
        self.rotate(qkv, own, w)
        if wanted:
            attended = self.attend(qkv, wanted)
            both = ops.operand(len(attended), d + self.model.mlp, w["out"])
            y = ops.linear(headroom.gated_linear(ops, h[wanted], w["mlp_in"], both, attended), w["out"])
            self.pending = [(wanted, headroom.update(ops, y, gate))]


class References:
    """klein KV's references, for one pass. They run only if the prefix lacks their keys and values."""

    def __init__(self, model: Klein, ops: Ops, rope: Tensor, stem: Layer, tokens: list[Tensor], prefix: Prefix) -> None:
        self.rope, self.prefix, self.width = rope, prefix, model.width
        self.forward = cache(partial(Forward, model, ops, rope, stem, None, tokens, 0.0))

    def fill(self, index: int, w: Layer, qkv: Tensor) -> None:
        """Put a block's keys and values in their columns of `qkv`."""

        def compute() -> None:
            forward = self.forward()
            forward.block(w, qkv, slice(len(qkv)) if index + 1 < forward.blocks else None)

        self.prefix.fill(index, qkv[:, self.width :], compute)
