"""Models and LoRAs by name, in a folder laid out as ComfyUI's."""

import json
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import foreign
import pytest
import torch
from helpers import edit_json, environment, needs_symlinks, pixels
from hypothesis import given
from hypothesis import strategies as st
from measure import psnr
from mock_hub import serve

from iris_cli import IrisError, Request
from iris_cli.hub import model_paths
from iris_cli.hub.assembly import choose, parse_lora
from iris_cli.hub.model_paths import ModelPaths
from iris_cli.hub.parts import find_parts
from iris_cli.model_settings import ModelSettings
from iris_cli.models.families import family_of


def put(root, name, tensors, metadata=None):
    (path := root / name).parent.mkdir(parents=True, exist_ok=True)
    return foreign.write(tensors, path, metadata)


def lora(value):
    return {f"transformer.x_embedder.lora_{half}.weight": torch.full((2, 2), float(value)) for half in "AB"}


@pytest.fixture(scope="module")
def comfy(small, tmp_path_factory):
    root = tmp_path_factory.mktemp("ComfyUI") / "models"
    transformer = foreign.convert(foreign.read(small, "transformer"), foreign.BFL)
    put(root, "diffusion_models/flux-2-klein-4b.safetensors", transformer)
    foreign.write_gguf(transformer, root / "diffusion_models/klein-distilled.v2.gguf", lambda *_: "F16")
    put(root, "text_encoders/qwen_3_4b.safetensors", foreign.read(small, "text_encoder"))
    put(root, "vae/flux2-vae.safetensors", vae := foreign.convert(foreign.read(small, "vae"), foreign.LDM))
    put(root, "loras/Ink Wash.safetensors", lora(1), {"ss_base_model_version": "flux2_klein_4b"})
    put(root, "loras/old/style.safetensors", lora(2))
    put(root, "loras/new/style.safetensors", lora(3))
    put(root, "loras/copies/Ink Wash.safetensors", lora(1), {"ss_base_model_version": "flux2_klein_4b"})
    other = {f"first_stage_model.{name}": each for name, each in vae.items()}
    put(root, "checkpoints/sdxl.safetensors", other | {"model.diffusion_model.out.0.weight": torch.ones(1)})
    whole = (root / "vae/flux2-vae.safetensors").read_bytes()
    odd = {"cut.safetensors": whole[:-9], "empty.gguf": b"", "old.ckpt": b"PK\x03\x04", "put_vae_here": b""}
    for name, data in odd.items():
        (root / "vae" / name).write_bytes(data)
    return root


def test_the_listing(comfy, command):
    done = command("models", "--model-path", comfy)
    rows = [[cell.strip() for cell in line.split("  ") if cell] for line in done.out.partition("\nIn ")[2].splitlines()]
    rows = {row[0]: row[2:] for row in rows if row}
    assert rows["flux-2-klein-4b"] == ["FLUX.2 klein", "bf16"]
    assert rows["klein-distilled.v2"] == ["FLUX.2 klein", "f16"]
    assert rows["qwen_3_4b"][0].startswith("qwen3, width ")
    assert rows["loras/Ink Wash"] == ["flux2_klein_4b", "f32"]
    assert {"flux2-vae", "old/style", "new/style"} < rows.keys()
    assert "other models: 4." in done.out
    command("models", "--model-path", "nowhere").refused(1, "nowhere", "--model-path")


def test_listing_imports_no_torch(comfy):
    code = "import sys; from iris_cli.cli import run; sys.exit(run(['models']) or 'torch' in sys.modules)"
    env = environment(IRIS_MODEL_PATH=f"{os.pathsep}{comfy}", IRIS_CACHE="cache")
    assert b"qwen_3_4b" in subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, check=True).stdout


