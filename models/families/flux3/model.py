"""FLUX.3 Image Klein: text, image and references each run their own blocks, then joint ones. All blocks are alike."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from iris_cli.kernels.contract import F32, Operand, Ops, Tensor, Update, columns
from iris_cli.models import headroom
from iris_cli.models.families.model import Model
from iris_cli.models.families.sources import Sources
from iris_cli.models.families.stages import Stage, Workload
from iris_cli.models.families.variant import Variant
from iris_cli.models.loading.checkpoint import Layer, Table, Weights
from iris_cli.models.positions import grid_table, joined, timestep_embedding
from iris_cli.models.sampling.passes import Conditioning, Pass, Predict
from iris_cli.models.text.qwen import Qwen
from iris_cli.models.vae.flux import FluxVae

TEMPLATE = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
MULTIPLE = 80  # the prompt is padded to it, and the transformer attends to the padding
PAD_POSITION = 1  # of every padding token, inside the text encoder
TAPS = range(4, 33, 4)
PITCH = 0.5  # between neighbouring image tokens, on the rotary axes


def mode_table(mode: str, theirs: str, d: int, inputs: int) -> Table:
    """A mode's way in, and its shift, scale and gate: for its own blocks, and then for the joint ones."""
    return {
        f"{mode}.embed": {"context_embedder" if mode == "text" else f"x_embedders.{theirs}": (d, inputs)},
        f"{mode}.modulation": {
            f"{kind}_stream_modulations.{theirs}.linear": (3 * d, d) for kind in ("early", "single")
        },
    }


def time_table(ours: str, theirs: str, d: int, size: int) -> Table:
    return {f"{ours}_in": {f"{theirs}.linear_1": (d, size)}, f"{ours}_out": {f"{theirs}.linear_2": (d, d)}}


def block_table(d: int, mlp: int, head: int, mode: str) -> Table:
    return {
        f"{mode}.in": {f"attn.to_{part}": (d, d) for part in "qkv"},
        "q_norm": {"attn.norm_q": (head,)},
        "k_norm": {"attn.norm_k": (head,)},
        "attention_out": {"attn.to_out.0": (d, d)},
        "mlp_in": {"ff.linear_in": (2 * mlp, d)},
        "mlp_out": {"ff.linear_out": (d, mlp)},
    }


