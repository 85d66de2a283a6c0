"""Other tools' images. The texts are laid out as each tool's source lays them out."""

import html
import json
from pathlib import Path

import numpy as np
import piexif
import piexif.helper
import pytest
from helpers import JSON, photo, pixels
from hypothesis import given
from hypothesis import strategies as st
from PIL import PngImagePlugin

from iris_cli import Request
from iris_cli.images import a1111, comfy, foreign, formats, png
from iris_cli.images.replay import Replay

A1111 = (
    "a café, 猫\nin (ink:1.3) <lora:ink:0.5:0.8>\nNegative prompt: a dog\nblurry\n"
    "Steps: 2, Sampler: DPM++ 2M, Schedule type: Karras, CFG scale: 2.5, Seed: 42, Size: 80x64, Model hash: 45dee52b, "
    'Model: dream, Clip skip: 2, RNG: CPU, ADetailer prompt: "a face, Seed: 1", Lora hashes: "ink: 0123456789ab", '
    "Version: v1.10.1"
)
CORE = {"prompt": "a café, 猫\nin (ink:1.3)", "negative_prompt": "a dog\nblurry", "steps": 2, "guidance": 2.5}
CORE |= {"seed": 42, "width": 80, "height": 64, "sampler": "dpmpp-2m", "rng": "torch"}
SDCPP = (
    f"{CORE['prompt']}\nNegative prompt: a dog\nblurry\nSteps: 2, CFG scale: 2.500000, Guidance: 3.500000, Eta: inf, "
    "Seed: 42, Size: 80x64, Model: , RNG: cpu, Sampler: dpm++2m discrete, TE: qwen.gguf, Unet: z.gguf, VAE: ae.sft, "
    'Version: stable-diffusion.cpp, SDCPP: {"loras":[{"multiplier":0.5,"name":"ink.safetensors"}],'
    '"prompt":{"positive":"a, b: <c>"},"sampling":{"flow_shift":3.0},"seed":42}'
)


def graph(**nodes):
    return {key: {"class_type": kind, "inputs": inputs} for key, (kind, inputs) in nodes.items()}


SHARED = graph(
    unet=("UNETLoader", {"unet_name": "z.safetensors", "weight_dtype": "default"}),
    lora=("LoraLoaderModelOnly", {"model": ["unet", 0], "lora_name": "styles\\ink.safetensors", "strength_model": 0.8}),
    bad=("CLIPTextEncode", {"text": CORE["negative_prompt"]}),
    words=("PrimitiveStringMultiline", {"value": CORE["prompt"]}),
    good=("CLIPTextEncode", {"text": ["words", 0]}),
    side=("PrimitiveInt", {"value": 80}),
    empty=("EmptyFlux2LatentImage", {"width": ["side", 0], "height": 64, "batch_size": 1}),
    decode=("VAEDecode", {"samples": ["sampler", 0]}),
    save=("SaveImage", {"filename_prefix": "x", "images": ["decode", 0]}),
)
GUIDED = {"positive": ["good", 0], "negative": ["bad", 0], "cfg": 2.5}
STEPS = {"seed": 42, "steps": 2, "sampler_name": "dpmpp_2m", "scheduler": "simple", "denoise": 1.0}
KSAMPLER = SHARED | graph(
    shift=("ModelSamplingAuraFlow", {"model": ["lora", 0], "shift": 3.0}),
    sampler=("KSampler", GUIDED | STEPS | {"model": ["shift", 0], "latent_image": ["empty", 0]}),
)
CUSTOM = SHARED | graph(
    guider=("CFGGuider", GUIDED | {"model": ["switch", 0]}),
    switch=("ComfySwitchNode", {"switch": True, "on_true": ["lora", 0], "on_false": ["unet", 0]}),
    noise=("RandomNoise", {"noise_seed": 42}),
    select=("KSamplerSelect", {"sampler_name": "dpmpp_2m"}),
    sigmas=("Flux2Scheduler", {"steps": 2, "width": ["side", 0], "height": 64}),
    sampler=(
        "SamplerCustomAdvanced",
        {name: [name, 0] for name in ("noise", "guider", "sigmas")}
        | {"sampler": ["select", 0], "latent_image": ["empty", 0]},
    ),
)


