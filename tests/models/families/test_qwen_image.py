"""Qwen-Image and its Edit: agreement with diffusers in f32, the modulation stage, and telling the releases apart.

test_features.py has the shared features.
"""

import math
import shutil
from dataclasses import replace
from pathlib import Path

import foreign
import pytest
import torch
from checkpoints import (
    TRANSFORMER,
    draw,
    equivalent,
    factors,
    hollow_model,
    kohya_names,
    placed,
    rewrite,
    velocity,
)
from diffusers import FlowMatchEulerDiscreteScheduler
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus
from helpers import BACKENDS, SHARED, edit_json, needs_shared, notices, photo, relative_error
from measure import psnr
from random_model import family_sizes, load_diffusers, random_pipeline

from iris_cli import IrisError, Pipeline, Request
from iris_cli.kernels.backends import open_backend
from iris_cli.kernels.contract import FLAT
from iris_cli.models.families.model import open_model
from iris_cli.models.families.qwen_image import MARK_OF_2511
from iris_cli.models.families.qwen_image.model import QwenImage
from iris_cli.models.sampling.passes import Conditioning, run_passes
from iris_cli.models.sampling.samplers import SAMPLERS

CAT = Request("a red cat", width=64, height=64, steps=2, seed=1)
SIDE = 96  # of the references' area, in most tests


@pytest.fixture
def small_references(monkeypatch):
    monkeypatch.setattr(pipeline_qwenimage_edit_plus, "VAE_IMAGE_SIZE", SIDE**2)


@pytest.fixture
def passes(monkeypatch):
    """One entry for each time that the modulations' weights are read."""
    seen, modulate = [], QwenImage._modulate
    monkeypatch.setattr(QwenImage, "_modulate", lambda *given: seen.append(given[-1]) or modulate(*given))
    return seen


@torch.no_grad()
@pytest.mark.parametrize("backend", BACKENDS)
def test_networks(made, backend):
    (folder, oracle), ops = made("qwen-image"), open_backend(backend, None, "f32", print)
    model, (text, _) = open_model(folder), oracle.encode_prompt("a red cat")
    got = model.encode_text(ops, placed(ops, model.text.weights), model.tokens("a red cat"))
    assert relative_error(got, text[0]) <= 1e-4

    tokens = torch.randn(1, 15, 64)
    want = oracle.transformer(tokens, text, timestep=torch.tensor([0.6]), img_shapes=[[(1, 3, 5)]]).sample[0]
    assert relative_error(velocity(model, ops, text[0], ops.upload(tokens[0]), 0.6, 0.0), want) <= 1e-4


@torch.no_grad()
@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_the_transformer_with_references(made, backend):
    (folder, oracle), ops = made("qwen-image-edit"), open_backend(backend, None, "f32", print)
    text, tokens, references = (
        torch.randn(1, 7, 128),
        torch.randn(15, 64),
        [torch.randn(8, 3, 64), torch.randn(2, 2, 64)],
    )
    rows = torch.cat([tokens, *(each.flatten(0, 1) for each in references)])[None]
    shapes = [[(1, 3, 5), (1, 8, 3), (1, 2, 2)]]
    want = oracle.transformer(rows, text, timestep=torch.tensor([0.6]), img_shapes=shapes).sample[0, :15]
    got = velocity(open_model(folder), ops, text[0], ops.upload(tokens), 0.6, 0.0, [*map(ops.upload, references)])
    assert relative_error(got, want) <= 1e-4


@pytest.mark.parametrize("backend", BACKENDS)
def test_passes_side_by_side_read_the_texts_weights_once(made, monkeypatch, backend):
    model, ops = open_model(made("qwen-image")[0]), open_backend(backend, None, "f32", print)
    texts, latents = [torch.randn(rows, 128) for rows in (7, 2, 7)], [ops.upload(torch.randn(15, 64)) for _ in range(3)]
    weights = placed(ops, model.transformer)
    modulations = model.modulations(ops, lambda _: placed(ops, model.modulation), [0.6])
    conditionings = [Conditioning(ops.upload(text), 3, 5, FLAT, modulations=modulations) for text in texts]
    passes = [model.predictor(ops, weights.stem, c)(x, 0.6, 0.0) for c, x in zip(conditionings, latents, strict=True)]
    used, linear = [], ops.linear
    monkeypatch.setattr(ops, "linear", lambda x, weight, *out: used.append(id(weight)) or linear(x, weight, *out))

    together = run_passes(passes, weights.blocks)
    counts = {name: used.count(id(weights.blocks[0][name])) for name in ("text.qkv", "text.mlp_out", "image.qkv")}
    assert counts == {"text.qkv": 1, "text.mlp_out": 1, "image.qkv": 3}
    for text, latent, got in zip(texts, latents, together, strict=True):
        assert relative_error(got, ops.device.download(velocity(model, ops, text, latent, 0.6, 0.0))) <= 1e-5


