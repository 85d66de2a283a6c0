"""Qwen3, or Qwen3-VL's text model, as a text encoder: the outputs of some of its layers, side by side."""

from collections.abc import Sequence

from iris_cli.errors import IrisError
from iris_cli.kernels.contract import F32, Ops, Tensor, Update, columns
from iris_cli.kernels.weights import Patch
from iris_cli.models import headroom
from iris_cli.models.loading.checkpoint import Checkpoint, Table, Weights
from iris_cli.models.positions import axis_table

TITLES = {"qwen3": "Qwen3", "qwen3_vl": "Qwen3-VL"}


class Qwen3:
    def __init__(self, checkpoint: Checkpoint, taps: Sequence[int], *, vision: bool = False) -> None:
        """`taps` counts layers from 1, and -1 is the one before the last. Layers after the last tap are never read."""
        config, root = checkpoint.config, "" if "embed_tokens.weight" in checkpoint.tensors else "model."
        if (found := str(config.get("model_type", "qwen3"))) != (wanted := "qwen3_vl" if vision else "qwen3"):
            held = TITLES.get(found, f"a {found[:40]!r} model")
            raise IrisError(
                f"{checkpoint.path} holds {held}, which this model can't read; use its {TITLES[wanted]}", "bad_file"
            )
        if vision:  # on text alone its three-axis positions are the ordinary ones
            config, root = config.section("text_config"), root and "model.language_model."
        config.require(hidden_act="silu", attention_bias=False, use_sliding_window=False)
        config.require(
            **{f"rope_{key}.{kind}": "default" for key in ("scaling", "parameters") for kind in ("type", "rope_type")}
        )
        layers = config.size("num_hidden_layers", least=max(2, taps[-1]))
        self.taps = taps = [tap if tap > 0 else layers + tap for tap in taps]
        self.width = d = config.size("hidden_size")
        self.output_width, self.vocabulary = len(taps) * d, config.size("vocab_size")
        self.mlp = mlp = config.size("intermediate_size")
        self.heads, self.head_size = config.size("num_attention_heads"), config.size("head_dim", 128)
        self.qkv = q, kv, _ = [n * self.head_size for n in (self.heads, *[config.size("num_key_value_heads")] * 2)]
        self.eps = config.number("rms_norm_eps")
        self.theta = config.number("rope_parameters.rope_theta" if config.get("rope_parameters") else "rope_theta")
        block: Table = {
            "attention_norm": {"input_layernorm": (d,)},
            "qkv": {"self_attn.q_proj": (q, d), "self_attn.k_proj": (kv, d), "self_attn.v_proj": (kv, d)},
            "q_norm": {"self_attn.q_norm": (self.head_size,)},
            "k_norm": {"self_attn.k_norm": (self.head_size,)},
            "attention_out": {"self_attn.o_proj": (d, q)},
            "mlp_norm": {"post_attention_layernorm": (d,)},
            "mlp_in": {"mlp.gate_proj": (mlp, d), "mlp.up_proj": (mlp, d)},
            "mlp_out": {"mlp.down_proj": (d, mlp)},
        }
        self.embedding = checkpoint.layer({"table": {"embed_tokens": (self.vocabulary, d)}}, root)["table"]
        self.embedding_patch: Patch | None = None
        # transformers reports the very last layer's output after the final norm, and all others without it.
        stem = checkpoint.layer({"last_norm": {"norm": (d,)}}, root) if layers == taps[-1] else {}
        self.weights = Weights(stem, [checkpoint.layer(block, f"{root}layers.{i}.") for i in range(taps[-1])])
        checkpoint.finish(
            "lm_head.",
            "model.visual.",
            "visual.",
            f"{root}norm.",
            *(f"{root}layers.{i}." for i in range(taps[-1], layers)),
        )

    def work(self, element: int, tokens: int) -> int:
        inputs = 3 * self.width + 2 * sum(self.qkv) + 3 * self.mlp + 3 * self.output_width
        return tokens * (4 * self.width + element * inputs)

    def _embed(self, ids: list[int]) -> Tensor:
        rows = self.embedding.parts[0][ids].float()
        if self.embedding_patch is not None:
            for row, token in zip(rows.split(1), ids, strict=True):
                row += self.embedding_patch.difference(row, token)
        return rows

    def encode(
        self,
        ops: Ops,
        weights: Weights,
        ids: Sequence[int],
        padding: Sequence[int] = (),
        pad_position: int | None = None,
    ) -> Tensor:
        tokens, real = len(ids) + len(padding), len(ids)
        x = ops.empty(tokens, self.width, dtype=F32)
        rows = ops.upload(self._embed([*ids, *padding[:1]]), F32)
        ops.copy(rows[:real], x[:real])
        if padding:
            ops.copy(rows[real:], x[real:])
        positions = range(tokens) if pad_position is None else [*range(real), *[pad_position] * len(padding)]
        rope = ops.upload(axis_table(positions, self.head_size, self.theta), F32)
        out = ops.empty(tokens, self.output_width, dtype=headroom.text_dtype(ops))
        taps = dict(zip(self.taps, columns(out, [self.width] * len(self.taps)), strict=True))
        h, y, qkv, gated = (ops.empty(tokens, n) for n in (self.width, self.width, sum(self.qkv), self.mlp))
        q, k, v = columns(qkv, self.qkv)
        qk, k, v = qkv[:, : sum(self.qkv[:2])], k[:real], v[:real]

        update, gate = None, headroom.restoring(ops, self.width)
        for number, w in enumerate(weights.blocks, 1):
            ops.norm(x, h, self.eps, center=False, weight=w["attention_norm"].data, update=update)
            ops.linear(h, w["qkv"], qkv)
            ops.head_norm_rope(qk, self.heads, w["q_norm"].data, w["k_norm"].data, rope, self.eps, halves=True)
            attended = headroom.shrunk(ops, ops.attention(q, k, v, self.heads, causal=True))
            update = Update(ops.linear(attended, w["attention_out"], y), gate)
            ops.norm(x, h, self.eps, center=False, weight=w["mlp_norm"].data, update=update)
            update = Update(ops.linear(headroom.gated_linear(ops, h, w["mlp_in"], gated), w["mlp_out"], y), gate)
            if number in taps:
                ops.add(x, y, gate)
                ops.copy(x, taps[number])
                update = None
        if "last_norm" in weights.stem:
            ops.norm(x, taps[self.taps[-1]], self.eps, center=False, weight=weights.stem["last_norm"].data)
        return out
