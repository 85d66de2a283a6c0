"""Agreement with diffusers in f32."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from checkpoints import placed, velocity
from diffusers import AutoencoderKLFlux2, FlowMatchEulerDiscreteScheduler, Flux2KleinPipeline, Flux2Transformer2DModel
from helpers import BACKENDS, SHARED, edit_json, needs_shared, photo, pixels, relative_error
from measure import psnr
from random_model import SMALL, enliven, random_pipeline
from transformers import AutoTokenizer, Qwen3Config, Qwen3ForCausalLM

from iris_cli import Pipeline, Request
from iris_cli.kernels.backends import open_backend
from iris_cli.kernels.contract import FLAT
from iris_cli.models.families.model import open_model
from iris_cli.models.vae import tiling


def drawn(oracle, prompt, width, height, seed=1, steps=4, guidance=1.0, **options):
    generator = torch.Generator().manual_seed(seed)
    size = {"width": width, "height": height}
    return oracle(
        prompt=prompt, num_inference_steps=steps, guidance_scale=guidance, generator=generator, **size, **options
    ).images[0]


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@torch.no_grad()
def test_each_network(small, oracle, backend):
    ops, model = open_backend(backend, None, "f32", print), open_model(small)
    text, text_ids = oracle.encode_prompt("a red cat")
    got = model.encode_text(ops, placed(ops, model.text.weights), model.tokenizer.encode("a red cat"))
    assert relative_error(got, text[0]) <= 1e-4

    latent = torch.randn(1, 128, 3, 5)
    tokens = oracle._pack_latents(latent)
    want = oracle.transformer(tokens, text, torch.tensor([0.6]), oracle._prepare_latent_ids(latent), text_ids).sample
    assert relative_error(velocity(model, ops, text[0], ops.upload(tokens[0]), 0.6, 0.0), want[0]) <= 1e-4

    for half, x, reference in (
        (model.vae.decoder, torch.randn(6, 10, 32), lambda x: oracle.vae.decode(x).sample),
        (model.vae.encoder, torch.randn(32, 48, 3), lambda x: oracle.vae.encode(x).latent_dist.parameters),
    ):
        got = tiling.run(ops, model.vae, placed(ops, half), ops.upload(x), FLAT)
        assert relative_error(got, reference(x.permute(2, 0, 1)[None])[0].permute(1, 2, 0)) <= 1e-4


@pytest.mark.parametrize(("prompt", "width", "height"), [("a cat", 64, 64), ("\nun café 猫 🐱", 112, 80)])
def test_distilled_png(iris, oracle, backend, prompt, width, height):
    flags = ("--backend", backend, "--dtype", "f32", "--rng", "torch", "-S", 1, "-W", width, "-H", height)
    assert iris("-p", prompt, "-o", "x.png", *flags).status == 0
    assert psnr(pixels("x.png"), drawn(oracle, prompt, width, height)) >= 60


@pytest.mark.slow
@pytest.mark.parametrize(("negative", "width", "height"), [("", 64, 64), ("a dog", 64, 96)])
def test_base_png(iris, spare, backend, negative, width, height):
    edit_json(spare / "model_index.json", is_distilled=False)
    base = Flux2KleinPipeline.from_pretrained(spare, dtype=torch.float32)
    flags = ("--backend", backend, "--dtype", "f32", "--rng", "torch", "-S", 1, "-W", width, "-H", height, "-s", 3)
    assert iris("-d", spare, "-p", "a cat", "--negative-prompt", negative, "-o", "x.png", *flags).status == 0
    with torch.no_grad():
        embedded = base.encode_prompt(negative)[0]
    want = drawn(base, "a cat", width, height, steps=3, guidance=4.0, negative_prompt_embeds=embedded)
    assert psnr(pixels("x.png"), want) >= 60


@pytest.mark.slow
def test_one_pipeline_serves_many_prompts_and_sizes(exact, oracle):
    for prompt, width, height in [
        ("a cat", 64, 96),
        ("a dog", 96, 64),
        ("a cat", 64, 64),
    ]:
        got = exact.generate(Request(prompt, width=width, height=height, steps=2, seed=1, rng="torch")).image
        assert psnr(got, drawn(oracle, prompt, width, height, steps=2)) >= 60


@pytest.mark.slow
@pytest.mark.parametrize("words", [300, 1000])
def test_a_long_prompt_is_used_whole(exact, oracle, words):
    prompt, request = "the house " * words + "red cat", Request(steps=1, seed=1, rng="torch")
    tokens = len(exact._model.tokenizer.encode(prompt))
    got = exact.generate(replace(request, prompt=prompt)).image
    assert tokens > 512
    assert psnr(got, drawn(oracle, prompt, 64, 64, steps=1, max_sequence_length=tokens)) >= 60
    assert psnr(got, drawn(oracle, prompt, 64, 64, steps=1)) < 60


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 3, 16])
def test_references(small, oracle, backend, count):
    pictures = [photo(64 + 16 * (i % 2), 64 + 16 * (i % 3), i) for i in range(count)]
    request = Request("a cat", inputs=pictures, steps=2, seed=1, rng="torch")
    got = Pipeline(small, backend=backend, dtype="f32").generate(request).image
    assert psnr(got, drawn(oracle, "a cat", None, None, steps=2, image=pictures)) >= 60


@pytest.mark.slow
@pytest.mark.parametrize("stored", [torch.float16, torch.float32])
@pytest.mark.parametrize("mmap", [True, False])
def test_shards_and_other_stored_types(small, exact, tmp_path, stored, mmap):
    Flux2KleinPipeline.from_pretrained(small, dtype=stored).save_pretrained(tmp_path, max_shard_size="400KB")
    assert all(list(tmp_path.glob(f"{part}/*.index.json")) for part in ("transformer", "text_encoder", "vae"))
    request = Request("a cat", steps=1, seed=3)
    got = Pipeline(tmp_path, backend="cpu", dtype="f32", mmap=mmap).generate(request).image
    assert psnr(got, exact.generate(request).image) >= 60


def test_an_encoder_that_ends_at_the_last_tap_and_odd_widths(tmp_path):
    sizes = {
        "transformer": {"num_attention_heads": 3, "attention_head_dim": 12, "axes_dims_rope": (2, 4, 4, 2)}
        | {"num_layers": 1, "num_single_layers": 1},
        "text_encoder": SMALL["text_encoder"] | {"num_hidden_layers": 27, "hidden_size": 22},
        "vae": {"block_out_channels": (6, 12), "norm_num_groups": 3, "layers_per_block": 1}
        | {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2},
    }
    random_pipeline(sizes).save_pretrained(tmp_path)
    want = drawn(Flux2KleinPipeline.from_pretrained(tmp_path, dtype=torch.float32), "a cat", 68, 64, steps=2)
    request = Request("a cat", width=68, height=64, steps=2, seed=1, rng="torch")
    assert psnr(Pipeline(tmp_path, dtype="f32").generate(request).image, want) >= 60


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize(("repo", "steps", "guidance"), [("FLUX.2-klein-4B", 4, 1), ("FLUX.2-klein-base-9B", 2, 4)])
def test_the_published_configs_at_smaller_widths(tmp_path, repo, steps, guidance):
    source = shutil.copytree(SHARED / "configs" / repo, tmp_path / "source", copy_function=shutil.copyfile)
    (source / "tokenizer").chmod(0o755)
    shutil.copyfile(SHARED / "tokenizer/tokenizer.json", source / "tokenizer/tokenizer.json")

    def config(part, **widths):
        return json.loads((source / part / "config.json").read_text()) | widths

    text = config("text_encoder", hidden_size=32, intermediate_size=32, num_attention_heads=4, num_key_value_heads=1)
    networks = {
        "text_encoder": Qwen3ForCausalLM(Qwen3Config(**text)).float(),
        "transformer": Flux2Transformer2DModel.from_config(
            config("transformer", num_attention_heads=1, joint_attention_dim=96)
        ),
        "vae": AutoencoderKLFlux2.from_config(config("vae", block_out_channels=[32, 32, 64, 64])),
    }
    for network in networks.values():
        enliven(network.eval())
    oracle = Flux2KleinPipeline(
        scheduler=FlowMatchEulerDiscreteScheduler.from_pretrained(source / "scheduler"),
        tokenizer=AutoTokenizer.from_pretrained(source / "tokenizer"),
        is_distilled=guidance == 1,
        **networks,
    )
    oracle.save_pretrained(tmp_path / "model")
    # The libraries write newer spellings of some keys than the hub's files have.
    (tmp_path / "model/text_encoder/config.json").write_text(json.dumps(text))
    shutil.copyfile(source / "model_index.json", tmp_path / "model/model_index.json")
    request = Request("A café, 猫 and 1234 cats", width=80, height=64, steps=steps, seed=1, rng="torch")
    result = Pipeline(tmp_path / "model", backend="cpu", dtype="f32").generate(request)
    assert result.request.guidance == guidance
    assert psnr(result.image, drawn(oracle, request.prompt, 80, 64, steps=steps, guidance=guidance)) >= 60
