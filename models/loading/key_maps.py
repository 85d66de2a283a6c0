"""The names that single files and LoRAs give to a network's modules, against the key tables' diffusers names."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from iris_cli.kernels.quant.formats import Packed
from iris_cli.kernels.weights import Matrix

# A module's rows are cut into equal shares. Each goes to one of diffusers' modules, as its share number so-and-so.
KeyMap = Mapping[str, tuple[tuple[str, int], ...]]
MAX_BLOCKS = 100


def _key_map(*groups: tuple[str, str, Mapping[str, str]]) -> dict[str, tuple[tuple[str, int], ...]]:
    """From their prefix, diffusers', and the names after them. `#` is any block's number, and `*` is q, k and v."""
    table = {}
    for their_prefix, prefix, names in groups:
        for number in map(str, range(MAX_BLOCKS if "#" in prefix else 1)):
            for theirs, ours in names.items():
                modules = [(prefix + ours).replace("#", number).replace("*", part) for part in "qkv"]
                table[(their_prefix + theirs).replace("#", number)] = tuple((m, 0) for m in dict.fromkeys(modules))
    return table


def klein() -> KeyMap:
    """BFL's."""
    stem = {
        "img_in": "x_embedder",
        "txt_in": "context_embedder",
        "time_in.in_layer": "time_guidance_embed.timestep_embedder.linear_1",
        "time_in.out_layer": "time_guidance_embed.timestep_embedder.linear_2",
        "double_stream_modulation_img.lin": "double_stream_modulation_img.linear",
        "double_stream_modulation_txt.lin": "double_stream_modulation_txt.linear",
        "single_stream_modulation.lin": "single_stream_modulation.linear",
        "final_layer.linear": "proj_out",
    }
    double = {
        "img_attn.qkv": "attn.to_*",
        "img_attn.norm.query_norm": "attn.norm_q",
        "img_attn.norm.key_norm": "attn.norm_k",
        "img_attn.proj": "attn.to_out.0",
        "img_mlp.0": "ff.linear_in",
        "img_mlp.2": "ff.linear_out",
        "txt_attn.qkv": "attn.add_*_proj",
        "txt_attn.norm.query_norm": "attn.norm_added_q",
        "txt_attn.norm.key_norm": "attn.norm_added_k",
        "txt_attn.proj": "attn.to_add_out",
        "txt_mlp.0": "ff_context.linear_in",
        "txt_mlp.2": "ff_context.linear_out",
    }
    single = {
        "linear1": "attn.to_qkv_mlp_proj",
        "norm.query_norm": "attn.norm_q",
        "norm.key_norm": "attn.norm_k",
        "linear2": "attn.to_out",
    }
    table = _key_map(
        ("", "", stem),
        ("double_blocks.#.", "transformer_blocks.#.", double),
        ("single_blocks.#.", "single_transformer_blocks.#.", single),
    )
    # BFL's rows are shift then scale, and diffusers' scale then shift.
    return table | {"final_layer.adaLN_modulation.1": (("norm_out.linear", 1), ("norm_out.linear", 0))}


def zimage() -> KeyMap:
    """ComfyUI's."""
    attention = {"qkv": "to_*", "out": "to_out.0", "q_norm": "norm_q", "k_norm": "norm_k"}
    return _key_map(
        ("", "", {"x_embedder": "all_x_embedder.2-1"}),
        ("final_layer.", "all_final_layer.2-1.", {name: name for name in ("linear", "adaLN_modulation.1")}),
        *(
            (f"{s}.#.attention.", f"{s}.#.attention.", attention)
            for s in ("layers", "noise_refiner", "context_refiner")
        ),
    )


def qwen3() -> KeyMap:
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
    return _key_map(("", "", stem), ("blk.#.", "layers.#.", block))


def vae(levels: int) -> KeyMap:
    """Latent Diffusion's, whose decoder numbers its levels from the output."""
    resnet = {name: name for name in ("norm1", "conv1", "norm2", "conv2")} | {"nin_shortcut": "conv_shortcut"}
    attention = {"norm": "group_norm", "q": "to_q", "k": "to_k", "v": "to_v", "proj_out": "to_out.0"}
    mixes = {"encoder.quant_conv": "quant_conv", "decoder.post_quant_conv": "post_quant_conv"}
    groups = [("", "", mixes)]
    for half, way in (("encoder", "down"), ("decoder", "up")):
        groups += [(f"{half}.mid.block_{i + 1}.", f"{half}.mid_block.resnets.{i}.", resnet) for i in range(2)]
        groups += [(f"{half}.mid.attn_1.", f"{half}.mid_block.attentions.0.", attention)]
        groups += [(f"{half}.", f"{half}.", {"norm_out": "conv_norm_out"})]
        for level in range(levels):
            theirs = f"{half}.{way}.{level if way == 'down' else levels - 1 - level}."
            ours = f"{half}.{way}_blocks.{level}."
            groups += [(f"{theirs}block.#.", f"{ours}resnets.#.", resnet)]
            groups += [(theirs, ours, {f"{way}sample.conv": f"{way}samplers.0.conv"})]
    return _key_map(*groups)


def translate(tensors: Mapping[str, Matrix], key_map: KeyMap) -> dict[str, tuple[str, Matrix]]:
    """Each tensor under diffusers' name, with the name that it had. Any other name passes through."""
    shares: dict[str, dict[int, Matrix]] = {}
    origins = {}
    for name, tensor in tensors.items():
        module, _, kind = name.rpartition(".")
        targets = key_map.get(module, ())
        if not targets or not tensor.ndim or len(tensor) % len(targets) or not len(tensor):
            shares[name], origins[name] = {0: tensor}, name
            continue
        for (target, position), share in zip(targets, tensor.split(len(tensor) // len(targets)), strict=True):
            ours = f"{target}.{'weight' if kind == 'scale' else kind}"
            shares.setdefault(ours, {})[position], origins[ours] = share, name
    return {name: (origins[name], _stacked([parts[i] for i in sorted(parts)])) for name, parts in shares.items()}


def _stacked(parts: list[Matrix]) -> Matrix:
    first = parts[0]
    if len(parts) == 1:
        return first
    if not isinstance(first, Packed):
        return torch.cat(parts)  # type: ignore[arg-type]  # shares of one tensor
    names = [name for name in ("data", "scales", "run_scales") if getattr(first, name) is not None]
    return replace(first, **{name: torch.cat([getattr(part, name) for part in parts]) for name in names})  # type: ignore[arg-type]