def theirs(oracle, prompt, steps, **options):
    generator = torch.Generator().manual_seed(1)
    return oracle(prompt=prompt, num_inference_steps=steps, generator=generator, **options).images[0]


def ours(folder, prompt, steps, backend="cpu", **settings):
    request = Request(prompt, steps=steps, seed=1, rng="torch", **settings)
    return Pipeline(folder, backend=backend, dtype="f32").generate(request).image


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_end_to_end(made, backend):
    (folder, oracle), size = made("qwen-image"), {"width": 80, "height": 64}
    assert (
        psnr(ours(folder, "a cat", 3, backend, **size), theirs(oracle, "a cat", 3, negative_prompt=" ", **size)) >= 60
    )


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_an_edit_end_to_end(made, small_references, backend):
    (folder, oracle), picture, size = made("qwen-image-edit"), photo(75, 120), {"width": 64, "height": 96}
    want = theirs(oracle, "a cat", 2, image=picture, negative_prompt=" ", **size)
    assert psnr(ours(folder, "a cat", 2, backend, inputs=[picture], reference_size=SIDE, **size), want) >= 60


def with_the_published_tokenizer(family, folder):
    pipeline = random_pipeline(family_sizes(family, small=True), tokenizer=SHARED / "tokenizer", family=family)
    pipeline.save_pretrained(folder)
    return load_diffusers(folder, "cpu", torch.float32)


@pytest.mark.slow
@needs_shared
def test_end_to_end_with_the_published_tokenizer(tmp_path):
    """The second prompt is longer than the 512 tokens at which diffusers cuts by default."""
    oracle = with_the_published_tokenizer("qwen-image", folder := tmp_path / "model")
    for prompt, width, height in (("\nA red kite, 风筝", 64, 112), ("a cat " * 280, 128, 128)):
        both = {"width": width, "height": height, "negative_prompt": "a dog"}
        assert psnr(ours(folder, prompt, 3, **both), theirs(oracle, prompt, 3, max_sequence_length=600, **both)) >= 60

    # diffusers' stretch of a lone step divides by zero.
    size, oracle.scheduler = {"width": 64, "height": 64}, FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    assert psnr(ours(folder, "a cat", 1, guidance=1, **size), theirs(oracle, "a cat", 1, **size)) >= 60


@pytest.mark.slow
@needs_shared
def test_edits_with_the_published_tokenizer(tmp_path, small_references, monkeypatch):
    oracle, texts = with_the_published_tokenizer("qwen-image-edit", folder := tmp_path / "model"), []
    oracle.transformer.txt_norm.register_forward_pre_hook(lambda _, inputs: texts.append(inputs[0][0]))
    encode, encoded = QwenImage.encode_edit, []
    monkeypatch.setattr(QwenImage, "encode_edit", lambda *given: encoded.append(encode(*given)) or encoded[-1])
    for sizes, width in (([(90, 70)], 96), ([(500, 400), (64, 200), (70, 70)], 128)):
        pictures, size = [photo(*each, seed) for seed, each in enumerate(sizes)], {"width": width, "height": 96}
        texts.clear()
        want = theirs(oracle, "A red kite.", 2, image=pictures, **size)
        assert (
            psnr(ours(folder, "A red kite.", 2, inputs=pictures, reference_size=SIDE, guidance=1, **size), want) >= 60
        )
        assert relative_error(encoded[-1], texts[0]) <= 1e-4


@pytest.mark.slow
def test_the_references_of_2509_have_the_images_noise_level(made, small_references):
    folder, picture, size = shutil.copytree(made("qwen-image-edit")[0], Path("2509")), photo(64, 64), {"width": 64}
    settings = {"inputs": [picture], "reference_size": SIDE, "guidance": 1, **size}
    newer = ours(folder, "a cat", 2, **settings)
    edit_json(folder / "transformer/config.json", zero_cond_t=False)
    want = theirs(load_diffusers(folder, "cpu", torch.float32), "a cat", 2, image=picture, height=64, **size)
    assert psnr(ours(folder, "a cat", 2, **settings), want) >= 60 > psnr(newer, want)