def saved(name="x.png", **options):
    photo(80, 64).save(name, **options)
    return Path(name)


def with_texts(name="x.png", **texts):
    info = PngImagePlugin.PngInfo()
    for key, text in texts.items():
        info.add_text(key, text)
    return saved(name, pnginfo=info)


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "avif"])
def test_automatic1111(suffix):
    exif = piexif.dump({"Exif": {piexif.ExifIFD.UserComment: piexif.helper.UserComment.dump(A1111, "unicode")}})
    path = with_texts(parameters=A1111) if suffix == "png" else saved(f"x.{suffix}", exif=exif)
    found = foreign.read_settings(path)
    assert (found.tool, found.settings, found.model, found.loras) == ("AUTOMATIC1111", CORE, "dream", [("ink", 0.8)])
    assert found.unused == ["Schedule type Karras", "Clip skip 2", "ADetailer prompt a face, Seed: 1"]
    info = foreign.describe_picture(path)
    assert (info.text, info.fields["Size-2"], info.fields["Lora hashes"]) == (A1111, "64", "ink: 0123456789ab")


def test_forge():
    found = a1111.read(
        "a cat\r\nNegative prompt: a dog\r\nSteps: 9, Sampler: Euler a, CFG scale: 1, Shift: 3.5, "
        "Seed: 7, Size: 9000x64, Denoising strength: 0.3, Hires upscale: 1.5, Hires upscaler: Latent, Tiling: True, "
        "Version: f2.0.1v1.10.1-previous-669, Module 1: ae\r\nTemplate: a {cat|dog}"
    )
    want = {"prompt": "a cat", "steps": 9, "sampler": "euler-a", "guidance": 1, "shift": 3.5, "seed": 7}
    want |= {"upscale": 1.5, "upscale_strength": 0.3, "circular_x": True, "circular_y": True}
    assert (found.tool, found.settings) == ("Forge", want)
    assert [" ".join(each.split()[:2]) for each in found.unused] == [
        *("size 9000x64", "RNG GPU", "Hires upscaler", "the negative", "the noise")
    ]


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
def test_stable_diffusion_cpp(suffix):
    stored, xmp = b"parameters\0" + SDCPP.encode(), f"<sdcpp:parameters>{html.escape(SDCPP)}</sdcpp:parameters>"
    path = saved(
        f"x.{suffix}", **{"png": {}, "jpg": {"comment": stored + b"\0"}, "webp": {"xmp": xmp.encode()}}[suffix]
    )
    if suffix == "png":  # it puts UTF-8 in a chunk that is meant for Latin-1
        path.write_bytes(png.rewritten(path.read_bytes(), [(b"tEXt", stored)], None))
    found = foreign.read_settings(path)
    assert (found.settings, found.model, found.unused) == (CORE | {"shift": 3}, "z.gguf", [])
    assert found.loras == [("ink.safetensors", 0.5)]


@pytest.mark.parametrize(("nodes", "own"), [(KSAMPLER, {"shift": 3}), (CUSTOM, {"schedule": "sigmoid"})])
def test_comfyui(nodes, own):
    webp = saved("x.webp", exif=piexif.dump({"0th": {piexif.ImageIFD.Model: f"prompt:{json.dumps(nodes)}"}}))
    for path in (with_texts(prompt=json.dumps(nodes), workflow="{}"), webp):
        found = foreign.read_settings(path)
        assert (found.tool, found.settings, found.unused) == ("ComfyUI", CORE | own, [])
        assert (found.model, found.loras) == ("z.safetensors", [("styles\\ink.safetensors", 0.8)])