def test_a_header_is_read_once_for_each_change(monkeypatch):
    root, read, recognise = Path("models"), [], model_paths.recognise
    monkeypatch.setenv("IRIS_CACHE", "cache")
    monkeypatch.setattr(model_paths, "recognise", lambda path: read.append(path.stem) or recognise(path))
    put(root, "a.safetensors", lora(1))
    put(root, "b.safetensors", lora(1))
    ModelPaths([root]).entries()
    put(root, "b.safetensors", {"other": torch.ones(1)})
    assert [entry.part for entry in ModelPaths([root]).entries()] == ["lora", None]
    assert read == ["a", "b", "b"]
    next(Path("cache/headers").iterdir()).write_text('{"a": [1]')
    assert [entry.name for entry in ModelPaths([root]).entries("lora")] == ["a"]


def test_names_as_people_write_them(comfy):
    paths, ink = ModelPaths([comfy, comfy / "loras"]), comfy / "loras/Ink Wash.safetensors"
    for name in ("Ink Wash", "ink wash", " INK WASH.safetensors", "loras\\Ink Wash.safetensors"):
        assert parse_lora(f"{name}:0.5", paths) == (ink, 0.5)
    assert parse_lora("old/style", paths, names_only=True) == (comfy / "loras/old/style.safetensors", 1)
    assert all(paths.find(entry.name, entry.part) == entry.path for entry in paths.entries() if entry.part)
    Path("klein-distilled.v2").mkdir()  # as -o would leave it
    choice = choose(ModelSettings("klein-distilled.v2", vae="flux2-vae", model_path=comfy))
    assert [path.name for path in choice.replaced.values()] == ["klein-distilled.v2.gguf", "flux2-vae.safetensors"]


def test_a_models_parts_are_found_by_their_tensors(comfy, small, command, exact, tmp_path, monkeypatch):
    root = Path(shutil.copytree(comfy, "models"))
    vae = foreign.read(small, "vae")
    put(root, "vae/ae.safetensors", {name: each for name, each in vae.items() if not name.startswith("bn.")})
    put(root, "vae/retrained.safetensors", {name: 2 * each for name, each in vae.items()})
    flags = "--model-path", root, "-d", "flux-2-klein-4b", "-p", "a cat", "-s", 1, "-S", 1, "-W", 64, "-H", 64
    with serve(small, tmp_path / "hf", monkeypatch) as hub:
        done = command(*flags, "--backend", "cpu", "--dtype", "f32", "-o", "a.png")
    assert "taking --text-encoder qwen_3_4b, --vae flux2-vae\n" in done.err
    assert all(path.endswith(".json") for _, path in hub.requests if "/resolve/" in path)
    assert psnr(pixels("a.png"), exact.generate(Request("a cat", steps=1, seed=1, width=64, height=64)).image) >= 60
    assert command("--from", "a.png", "-o", "b.png").status == 0
    assert Path("a.png").read_bytes() == Path("b.png").read_bytes()

    (root / "vae/flux2-vae.safetensors").rename(root / "vae/mine.safetensors")
    command(*flags).refused(1, "more than one VAE", "--vae with one of mine, retrained")


def test_a_tokenizer_is_taken_only_if_it_is_the_models(comfy, small):
    def found():
        config = json.loads((small / "transformer/config.json").read_bytes())
        return find_parts(ModelPaths([comfy, "llm"]), family_of(small), config, ["text_encoder", "vae", "tokenizer"])

    shutil.copytree(small / "tokenizer", "llm")
    assert found()["tokenizer"].path == Path("llm/tokenizer.json").absolute()
    edit_json(Path("llm/tokenizer_config.json"), pad_token="<|im_end|>")
    assert found().keys() == {"text_encoder", "vae"}


@pytest.mark.parametrize("name", ["vae/sd3.5_vae.safetensors", "diffusers/other/vae"])
def test_another_familys_vae_with_the_same_tensors_is_left_alone(made, name):
    folder = made("zimage")[0]
    config, family = json.loads((folder / "transformer/config.json").read_bytes()), family_of(folder)
    if name.endswith("/vae"):
        shutil.copytree(folder / "vae", Path("models", name))
        Path("models/diffusers/other/model_index.json").write_text('{"_class_name": "StableDiffusion3Pipeline"}')
    else:
        put(Path("models"), name, foreign.read(folder, "vae"))
    assert find_parts(ModelPaths(["models"]), family, config, ["vae"]) == {}
    put(Path("models"), "vae/any.safetensors", foreign.read(folder, "vae"))
    assert find_parts(ModelPaths(["models"]), family, config, ["vae"])["vae"].name == "any"