@pytest.mark.slow
def test_lightning(made):
    """Its files have diffusers' names without a prefix, and alphas. Its maker samples with a shift of 3."""
    folder, tensors = made("qwen-image")[0], {}
    for name, (up, down) in factors(foreign.read(folder, "transformer")).items():
        if name.startswith("transformer_blocks") and "_mod." not in name:
            own = {"lora_up.weight": 2 * up, "lora_down.weight": down, "alpha": torch.tensor(2.0)}
            tensors |= {f"{name}.{end}": tensor for end, tensor in own.items()}
    oracle, lora = load_diffusers(folder, "cpu", torch.float32), foreign.write(tensors, "lightning.safetensors")
    oracle.load_lora_weights(".", weight_name=lora)
    oracle.scheduler = FlowMatchEulerDiscreteScheduler(
        use_dynamic_shifting=True, base_shift=math.log(3), max_shift=math.log(3)
    )
    named = shutil.copy(lora, "Qwen-Image-Lightning-4steps-V2.0.safetensors")
    for settings, steps in (({"lora": [named]}, 4), ({"lora": [lora], "distilled": True}, 8)):
        got = ours(folder, "a cat", None, width=64, height=64, **settings)
        assert psnr(got, theirs(oracle, "a cat", steps, width=64, height=64)) >= 60


def test_a_lightning_lora_brings_its_recipe(made):
    pipeline, name = Pipeline(made("qwen-image")[0]), "Qwen-Image-Edit-2511-Lightning-8steps-V1.0-bf16"
    for settings, want in (
        ({"lora": ["ink", f"{name}:0.9"]}, (8, 1, 3)),
        ({"prompt": f"a cat <lora:{name}>", "steps": 6}, (6, 1, 3)),
        ({"lora": [name], "sigmas": [1, 0.5]}, (2, 1, None)),
        ({"lora": [name], "base": True}, (50, 4, None)),
        ({"lora": [f"{name}:0"]}, (50, 4, None)),
        ({"lora": ["lightning-4steps/ink", "lightning_bolt_2000steps"]}, (50, 4, None)),
    ):
        request = pipeline.resolve(Request(**settings))
        assert (request.steps, request.guidance, request.shift) == want


def test_defaults(made):
    for family, want in (("qwen-image", (50, 4, 1328)), ("qwen-image-edit", (40, 4, 1024))):
        request = Pipeline(made(family)[0]).resolve(Request())
        assert (request.steps, request.guidance, request.width) == want
    request = Pipeline(made("qwen-image-edit")[0]).resolve(Request(inputs=[photo(64, 64), photo(300, 200)]))
    assert (request.width, request.height) == pipeline_qwenimage_edit_plus.calculate_dimensions(1024**2, 1.5)


def test_modulations_are_computed_once_for_a_schedule_and_the_loras_on_them(made, passes):
    folder = made("qwen-image")[0]
    original = foreign.read(folder, "transformer")
    pairs = factors(original)
    on_them = {name: pair for name, pair in pairs.items() if "_mod." in name or "time" in name or "norm_out" in name}
    foreign.write(kohya_names(on_them), "modulations")
    foreign.write(kohya_names({"img_in": pairs["img_in"]}), "other")
    pipeline, images = Pipeline(folder, backend="cpu", dtype="f32", mmap=False), []
    for changes, count in (
        ({}, 1),
        ({"seed": 2, "prompt": "a dog", "lora": ["other"]}, 1),
        ({"steps": 3}, 2),
        ({"lora": ["modulations"]}, 3),
        ({}, 3),
    ):
        images.append(pipeline.generate(replace(CAT, **changes)).image)
        assert len(passes) == count
        assert not any(slot.kept or slot.pinned for slot in pipeline._placement.networks["modulation"].blocks)
    assert images[0] == images[4]

    merged = {f"{name}.weight": original[f"{name}.weight"] + up @ down for name, (up, down) in on_them.items()}
    want = draw(equivalent(folder, "transformer", original | merged))
    assert psnr(images[3], want) >= 60 > psnr(images[0], want)


