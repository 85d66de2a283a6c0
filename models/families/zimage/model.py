"""Z-Image: image and caption rows are refined apart, then run together through one stack of blocks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch

from iris_cli.kernels.contract import F32, Operand, Ops, Tensor, Update, Weight, columns
from iris_cli.kernels.weights import Lora, Patch
from iris_cli.models import headroom
from iris_cli.models.families.model import Model
from iris_cli.models.families.sources import Sources
from iris_cli.models.families.stages import Stage, Workload
from iris_cli.models.loading.checkpoint import Layer, Table, Weights
from iris_cli.models.loading.lora import LoraSet
from iris_cli.models.positions import grid_table, timestep_embedding
from iris_cli.models.sampling import noise
from iris_cli.models.sampling.passes import Conditioning, Pass, Predict
from iris_cli.models.text.qwen import Qwen
from iris_cli.models.vae.flux import FluxVae

TEMPLATE = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
TAPS = (-1,)
MULTIPLE = 32  # image and caption are each padded to it with a learned token, which is attended to
HEAD_EPS, LAST_EPS = 1e-5, 1e-6


def stem_table(d: int, patch: int, time: int, modulated: Iterable[str]) -> Table:
    return {
        "image_in": {"all_x_embedder.2-1": (d, patch)},
        "time_in": {"t_embedder.mlp.0": (1024, 256)},
        "time_out": {"t_embedder.mlp.2": (time, 1024)},
        "modulation": {f"{block}.adaLN_modulation.0": (4 * d, time) for block in modulated},  # one matmul a step
        "last_modulation": {"all_final_layer.2-1.adaLN_modulation.1": (d, time)},
        "out": {"all_final_layer.2-1.linear": (patch, d)},
    }


def block_table(d: int, mlp: int, head: int) -> Table:
    return {
        "qkv": {f"attention.to_{part}": (d, d) for part in "qkv"},
        "q_norm": {"attention.norm_q": (head,)},
        "k_norm": {"attention.norm_k": (head,)},
        "attention_out": {"attention.to_out.0": (d, d)},
        "mlp_in": {"feed_forward.w1": (mlp, d), "feed_forward.w3": (mlp, d)},
        "mlp_out": {"feed_forward.w2": (d, mlp)},
        "before_attention": {"attention_norm1": (d,)},
        "after_attention_out": {"attention_norm2": (d,)},
        "before_mlp": {"ffn_norm1": (d,)},
        "after_mlp_out": {"ffn_norm2": (d,)},
    }


class ZImage(Model):
    def __init__(self, sources: Sources) -> None:
        super().__init__(sources)
        self.text, self.vae = Qwen(self.parts["text_encoder"], "qwen3", TAPS), FluxVae(self.parts["vae"])
        checkpoint = self.parts["transformer"]
        config = checkpoint.config
        self.width, self.heads = d, heads = config.size("dim"), config.size("n_heads")
        config.require(all_patch_size=[2], all_f_patch_size=[1], qk_norm=True, n_kv_heads=heads, siglip_feat_dim=None)
        self.mlp, time = int(d / 3 * 8), min(d, 256)
        self.axes, self.theta = config.axes("axes_dims", 3, d // heads), config.number("rope_theta")
        self.eps, self.time_scale = config.number("norm_eps"), config.number("t_scale")
        patch = 4 * config.size("in_channels")
        self.check_fit(config.size("cap_feat_dim"), patch)

        self.refiners = config.size("n_refiner_layers")
        counts = {"context_refiner": self.refiners, "noise_refiner": self.refiners, "layers": config.size("n_layers")}
        self.unquantized = ("*_refiner.*", "layers.0.*", f"layers.{counts['layers'] - 1}.*")
        names = (f"{prefix}.{i}" for prefix, count in counts.items() for i in range(count))
        blocks = {name: checkpoint.layer(block_table(d, self.mlp, d // heads), f"{name}.") for name in names}
        modulated = list(blocks)[self.refiners :]
        stem = checkpoint.layer(stem_table(d, patch, time, modulated), bias=True)
        caption = checkpoint.layer({"in": {"cap_embedder.1": (d, self.text.output_width)}}, bias=True)
        caption |= checkpoint.layer({"norm": {"cap_embedder.0": (self.text.output_width,)}})
        for layer, name in ((stem, "x_pad_token"), (caption, "cap_pad_token")):
            layer["pad"] = Weight((checkpoint.tensor(name, (1, d))[0],), modules=((name, 0),))
        # Its patches run row, column, channel, and it predicts minus the velocity. Both fold into two small layers.
        self.order = order = torch.arange(patch).view(4, -1).T.flatten()
        first, last = stem["image_in"], stem["out"]
        self.unfolded = {"image_in": first, "out": last}
        assert last.bias is not None
        stem["image_in"] = replace(first, parts=(first.parts[0].float()[:, order],))
        stem["out"] = replace(last, parts=(-last.parts[0].float()[order],), bias=-last.bias[order])

        checkpoint.finish()
        self.caption_refiner = Weights(caption, list(blocks.values())[: self.refiners])
        self.transformer = Weights(stem, [blocks[name] for name in modulated])
        self.open_tokenizer(TEMPLATE)
        self.read_scheduler(may_vary=False)

    def overlay(self, layer: Layer, loras: LoraSet) -> dict[str, Patch]:
        """Those of the two folded layers are folded in the same way."""
        found, same = super().overlay(layer, loras), torch.eye(len(self.order))
        for name in found.keys() & self.unfolded.keys():
            weight = self.unfolded[name]
            patch = loras.over(weight) or Patch()
            change, bias = patch.difference(weight.parts[0].float()), patch.bias
            if name == "out":
                found[name] = Patch(
                    (Lora(same, -change[self.order]),), bias=None if bias is None else -bias[self.order]
                )
            else:
                found[name] = Patch((Lora(change[:, self.order], same),), bias=bias)
        return found

    def stages(self, ops: Ops, load: Workload) -> dict[str, Stage]:
        text, encoder, *rest = super().stages(ops, load).items()
        ops = dict(rest)["transformer"].ops
        work, refined = self.transformer_work(ops, load.text_tokens), 4 * load.passes * load.text_tokens * self.width
        refiner = Stage(
            "caption refiner", [self.caption_refiner], "image", ops, lambda _: work, refined, quantizable=True
        )
        return dict([text, encoder, ("refiner", refiner), *rest])

    def noise(self, ops: Ops, rng: str, seed: int, rows: int, cols: int) -> Tensor:
        return noise.draw_patches(ops, rng, seed, rows, cols, self.vae.token_width)

    def encode_text(self, ops: Ops, weights: Weights, ids: Sequence[int]) -> Tensor:
        return self.text.encode(ops, weights, ids)

    def refine_text(self, ops: Ops, enter: Callable[[str], Weights], text: Tensor) -> Tensor:
        weights, padded = enter("refiner"), len(text) + -len(text) % MULTIPLE
        stem, wide = weights.stem, ops.copy(text, ops.empty(*text.shape, dtype=F32))
        h = ops.norm(wide, ops.empty(*text.shape), self.eps, center=False, weight=stem["norm"].data)
        x = _embed(ops, h, stem["in"], stem["pad"], ops.empty(padded, self.width, dtype=F32))
        rope, update = ops.upload(self._caption_rope(padded), F32), None
        for w in weights.blocks:
            update = self._block(ops, w, x, rope, [None] * 4, update)
        self._apply(ops, x, update)
        return x

    def _caption_rope(self, rows: int) -> Tensor:
        return grid_table((range(1, rows + 1), (0,), (0,)), self.axes, self.theta)

    def predictor(self, ops: Ops, stem: Layer, conditioning: Conditioning) -> Predict:
        text = conditioning.text
        image = grid_table(((len(text) + 1,), *conditioning.grids()[0]), self.axes, self.theta, conditioning.wrap)
        origin = grid_table(((0,), (0,), (0,)), self.axes, self.theta).expand(-len(image) % MULTIPLE, -1)
        rope = ops.upload(torch.cat([image, origin, self._caption_rope(len(text))]), F32)
        return lambda latent, sigma, _: self._forward(ops, stem, rope, text, latent, sigma)

    def _apply(self, ops: Ops, x: Tensor, update: Update | None) -> None:
        """Add an update that no block's norm is going to."""
        if update is not None:
            ops.norm(x, ops.empty(*x.shape), self.eps, center=False, update=update)

    def _forward(self, ops: Ops, stem: Layer, rope: Tensor, text: Tensor, latent: Tensor, sigma: float) -> Pass:
        d, count, split = self.width, len(latent), len(rope) - len(text)
        time = ops.linear(ops.upload(timestep_embedding(self.time_scale * (1 - sigma), 256)), stem["time_in"])
        time = ops.linear(ops.activate("silu", time, time), stem["time_out"])
        vectors = ops.linear(time, stem["modulation"], ops.empty(1, stem["modulation"].rows, dtype=F32))
        x = ops.empty(len(rope), d, dtype=F32)
        _embed(ops, ops.copy(latent, ops.empty(*latent.shape)), stem["image_in"], stem["pad"], x[:split])
        ops.copy(text, x[split:])

        update = None
        for index in range(len(self.transformer.blocks)):
            w = yield None
            rows = slice(split if index < self.refiners else None)
            if index == self.refiners:
                self._apply(ops, x[:split], update)
                update = None
            own = columns(vectors[:, 4 * d * index :], [d] * 4)
            update = self._block(ops, w, x[rows], rope[rows], own, update)

        scale = ops.linear(ops.activate("silu", time, time), stem["last_modulation"], ops.empty(1, d, dtype=F32))
        update = update and update._replace(value=update.value[:count])
        h = ops.norm(x[:count], ops.empty(count, d), LAST_EPS, center=True, scale=scale, update=update)
        return ops.linear(h, stem["out"], ops.empty(*latent.shape, dtype=F32))

    def _block(
        self, ops: Ops, w: Layer, x: Tensor, rope: Tensor, vectors: Sequence[Tensor | None], update: Update | None
    ) -> Update:
        d, mlp = self.width, self.mlp
        attention_scale, attention_gate, mlp_scale, mlp_gate = vectors

        def normed(norm: str, weight: Weight, scale: Tensor | None, update: Update | None) -> Operand:
            h = ops.operand(len(x), d, weight)
            return ops.norm(x, h, self.eps, center=False, weight=w[norm].data, scale=scale, update=update)

        def narrow(name: str, h: Operand, gate: Tensor | None) -> Update:
            eps = self.eps * headroom.scale(ops) ** 2  # the RMS norm that follows restores the size
            return Update(ops.linear(h, w[name]), gate, w[f"after_{name}"].data, eps)

        wide = ops.linear(normed("before_attention", w["qkv"], attention_scale, update), w["qkv"])
        ops.head_norm_rope(
            wide[:, : 2 * d], self.heads, w["q_norm"].data, w["k_norm"].data, rope, HEAD_EPS, halves=False
        )
        q, k, v = columns(wide, [d] * 3)
        update = narrow("attention_out", headroom.shrunk(ops, ops.attention(q, k, v, self.heads)), attention_gate)
        h, gated = normed("before_mlp", w["mlp_in"], mlp_scale, update), ops.operand(len(x), mlp, w["mlp_out"])
        return narrow("mlp_out", headroom.gated_linear(ops, h, w["mlp_in"], gated), mlp_gate)


def _embed(ops: Ops, h: Operand, weight: Weight, pad: Weight, out: Tensor) -> Tensor:
    ops.linear(h, weight, out[: len(h)])
    if len(out) > len(h):
        ops.copy(pad.data, out[len(h) :])
    return out
