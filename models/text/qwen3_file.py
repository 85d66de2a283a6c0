"""Recognise Qwen3 and Qwen3-VL in a single file. This module doesn't import torch."""

from iris_cli.errors import IrisError
from iris_cli.models.loading.key_maps import KeyMap, key_map
from iris_cli.models.loading.network_kind import NetworkKind, Shapes, Values

FOREIGN = ("pre_feedforward_layernorm", "linear_attn")  # of Gemma 3 and Qwen3.5, whose other names are the same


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
    arch = shapes.metadata.get("general.architecture", "qwen3") if "token_embd.weight" in shapes.all_names else "qwen3"
    if arch not in ("qwen3", "qwen3vl"):
        raise IrisError(f"{shapes.path} holds a {str(arch)[:40]} model; use a GGUF of Qwen3", "bad_file")
    if any(f".{part}." in name for name in shapes.tensors for part in FOREIGN):
        raise IrisError(
            f"{shapes.path} holds a language model other than Qwen3; use this model's own text encoder", "bad_file"
        )
    # The two have the same language model. Only the vision tower, or the names that leave room for it, tell them apart.
    if arch == "qwen3vl" or any({"visual", "language_model"} & set(name.split(".")) for name in shapes.all_names):
        given = known.get("text_config")
        text = _language_model(shapes, arch, {"rope_theta": 5e6, **(given if isinstance(given, dict) else {})})
        return known | {"model_type": "qwen3_vl", "text_config": text}
    return _language_model(shapes, arch, {"rope_theta": 1e6, **known, "model_type": "qwen3"})


def _language_model(shapes: Shapes, arch: str, known: Values) -> Values:
    metadata, size = shapes.metadata, shapes.size
    # The depth is not the file's: one without its unused last layers still has Z-Image's output in the same place.
    values = {"rms_norm_eps": 1e-6, "num_hidden_layers": 36, **known}
    if theta := metadata.get(f"{arch}.rope.freq_base"):
        values |= {"rope_theta": theta, "rope_parameters": None}
    head = size("layers.0.self_attn.q_norm")
    return values | {
        "rms_norm_eps": metadata.get(f"{arch}.attention.layer_norm_rms_epsilon", values["rms_norm_eps"]),
        "vocab_size": size("embed_tokens"),
        "hidden_size": size("embed_tokens", 1),
        "intermediate_size": size("layers.0.mlp.up_proj"),
        "head_dim": head,
        "num_attention_heads": size("layers.0.self_attn.q_proj") // head,
        "num_key_value_heads": size("layers.0.self_attn.k_proj") // head,
    }


QWEN3 = NetworkKind("text encoder", "text_encoder", ("embed_tokens.weight", "token_embd.weight"), _config, _names)