def test_each_sampler_finds_its_levels_computed(made, passes):
    pipeline = Pipeline(made("qwen-image")[0], backend="cpu", dtype="f32")
    images = {pipeline.generate(replace(CAT, steps=3, guidance=1, sampler=name)).image.tobytes() for name in SAMPLERS}
    assert len(images) == len(SAMPLERS)
    assert [levels[0] == 1 for levels in passes] == [True, False]  # er-sde starts below the schedule


def test_8_bit_files_that_cover_the_modulations(made):
    """ComfyUI's plain FP8 file has even its biases and norms cast. In its int8 file the time is never rounded."""
    folder = made("qwen-image")[0]
    original = foreign.read(folder, "transformer")
    cast = {name: tensor.to(torch.float8_e4m3fn) for name, tensor in original.items()}
    int8 = foreign.quantize_all({name: each for name, each in original.items() if "_mod." in name}, ["convrot"])
    for name, (stored, values) in {"fp8_e4m3fn": (cast, cast), "int8_convrot": int8}.items():
        pipeline = Pipeline(folder, transformer=foreign.write(original | stored, name), backend="cpu", dtype="f32")
        want = draw(equivalent(folder, "transformer", original | {key: each.float() for key, each in values.items()}))
        assert psnr(pipeline.generate(CAT).image, want) >= 60
        assert pipeline.origin.matmuls == []


@pytest.mark.parametrize(
    ("name", "marked", "clean_references"),
    [
        ("mine", True, True),
        ("qwen-image-edit-2511-Q8_0", False, True),
        ("qwen_image_edit_2509_fp8_e4m3fn", False, False),
        ("qwen_image_edit_fp8_e4m3fn", False, None),
        ("qwen_image_2512_fp8_e4m3fn", False, None),
    ],
)
def test_which_files_edit(made, name, marked, clean_references):
    tensors = foreign.read(made("qwen-image")[0], "transformer") | ({MARK_OF_2511: torch.tensor([])} if marked else {})
    pipeline = Pipeline(made("qwen-image")[0], transformer=foreign.write(tensors, f"{name}.safetensors"))
    request = Request(inputs=[photo(64, 64)])
    if clean_references is None:
        with pytest.raises(IrisError, match="takes no references"):
            pipeline.check(request)
    else:
        assert (pipeline.resolve(request).steps, pipeline._model.clean_references) == (40, clean_references)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_f16_with_activations_past_its_range(made, tmp_path, backend):
    """The published weights are reported to overflow in q, k and v, and to reach 20 million in the last MLP."""

    def amplify(tensors):
        gains = {f"0.attn.{name}": 2**15 for name in ("to_q", "to_k", "to_v", "add_v_proj")} | {"0.attn.to_out.0": 8}
        gains |= {"0.img_mlp.net.0.proj": 256, "0.img_mlp.net.2": 512, "2.img_mlp.net.0.proj": 2**11}
        for name, factor in (gains | {"2.img_mlp.net.2": 2**12}).items():
            tensors[f"transformer_blocks.{name}.weight"] *= factor
            tensors[f"transformer_blocks.{name}.bias"] *= factor

    folder, peaks, events = shutil.copytree(made("qwen-image")[0], tmp_path / "model"), [], []
    rewrite(folder / TRANSFORMER, amplify)
    oracle = load_diffusers(folder, "cpu", torch.float32)
    first, _, last = oracle.transformer.transformer_blocks
    for module in (first.attn.to_q, first.attn.to_out[0], first.img_mlp, last.img_mlp):
        module.register_forward_hook(lambda _, inputs, output: peaks.append(output.abs().max()))
    theirs(oracle, "a red cat", 2, width=64, height=64)
    assert min(peaks) > 7e4
    assert max(peaks) > 2e7

    half = Pipeline(folder, backend=backend, dtype="f16", on_event=events.append).generate(CAT).image
    assert notices(events, "fallback") == []
    assert psnr(half, draw(folder, backend)) >= 50


@pytest.mark.slow
@needs_shared
def test_the_first_releases_published_configs(tmp_path):
    model = open_model(hollow_model("Qwen-Image", tmp_path))
    assert (model.variant.distilled, len(model.transformer.blocks), model.edits) == (False, 60, False)
    assert model.recipe(False).schedule == model.family.base.schedule
    assert len(model.tokens("")) == 34 + 1 + 5
