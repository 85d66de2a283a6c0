"""Recognise the networks in a file by their tensors, and work out the config that such a file lacks.

Shapes give the sizes. What they can't show comes from the model folder's config, or else is as published.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from iris_cli.errors import IrisError
from iris_cli.kernels.weights import Matrix
from iris_cli.models.loading import key_maps
from iris_cli.models.loading.storage import Stored

Tensors = Mapping[str, Matrix]
Values = dict[str, Any]

# A tensor that only this network has. Whatever stands before its name is the network's prefix in the file.
ANCHORS = {
    "klein": ("double_stream_modulation_img.lin.weight", "double_stream_modulation_img.linear.weight"),
    "zimage": ("cap_pad_token",),
    "flux3": ("early_stream_modulations.txt.linear.weight",),
    "text_encoder": ("embed_tokens.weight", "token_embd.weight"),
    "vae": ("decoder.conv_in.weight",),
}
TITLES = {
    "klein": "FLUX.2 klein transformer",
    "zimage": "Z-Image transformer",
    "flux3": "FLUX.3 transformer",
    "text_encoder": "text encoder",
    "vae": "VAE",
}


def networks(tensors: Tensors) -> dict[str, str]:
    """The kinds of network in a file, each with its prefix."""
    return {
        kind: name.removesuffix(anchor)
        for kind, anchors in ANCHORS.items()
        for anchor in anchors
        for name in tensors
        if f".{name}".endswith(f".{anchor}")
    }


def misplaced(path: Path, tensors: Tensors, wanted: str) -> IrisError:
    """For a file that doesn't hold what its flag asks for."""
    if kind := next(iter(networks(tensors)), None):
        flag = f"--{kind.replace('_', '-')}" if kind in ("text_encoder", "vae") else "-d"
        return IrisError(f"{path} holds a {TITLES[kind]}, not {wanted}; pass it with {flag}")
    if any(re.search(r"\.lo(ra|kr)[._]", name) for name in tensors):
        return IrisError(f"{path} holds a LoRA, not {wanted}; pass it with --lora")
    example = f" (it has the tensor {min(tensors)[:100]})" if tensors else ""
    return IrisError(f"{path} doesn't hold {wanted}{example}; use a file made for one of `iris models`")


def extract(path: Path, stored: Stored, kind: str) -> dict[str, tuple[str, Matrix]]:
    """One network's tensors under diffusers' names, each with its name in the file."""
    if (prefix := networks(stored.tensors).get(kind)) is None:
        raise misplaced(path, stored.tensors, f"a {TITLES[kind]}")
    own = {name.removeprefix(prefix): tensor for name, tensor in stored.tensors.items() if name.startswith(prefix)}
    if kind == "klein" and any("guidance_in." in name or "guidance_embedder." in name for name in own):
        raise IrisError(f"{path} holds FLUX.2 dev, which Iris can't run; use a FLUX.2 klein file")
    if "token_embd.weight" in own and (arch := stored.metadata.get("general.architecture", "qwen3")) != "qwen3":
        raise IrisError(f"{path} holds a {str(arch)[:40]} model; use a GGUF of Qwen3")
    if kind == "zimage":
        own.pop("norm_final.weight", None)  # left in some files, and never used
    renamed = key_maps.translate(own, key_map(kind, _count(own, "decoder.up.")))
    return {ours: (prefix + theirs, tensor) for ours, (theirs, tensor) in renamed.items()}


def key_map(kind: str, levels: int = 0) -> key_maps.KeyMap:
    named = {"klein": key_maps.klein, "zimage": key_maps.zimage, "text_encoder": key_maps.qwen3}
    return key_maps.vae(levels) if kind == "vae" else named[kind]() if kind in named else {}


def config(path: Path, kind: str, tensors: Tensors, metadata: Values, known: Values) -> Values:
    """`known` is the config of the network that this one replaces, if there is one."""

    def size(module: str, axis: int = 0) -> int:
        tensor = tensors.get(f"{module}.weight")
        if tensor is None or tensor.ndim <= axis or 0 in tensor.shape:
            raise IrisError(f"{path} lacks a usable tensor for {module}; download or copy it again")
        return tensor.shape[axis]

    if kind == "klein":
        (width, head), block = (size("x_embedder"), size("transformer_blocks.0.attn.norm_q")), "transformer_blocks.0"
        return {"axes_dims_rope": [head // 4] * 4, **known} | {
            "attention_head_dim": head,
            "num_attention_heads": width // head,
            "mlp_ratio": (size(f"{block}.ff.linear_out", 1) + 0.5) / width,
            "in_channels": size("x_embedder", 1),
            "joint_attention_dim": size("context_embedder", 1),
            "timestep_guidance_channels": size("time_guidance_embed.timestep_embedder.linear_1", 1),
            "num_layers": _count(tensors, "transformer_blocks."),
            "num_single_layers": _count(tensors, "single_transformer_blocks."),
        }
    if kind == "zimage":
        heads = size("cap_embedder.1") // size("layers.0.attention.norm_q")
        return {"axes_dims": [32, 48, 48], "rope_theta": 256, "norm_eps": 1e-5, "t_scale": 1000, **known} | {
            "dim": size("cap_embedder.1"),
            "n_heads": heads,
            "n_kv_heads": heads,
            "in_channels": size("all_x_embedder.2-1", 1) // 4,
            "cap_feat_dim": size("cap_embedder.1", 1),
            "n_layers": _count(tensors, "layers."),
            "n_refiner_layers": _count(tensors, "noise_refiner."),
        }
    if kind == "text_encoder" and known.get("model_type") != "qwen3_vl":
        # The depth is not the file's: one without its unused last layers still has Z-Image's output in the same place.
        values = {"rope_theta": 1e6, "rms_norm_eps": 1e-6, "num_hidden_layers": 36, **known}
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
    if kind == "vae":
        levels = range(_count(tensors, "decoder.up_blocks."))
        return {"scaling_factor": 0.3611, "shift_factor": 0.1159, **known} | {
            "_class_name": "AutoencoderKLFlux2" if "bn.running_mean" in tensors else "AutoencoderKL",
            "latent_channels": size("decoder.conv_in", 1),
            "block_out_channels": [size(f"encoder.down_blocks.{i}.resnets.0.conv1") for i in levels],
            "decoder_block_out_channels": [size(f"decoder.up_blocks.{i}.resnets.0.conv1") for i in reversed(levels)],
            "layers_per_block": _count(tensors, "encoder.down_blocks.0.resnets."),
            "use_quant_conv": "bn.running_mean" in tensors or "quant_conv.weight" in tensors,
            "use_post_quant_conv": "bn.running_mean" in tensors or "post_quant_conv.weight" in tensors,
        }
    return known


def _count(tensors: Tensors, prefix: str) -> int:
    """How many numbered modules follow the prefix."""
    return len({name.removeprefix(prefix).partition(".")[0] for name in tensors if name.startswith(prefix)})