def test_comfyui_with_a_second_pass_and_a_second_output():
    again = KSAMPLER["sampler"]["inputs"] | {"seed": 1, "denoise": 0.4, "latent_image": ["larger", 0]}
    text = json.dumps(
        KSAMPLER
        | graph(
            larger=("LatentUpscaleBy", {"samples": ["sampler", 0]}),
            again=("KSampler", again),
            other=("SaveImage", {"filename_prefix": "out/large", "images": ["again", 0]}),
        )
    )
    first, second = (comfy.read(text, name, (1, 1)) for name in ("x_00001_.png", "large_00001_.png"))
    assert (first.settings, first.unused) == (second.settings, [])
    assert second.unused == ["a further KSampler", "the node LatentUpscaleBy"]


def test_iris_c_has_only_a_seed(iris):
    iris("--from", with_texts(**{"iris:seed": "7"})).refused(2, "no prompt", "-p")
    assert iris("--from", "x.png", "-p", "a cat", "-s", 1, "-o", "a.png").status == 0
    assert [formats.read_record(Path("a.png"))["settings"][name] for name in ("seed", "width", "rng")] == [
        7,
        80,
        "iris",
    ]


def test_from_takes_what_it_can_and_lists_the_rest(iris, exact):
    done = iris("--from", with_texts(parameters=A1111), "--dtype", "f32", "-o", "a.png")
    assert np.array_equal(pixels("a.png"), exact.generate(Request(**CORE)).image)
    for listed in (done.err, iris("info", "x.png").out):
        assert all(words in listed for words in ("AUTOMATIC1111", "model dream", "LoRA ink", "Karras", "Clip skip"))
    assert json.loads(iris("info", "x.png", "--json").out)["settings"] == CORE | {"lora": []}
    iris("--from", "x.png", "--strict").refused(1, "Karras", "--strict")


def test_a_name_never_leads_to_a_path_or_to_the_hub(small):
    for name in (small, "stranger/model", "../x.png"):
        replay = Replay(with_texts(parameters=f"a <lora:{name}:1>\nSteps: 1, Seed: 1, Model: {name}"))
        assert replay.origin.flags() == []


def check_usable(found):
    if found:
        Request(**found.settings)
        assert all(isinstance(name, str) and abs(scale) <= 100 for name, scale in found.loras)


@given(st.data(), JSON | st.sampled_from([[key, 0] for key in CUSTOM | KSAMPLER]))
def test_any_damaged_graph_gives_a_sound_request(data, value):
    nodes = json.loads(json.dumps(data.draw(st.sampled_from([KSAMPLER, CUSTOM]))))
    node = nodes[data.draw(st.sampled_from(sorted(nodes)))]
    part = data.draw(st.sampled_from([node["inputs"], node["inputs"], node, nodes]))
    part[data.draw(st.sampled_from(sorted(part)))] = value
    check_usable(comfy.read(json.dumps(nodes), "x.png", (64, 64)))


PIECES = [*a1111.DIRECT, "Size", "Sampler", "Schedule type", "Hires upscale", "Variation seed", "SDCPP", "Steps: 1"]
PIECES += [
    ": ",
    ": ",
    ", ",
    ", ",
    "\n",
    '"',
    "[",
    "{",
    "1",
    "0.5",
    "-1",
    "nan",
    "x",
    "power",
    "<lora:a:",
    ">",
    "\ud800",
]


@given(st.sampled_from([A1111, SDCPP]), st.integers(0, 400), st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_damaged_text_gives_a_sound_request(text, at, more):
    check_usable(a1111.read(text[:at] + more + text[at:]))


@pytest.mark.parametrize("prompt", ["a (cat:1.3)", "((red hat: .5))", "(a, b:2)", "(dog:-1)", "(1990:1.2)"])
def test_a_weight_is_noticed(prompt):
    assert "plain text" in a1111.weighting_notice(prompt)


@pytest.mark.parametrize("prompt", ["a film (16:9)", "(scale 1:2)", "a cat (black)", '{"cats": 2}'])
def test_other_brackets_are_not(prompt):
    assert a1111.weighting_notice(prompt) is None