class Flux3(Model):
    license_note = "is under the FLUX Kommunity License, which limits commercial use"
    unquantized_in_fp8 = ("txt_mode_blocks.*",)  # as in its maker's FP8 file

    def __init__(self, sources: Sources) -> None:
        super().__init__(sources)
        self.text, self.vae = Qwen(self.parts["text_encoder"], "qwen3_vl", TAPS), FluxVae(self.parts["vae"])
        checkpoint = self.parts["transformer"]
        config = checkpoint.config
        self.heads, head = config.size("num_attention_heads", 24), config.size("attention_head_dim")
        self.width = d = self.heads * head
        self.mlp = int(d * config.number("mlp_ratio", 3.0))
        self.axes, self.theta = config.axes("axes_dims_rope", 4, head), config.number("rope_theta", 10000)
        self.eps, self.time_size = config.number("eps", 1e-6), config.size("timestep_channels", 256)
        channels, self.flow_map = config.size("in_channels", 128), bool(config.get("flow_map"))
        self.variant = Variant(self.flow_map, "")  # its tensors leave no doubt
        config.require(cond_in_channels=channels)
        self.check_fit(config.size("joint_attention_dim"), channels)

        def blocks(mode: str, prefix: str, count: str = "num_layers") -> list[Layer]:
            table = block_table(d, self.mlp, head, mode)
            return [checkpoint.layer(table, f"{prefix}.{i}.") for i in range(config.size(count))]

        table = {
            **mode_table("text", "txt", d, self.text.output_width),
            **mode_table("image", "image", d, channels),
            **time_table("time", "timestep_embedder", d, self.time_size),
            **(time_table("target", "target_timestep_embedder", d, self.time_size) if self.flow_map else {}),
            "last_modulation": {"norm_out.linear": (2 * d, d)},
            "out": {"proj_out": (channels, d)},
        }
        own = blocks("text", "txt_mode_blocks") + blocks("image", "mode_blocks.image")
        self.transformer = Weights(
            checkpoint.layer(table), own + blocks("all", "single_transformer_blocks", "num_single_layers")
        )
        stem = checkpoint.layer(mode_table("references", "image_cond", d, channels))
        self.for_references = Weights(stem, blocks("references", "mode_blocks.image_cond"))
        checkpoint.finish()
        self.open_tokenizer(TEMPLATE)

    def stages(self, ops: Ops, load: Workload) -> dict[str, Stage]:
        stages = super().stages(ops, load)
        if load.reference_tokens:
            stages["transformer"] = replace(stages["transformer"], weights=[self.for_references, self.transformer])
        return stages

    def reference_pixels(self, count: int) -> int:
        return 2048 * 2048 if count == 1 else 1024 * 1024

    def encode_text(self, ops: Ops, weights: Weights, ids: Sequence[int]) -> Tensor:
        padding = min(-len(ids) % MULTIPLE, self.family.max_tokens - len(ids))
        return self.text.encode(ops, weights, ids, [self.tokenizer.pad] * padding, PAD_POSITION)

    def predictor(self, ops: Ops, stem: Layer, conditioning: Conditioning) -> Predict:
        text = conditioning.text
        tables = [grid_table(((0,), (0,), (0,), range(len(text))), self.axes, self.theta)]
        for index, (rows, cols) in enumerate(conditioning.grids()):
            tables.append(grid_table(((0,), rows, cols, (-index,)), self.axes, self.theta, conditioning.wrap, PITCH))
        rope = ops.upload(joined(*tables), F32)
        start, end = len(text), len(text) + conditioning.rows * conditioning.cols
        spans = {"text": slice(0, start), "image": slice(start, end)}
        if conditioning.references:
            spans["references"] = slice(end, len(rope))

        embedded = ops.empty(len(rope), self.width, dtype=F32)  # all but the image's rows
        headroom.embed_text(ops, text, stem["text.embed"], embedded[:start])
        for reference in conditioning.references:
            tokens = reference.flatten(0, 1)
            start, end = end, end + len(tokens)
            ops.linear(ops.copy(tokens, ops.empty(*tokens.shape)), stem["references.embed"], embedded[start:end])

        def predict(latent: Tensor, sigma: float, target: float) -> Pass:
            x = ops.copy(embedded, ops.empty(*embedded.shape, dtype=F32))
            ops.linear(ops.copy(latent, ops.empty(*latent.shape)), stem["image.embed"], x[spans["image"]])
            return self._forward(ops, stem, rope, spans, x, self._times(ops, stem, sigma, target))

        return predict

    def _times(self, ops: Ops, stem: Layer, sigma: float, target: float) -> Tensor:
        """A row for the image, and one for text and references, which are clean. A flow map adds its target level."""

        def embed(name: str, *levels: float) -> Tensor:
            h = ops.upload(torch.cat([timestep_embedding(1000 * level, self.time_size) for level in levels]))
            h = ops.linear(h, stem[f"{name}_in"])
            return ops.linear(ops.activate("silu", h, h), stem[f"{name}_out"])

        times = embed("time", sigma, 0)
        if "target_in" in stem:
            ops.add(times, embed("target", target, target))
        ops.activate("silu", times, times)
        return times

    def _forward(self, ops: Ops, stem: Layer, rope: Tensor, spans: dict[str, slice], x: Tensor, times: Tensor) -> Pass:
        d = self.width

        def modulation(time: Tensor, name: str) -> list[Tensor]:
            rows = stem[name].rows
            return columns(ops.linear(time, stem[name], ops.empty(1, rows, dtype=F32)), [d] * (rows // d))

        vectors = {
            mode: modulation(times[:1] if mode == "image" else times[1:], f"{mode}.modulation") for mode in spans
        }
        pending: dict[str, Update] = {}
        for _ in range(len(self.transformer.blocks) + len(self.for_references.blocks) * ("references" in spans)):
            w = yield None
            name = next(name for name in (*spans, "all") if f"{name}.in" in w)
            rows = spans.get(name, slice(0, len(x)))
            parts = spans if name == "all" else {name: slice(None)}
            own = {mode: vectors[mode][3:] if name == "all" else vectors[mode][:3] for mode in parts}
            h = ops.operand(rows.stop - rows.start, d, w[f"{name}.in"], w["mlp_in"])
            for mode, part in parts.items():
                shift, scale, _ = own[mode]
                ops.norm(
                    x[spans[mode]], h[part], self.eps, center=True, scale=scale, shift=shift, update=pending.get(mode)
                )
            y = self._block(ops, w, name, h, rope[rows])
            pending |= {mode: headroom.update(ops, y[part], own[mode][2]) for mode, part in parts.items()}

        image, (scale, shift) = x[spans["image"]], modulation(times[:1], "last_modulation")
        h = ops.norm(
            image, ops.empty(*image.shape), self.eps, center=True, scale=scale, shift=shift, update=pending["image"]
        )
        return ops.linear(h, stem["out"], ops.empty(len(image), stem["out"].rows, dtype=F32))

    def _block(self, ops: Ops, w: Layer, name: str, h: Operand, rope: Tensor) -> Tensor:
        d, wide = self.width, ops.linear(h, w[f"{name}.in"])
        q, k, v = columns(wide, [d] * 3)
        ops.head_norm_rope(
            wide[:, : 2 * d], self.heads, w["q_norm"].data, w["k_norm"].data, rope, self.eps, halves=False
        )
        y = ops.linear(headroom.shrunk(ops, ops.attention(q, k, v, self.heads)), w["attention_out"])
        gated = headroom.gated_linear(ops, h, w["mlp_in"], ops.operand(len(h), self.mlp, w["mlp_out"]))
        ops.add(y, ops.linear(gated, w["mlp_out"]))
        return y
