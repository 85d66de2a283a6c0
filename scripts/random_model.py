"""Have diffusers build and save a klein with random weights, at full size or with smaller widths.

    python scripts/random_model.py FOLDER

The weights are lively on purpose: norm weights, biases and batch-norm statistics are random too, and matrices are
scaled by their fan-in, so that a mistake in any of them shows in the picture.
"""

import argparse
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLFlux2, FlowMatchEulerDiscreteScheduler, Flux2KleinPipeline, Flux2Transformer2DModel
from transformers import Qwen2Tokenizer, Qwen3Config, Qwen3ForCausalLM

Sizes = dict[str, dict[str, Any]]

KLEIN_4B: Sizes = {
    "transformer": {"num_attention_heads": 24, "num_layers": 5, "num_single_layers": 20},
    "text_encoder": {
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
    },
    "vae": {"block_out_channels": (128, 256, 512, 512), "sample_size": 1024},
}
SMALL: Sizes = {
    "transformer": {"num_attention_heads": 2, "num_layers": 2, "num_single_layers": 2},
    "text_encoder": {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 28,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
    },
    "vae": {"block_out_channels": (16, 32, 64, 64), "norm_num_groups": 8, "sample_size": 64},
}
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
WORDS = "user assistant \n\n a photo of the red green blue cat dog house on in with number"


def make_tokenizer(texts: Iterable[str] = (WORDS,), size: int = 400, source: Path | None = None) -> Any:
    """Qwen's tokenizer, from a folder or with a small vocabulary of its own."""
    if source:
        return Qwen2Tokenizer.from_pretrained(source, chat_template=CHAT_TEMPLATE)
    tokenizer = Qwen2Tokenizer().train_new_from_iterator(texts, size, show_progress=False)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def build(sizes: Sizes, tokenizer: Any, distilled: bool = True) -> Any:
    """A pipeline with the libraries' own initial weights."""
    text = {"vocab_size": len(tokenizer), "tie_word_embeddings": True, **sizes["text_encoder"]}
    return Flux2KleinPipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift=3.0),
        vae=AutoencoderKLFlux2(**sizes["vae"]).eval(),
        text_encoder=Qwen3ForCausalLM(Qwen3Config(rope_theta=1e6, **text)).eval(),
        tokenizer=tokenizer,
        transformer=Flux2Transformer2DModel(
            joint_attention_dim=3 * text["hidden_size"], guidance_embeds=False, **sizes["transformer"]
        ).eval(),
        is_distilled=distilled,
    )


@torch.no_grad()
def enliven(network: torch.nn.Module) -> None:
    for name, tensor in network.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 3)
        elif tensor.ndim == 1:
            tensor.normal_(1 if name.endswith("weight") else 0, 0.2)
        elif tensor.ndim > 1:
            tensor.normal_(0, 1 if "embed_tokens" in name else tensor[0].numel() ** -0.5)


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def random_pipeline(sizes: Sizes, distilled: bool = True, device: str = "cpu", tokenizer: Path | None = None) -> Any:
    """In bf16, as the published weights are."""
    torch.manual_seed(0)
    with torch.device(device), default_dtype(torch.bfloat16):
        pipeline = build(sizes, make_tokenizer(source=tokenizer), distilled)
    pipeline.scheduler = FlowMatchEulerDiscreteScheduler.from_config(pipeline.scheduler.config)  # back on the host
    for network in (pipeline.text_encoder, pipeline.transformer, pipeline.vae):
        enliven(network)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--small", action="store_true", help="the tests' widths, not klein 4B's")
    parser.add_argument("--tokenizer", type=Path, help="a folder with Qwen3's tokenizer.json; else a small one is made")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    random_pipeline(SMALL if options.small else KLEIN_4B, device=device, tokenizer=options.tokenizer).save_pretrained(
        options.folder
    )


if __name__ == "__main__":
    main()
