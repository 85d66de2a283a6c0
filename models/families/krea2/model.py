"""Krea 2: twelve layers of the text encoder are fused into one, and then run with the image through one stack."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from iris_cli.kernels.contract import F32, Operand, Ops, Tensor, Update, Weight, columns
from iris_cli.models import headroom
from iris_cli.models.families.model import Model, element_bytes
from iris_cli.models.families.sources import Sources
from iris_cli.models.families.stages import Stage, Workload
from iris_cli.models.loading import layout
from iris_cli.models.loading.checkpoint import Checkpoint, Layer, Table, Weights
from iris_cli.models.loading.config import Config
from iris_cli.models.loading.lora import LoraSet
from iris_cli.models.positions import grid_table, timestep_embedding
from iris_cli.models.sampling import noise
from iris_cli.models.sampling.passes import Conditioning, Pass, Predict
from iris_cli.models.text.qwen import Qwen
from iris_cli.models.text.templates import DESCRIBE
from iris_cli.models.vae.wan import WanVae

TAPS = range(2, 36, 3)
Attend = Callable[[Tensor, Tensor, Tensor, int], Tensor]


class Stack(NamedTuple):
    """The sizes of a stack of blocks. Those of the text fusion differ from the others only in having no modulation."""

    width: int
    heads: int
    kv_heads: int
    mlp: int
    eps: float

    @property
    def head(self) -> int:
        return self.width // self.heads

    def open(self, checkpoint: Checkpoint, prefix: str, count: int) -> list[Layer]:
        d, kv, mlp = self.width, self.kv_heads * self.head, self.mlp
        table: Table = {
            "qkv": {"attn.to_q": (d, d), "attn.to_k": (kv, d), "attn.to_v": (kv, d)},
            "gate": {"attn.to_gate": (d, d)},
            "attention_out": {"attn.to_out.0": (d, d)},
            "mlp_in": {"ff.gate": (mlp, d), "ff.up": (mlp, d)},
            "mlp_out": {"ff.down": (d, mlp)},
        }
        norms: Table = {
            "attention_norm": {"norm1": (d,)},
            "q_norm": {"attn.norm_q": (self.head,)},
            "k_norm": {"attn.norm_k": (self.head,)},
            "mlp_norm": {"norm2": (d,)},
        }
        names = (f"{prefix}.{i}." for i in range(count))
        return [checkpoint.layer(table, name) | _norms(checkpoint, norms, name) for name in names]

    def block(
        self,
        ops: Ops,
        w: Layer,
        x: Tensor,
        rope: Tensor,
        vectors: Sequence[Tensor | None],
        update: Update | None,
        attend: Attend,
        first: int = 0,
    ) -> Update:
        """The block's output for the rows from `first` on, which the next norm adds to x as it reads it."""
        d, kv, rows = self.width, self.kv_heads * self.head, len(x) - first
        attention_scale, attention_shift, attention_gate, mlp_scale, mlp_shift, mlp_gate = vectors
        norm = partial(ops.norm, eps=self.eps, center=False)

        h: Operand = ops.operand(len(x), d, w["qkv"], w["gate"])
        norm(x, h, weight=w["attention_norm"].data, scale=attention_scale, shift=attention_shift, update=update)
        qkv = ops.linear(h, w["qkv"])
        ops.head_norm_rope(
            qkv[:, : d + kv], self.heads, w["q_norm"].data, w["k_norm"].data, rope, self.eps, halves=False
        )
        q, k, v = columns(qkv, [d, kv, kv])
        attended = headroom.shrunk(ops, attend(q[first:], k, v, self.heads))
        h = ops.activate(
            "sigmoid", ops.linear(h[first:], w["gate"]), ops.operand(rows, d, w["attention_out"]), attended
        )
        update = Update(ops.linear(h, w["attention_out"]), headroom.restoring(ops, d, attention_gate))
        del qkv, q, k, v, attended

        h = ops.operand(rows, d, w["mlp_in"])
        norm(x[first:], h, weight=w["mlp_norm"].data, scale=mlp_scale, shift=mlp_shift, update=update)
        h = headroom.gated_linear(ops, h, w["mlp_in"], ops.operand(rows, self.mlp, w["mlp_out"]))
        return Update(ops.linear(h, w["mlp_out"]), headroom.restoring(ops, d, mlp_gate))


def _norms(checkpoint: Checkpoint, table: Table, prefix: str = "") -> Layer:
    """Their weights are stored less one."""
    layer = checkpoint.layer(table, prefix)
    return {name: replace(weight, parts=(weight.data.float() + 1,)) for name, weight in layer.items()}