def test_a_wrong_name_lists_the_candidates(comfy, command):
    def run(*flags):
        return command("--model-path", comfy, "-p", "a cat", *flags)

    run("-d", "flux-2-klein").refused(1, "no model named", "flux-2-klein-4b, klein-distilled.v2")
    run("--lora", "style").refused(1, "2 files", "new/style, old/style")
    run("--lora", "old/style:much").refused(2, "scale is 'much'")
    run("-d", "old").refused(1, "pickle")


def test_names_only_never_leaves_the_model_paths(comfy):
    outside, paths = put(Path.cwd(), "outside.safetensors", lora(1)), ModelPaths([comfy / "loras"])
    for name in (outside, outside.name, "../vae/flux2-vae", comfy / "loras/old/style.safetensors", "", "\0", ":1"):
        with pytest.raises(IrisError, match="no LoRA named"):
            parse_lora(str(name), paths, names_only=True)


def test_files_that_come_and_go():
    paths = ModelPaths([put(Path("models"), "a.safetensors", lora(1)).parent])
    paths.find("a", "lora").rename("models/b.safetensors")
    assert (paths.named("a"), paths.find("b", "lora").name) == ([], "b.safetensors")


@needs_symlinks
def test_links(comfy):
    (root := Path("home/models")).mkdir(parents=True)
    put(Path("home"), "private.safetensors", lora(1))
    links = {"loras": comfy / "loras/old", "again": comfy / "loras/old", "here": ".", "up": "..", "a": "b", "b": "a"}
    for name, target in (
        links | {"gone.safetensors": "nowhere", "style.safetensors": "loras/style.safetensors"}
    ).items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe.safetensors")
    paths = ModelPaths([root])
    assert [entry.name for entry in paths.entries()] == ["again/style", "models/style"]
    assert paths.find("style", "lora").samefile(comfy / "loras/old/style.safetensors")


def test_a_folder_in_diffusers_layout_is_one_model(small):
    shutil.copytree(small, "models/diffusers/mine")
    entries = ModelPaths(["models"]).entries()
    assert {entry.name: entry.part for entry in entries} == {
        "mine": "transformer",
        "text_encoder": "text_encoder",
        "tokenizer.json": "tokenizer",
        "vae": "vae",
    }
    assert Path(choose(ModelSettings("mine", model_path="models")).model).samefile("models/diffusers/mine")


ODD = st.none() | st.integers() | st.floats() | st.text(max_size=3) | st.lists(st.integers(-1, 9), max_size=3)
NAMES = st.sampled_from(
    ["cap_pad_token", "decoder.conv_in.weight", "embed_tokens.weight", "a.lora_A.w", "__metadata__"]
)
ENTRY = ODD | st.fixed_dictionaries({"dtype": st.just("I8") | ODD, "shape": ODD, "data_offsets": st.just([0, 0]) | ODD})


@pytest.mark.slow
@given(st.dictionaries(NAMES, ENTRY).map(json.dumps), st.integers(0, 200), st.binary(min_size=1, max_size=8))
def test_no_header_breaks_the_listing(text, at, junk):
    foreign.write_gguf({"token_embd.weight": torch.ones(2, 2)}, gguf := Path("b.gguf"), lambda *_: "F32", "qwen3")
    gguf.write_bytes((whole := gguf.read_bytes())[:at] + junk + whole[at + len(junk) :])
    Path("a.safetensors").write_bytes(struct.pack("<Q", len(text)) + text.encode())
    assert [entry.part in (None, "lora") for entry in ModelPaths(["."]).entries()] == [True, True]
