"""Recognise Qwen3 and Qwen3-VL in a single file. This module doesn't import torch."""

from iris_cli.errors import IrisError
from iris_cli.models.loading.key_maps import KeyMap, key_map
from iris_cli.models.loading.network_kind import NetworkKind, Shapes, Values


def _names(shapes: Shapes) -> KeyMap:
    """llama.cpp's."""
    block = {
        "attn_norm": "input_layernorm",
        **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
        **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    }
    stem = {"token_embd": "embed_tokens", "output_norm": "norm", "output": "lm_head"}
    return key_map(("", "", stem), ("blk.#.", "layers.#.", block))


def _config(shapes: Shapes, known: Values) -> Values:
    metadata, size = shapes.metadata, shapes.size
    if (arch := metadata.get("general.architecture", "qwen3")) != "qwen3" and "token_embd.weight" in shapes.all_names:
        raise IrisError(f"{shapes.path} holds a {str(arch)[:40]} model; use a GGUF of Qwen3")
    # The two have the same language model. Only the vision tower, or the names that leave room for it, tell them apart.
    if any({"visual", "language_model"} & set(name.split(".")) for name in shapes.all_names):
        return known | {"model_type": "qwen3_vl"}
    # The depth is not the file's: one without its unused last layers still has Z-Image's output in the same place.
    values = {"rope_theta": 1e6, "rms_norm_eps": 1e-6, "num_hidden_layers": 36, **known, "model_type": "qwen3"}
    if theta := metadata.get("qwen3.rope.freq_base"):
        values |= {"rope_theta": theta, "rope_parameters": None}
    head = size("layers.0.self_attn.q_norm")
    return values | {
        "rms_norm_eps": metadata.get("qwen3.attention.layer_norm_rms_epsilon", values["rms_norm_eps"]),
        "vocab_size": size("embed_tokens"),
        "hidden_size": size("embed_tokens", 1),
        "intermediate_size": size("layers.0.mlp.up_proj"),
        "head_dim": head,
        "num_attention_heads": size("layers.0.self_attn.q_proj") // head,
        "num_key_value_heads": size("layers.0.self_attn.k_proj") // head,
    }


QWEN3 = NetworkKind("text encoder", "text_encoder", ("embed_tokens.weight", "token_embd.weight"), _config, _names)