class Krea2(Model):
    license_note = (
        "is under the Krea 2 Community License, which allows commercial use only below $1M of yearly revenue, "
        "and requires content filtering in deployments"
    )

    def __init__(self, sources: Sources) -> None:
        super().__init__(sources)
        index = Config(sources.path("transformer"), sources.config(layout.INDEXES[0]))
        index.require(patch_size=2, text_encoder_select_layers=list(TAPS))
        self.text, self.vae = Qwen(self.parts["text_encoder"], "qwen3_vl", TAPS), WanVae(self.parts["vae"])
        checkpoint = self.parts["transformer"]
        config = checkpoint.config
        config.require(num_text_layers=len(TAPS))
        head, t = config.size("attention_head_dim"), config.size("text_hidden_dim")
        self.width = d = head * config.size("num_attention_heads")
        self.eps, self.time_size = config.number("norm_eps", 1e-5), config.size("timestep_embed_dim", 256)
        self.axes, self.theta = config.axes("axes_dims_rope", 3, head), config.number("rope_theta", 1000)
        channels = config.size("in_channels")
        self.check_fit(len(TAPS) * t, channels)

        def stack(width: int, prefix: str) -> Stack:
            heads, kv_heads = (config.size(f"{prefix}num_{kind}_heads") for kind in ("attention", "key_value"))
            return Stack(width, heads, kv_heads, config.size(f"{prefix}intermediate_size"), self.eps)

        self.stack, self.text_stack = stack(d, ""), stack(t, "text_")
        self.layerwise, refiners = (config.size(f"num_{kind}_text_blocks") for kind in ("layerwise", "refiner"))
        table: Table = {"text_in": {"txt_in.linear_1": (d, t)}, "text_out": {"txt_in.linear_2": (d, d)}}
        self.fusion = Weights(
            checkpoint.layer(table, bias=True) | _norms(checkpoint, {"text_norm": {"txt_in.norm": (t,)}}),
            self.text_stack.open(checkpoint, "text_fusion.layerwise_blocks", self.layerwise)
            + self.text_stack.open(checkpoint, "text_fusion.refiner_blocks", refiners),
        )
        self.projector = checkpoint.layer({"sum": {"text_fusion.projector": (1, len(TAPS))}})["sum"]

        table = {
            "image_in": {"img_in": (d, channels)},
            "time_in": {"time_embed.linear_1": (d, self.time_size)},
            "time_out": {"time_embed.linear_2": (d, d)},
            "modulation": {"time_mod_proj": (6 * d, d)},
            "out": {"final_layer.linear": (channels, d)},
        }
        blocks = self.stack.open(checkpoint, "transformer_blocks", config.size("num_layers"))
        stem = checkpoint.layer(table, bias=True) | _norms(checkpoint, {"last_norm": {"final_layer.norm": (d,)}})
        tables = [f"transformer_blocks.{i}.scale_shift_table" for i in range(len(blocks))]
        stem["tables"] = checkpoint.vector(tables, (6 * d,))
        stem["last_table"] = checkpoint.vector(["final_layer.scale_shift_table"], (2, d))
        self.transformer = Weights(stem, blocks)
        checkpoint.finish()
        self.open_tokenizer(DESCRIBE.text)
        self.read_schedule()
        self.fusion_loras: str | None = None
        self.use_loras(LoraSet())

    def use_loras(self, loras: LoraSet) -> None:
        super().use_loras(loras)
        if (key := loras.key([{"sum": self.projector}, self.fusion.stem, *self.fusion.blocks])) != self.fusion_loras:
            shares, patch = self.projector.parts[0].float(), loras.over(self.projector)
            self.tap_shares = (shares if patch is None else shares + patch.difference(shares))[0].tolist()
            # By the encoder's output, for as long as the engine keeps that.
            self.fused, self.fusion_loras = WeakTensorKeyDictionary(), key

    def stages(self, ops: Ops, load: Workload) -> dict[str, Stage]:
        *before, transformer, decoder = super().stages(ops, load).items()
        ops, text = transformer[1].ops, self.text_stack
        inputs = 9 * text.width + 3 * text.mlp
        work = len(TAPS) * load.text_tokens * (4 * text.width + inputs * element_bytes(ops))
        fusion = Stage("text fusion", [self.fusion], "prompt", ops, lambda _: work, 16 * load.text_tokens * self.width)
        return dict([*before, ("fusion", fusion), transformer, decoder])

    def noise(self, ops: Ops, rng: str, seed: int, rows: int, cols: int) -> Tensor:
        return noise.draw_patches(ops, rng, seed, rows, cols, self.vae.token_width)

    def encode_text(self, ops: Ops, weights: Weights, ids: Sequence[int]) -> Tensor:
        return self.text.encode(ops, weights, ids)[DESCRIBE.dropped :]

    def refine_text(self, ops: Ops, enter: Callable[[str], Weights], text: Tensor) -> Tensor:
        known = self.fused.setdefault(text, {})
        if ops.dtype not in known:
            known[ops.dtype] = self._fuse(ops, enter("fusion"), text)
        fused: Tensor = known[ops.dtype]
        return fused

    def _fuse(self, ops: Ops, weights: Weights, text: Tensor) -> Tensor:
        """Blocks across each token's taps, a learned sum of the taps, and blocks across the tokens."""
        stack, stem, blocks, tokens = self.text_stack, weights.stem, iter(weights.blocks), len(text)
        origin = ops.upload(grid_table(((0,),), (stack.head,), self.theta), F32)
        unturned = ops.copy(origin, ops.empty(tokens * len(TAPS), stack.head, dtype=F32))

        taps, update = ops.copy(text, ops.empty(*text.shape, dtype=F32)), None
        x, across_taps = taps.view(-1, stack.width), partial(ops.segmented_attention, lengths=[len(TAPS)] * tokens)
        for w in islice(blocks, self.layerwise):
            update = stack.block(ops, w, x, unturned, [None] * 6, update, across_taps)
        assert update is not None
        ops.add(x, update.value, update.gate)

        x, update = ops.upload(torch.zeros(tokens, stack.width), F32), None
        for tap, share in zip(columns(taps, [stack.width] * len(TAPS)), self.tap_shares, strict=True):
            ops.add(x, tap, alpha=share)
        for w in blocks:
            update = stack.block(ops, w, x, unturned[:tokens], [None] * 6, update, ops.attention)

        h = ops.norm(x, ops.empty(*x.shape), self.eps, center=False, weight=stem["text_norm"].data, update=update)
        h = ops.activated_linear("gelu_tanh", h, stem["text_in"], ops.empty(tokens, self.width))
        return ops.linear(h, stem["text_out"], ops.empty(tokens, self.width, dtype=F32))

    def predictor(self, ops: Ops, stem: Layer, conditioning: Conditioning) -> Predict:
        text = conditioning.text
        origin = grid_table(((0,), (0,), (0,)), self.axes, self.theta).expand(len(text), -1)
        image = grid_table(((0,), *conditioning.grids()[0]), self.axes, self.theta, conditioning.wrap)
        rope = ops.upload(torch.cat([origin, image]), F32)
        return lambda latent, sigma, _: self._forward(ops, stem, rope, text, latent, sigma)

    def _modulations(self, ops: Ops, stem: Layer, sigma: float) -> tuple[Tensor, Tensor]:
        """A row for each block, and the last layer's scale and shift: what the time gives, plus their own tables."""
        d = self.width

        def plus(vector: Tensor, tables: Weight) -> Tensor:
            rows = tables.data.view(-1, vector.shape[1])
            ops.add(out := ops.copy(vector, ops.empty(*rows.shape, dtype=F32)), rows)
            return out

        h: Operand = ops.upload(timestep_embedding(1000 * sigma, self.time_size))
        h = ops.activated_linear("gelu_tanh", h, stem["time_in"], ops.empty(1, d))
        time = ops.linear(h, stem["time_out"])
        h = ops.activate("gelu_tanh", time, ops.empty(1, d))
        shared = ops.linear(h, stem["modulation"], ops.empty(1, 6 * d, dtype=F32))
        return plus(shared, stem["tables"]), plus(time, stem["last_table"])

    def _forward(self, ops: Ops, stem: Layer, rope: Tensor, text: Tensor, latent: Tensor, sigma: float) -> Pass:
        d, count = self.width, len(self.transformer.blocks)
        modulations, last = self._modulations(ops, stem, sigma)
        x = ops.empty(len(rope), d, dtype=F32)
        ops.copy(text, x[: len(text)])
        image = ops.linear(ops.copy(latent, ops.empty(*latent.shape)), stem["image_in"], x[len(text) :])

        update = None
        for index in range(count):
            w = yield None
            first = len(text) if index == count - 1 else 0  # only the image's rows leave the last block
            vectors = columns(modulations[index : index + 1], [d] * 6)
            update = self.stack.block(ops, w, x, rope, vectors, update, ops.attention, first)

        h, weight = ops.empty(len(image), d), stem["last_norm"].data
        ops.norm(image, h, self.eps, center=False, weight=weight, scale=last[:1], shift=last[1:], update=update)
        return ops.linear(h, stem["out"], ops.empty(*latent.shape, dtype=F32))
