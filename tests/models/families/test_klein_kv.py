"""klein KV against diffusers in f32, and when its references run."""

import json
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import mock_hub
import pytest
import torch
from checkpoints import TRANSFORMER, placed, rewrite
from diffusers import Flux2KleinKVPipeline
from helpers import BACKENDS, edit_json, limits, photo, pixels, relative_error, written
from measure import psnr
from served import Served

from iris_cli import Pipeline, Request
from iris_cli.engine import prefixes
from iris_cli.events import ignore
from iris_cli.hub import assembly
from iris_cli.kernels.backends import open_backend
from iris_cli.kernels.contract import FLAT
from iris_cli.model_settings import ModelSettings
from iris_cli.models.families.klein import kv
from iris_cli.models.families.klein.model import Forward, Klein
from iris_cli.models.families.model import open_model
from iris_cli.models.sampling.passes import Conditioning, run_passes

PICTURES = [photo(64 + 16 * (i % 2), 64 + 16 * (i % 3), i) for i in range(4)]
EDIT = Request("a cat", inputs=PICTURES[:1], width=64, height=64, steps=2, seed=1, rng="torch")


@pytest.fixture(scope="module")
def folder(small, tmp_path_factory):
    """Only its index shows what it is. Its attention is sharp, so that a small picture tells beside the text."""

    def sharpen(tensors):
        tensors |= {name: 3 * each for name, each in tensors.items() if ".norm_k." in name}

    copy = shutil.copytree(small, tmp_path_factory.mktemp("models") / "editor")
    rewrite(copy / TRANSFORMER, sharpen)
    edit_json(copy / "model_index.json", _class_name=kv.PIPELINE)
    return copy


@pytest.fixture(scope="module")
def diffusers(folder):
    pipeline = Flux2KleinKVPipeline.from_pretrained(folder, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@pytest.fixture
def runs(monkeypatch):
    """An entry for each time that references set out through the transformer."""
    begun, embed = [], Forward.embed

    def counting(self, text, *rest):
        begun.extend([len(self.x)] * (text is None))
        embed(self, text, *rest)

    monkeypatch.setattr(Forward, "embed", counting)
    return begun


def opened(folder, **options):
    return Pipeline(folder, **{"backend": "cpu", "dtype": "f32"} | options)


@pytest.mark.parametrize("backend", BACKENDS)
@torch.no_grad()
def test_the_network_in_its_first_pass_and_a_later_one(folder, diffusers, backend, runs):
    ops, model = open_backend(backend, None, "f32", print), open_model(folder)
    text, references = torch.randn(1, 7, 96), [torch.randn(1, 128, 4, 2), torch.randn(1, 128, 3, 3)]
    weights, tokens = placed(ops, model.transformer), [ops.upload(each[0].permute(1, 2, 0)) for each in references]
    predict = model.predictor(ops, weights.stem, Conditioning(ops.upload(text[0]), 3, 5, FLAT, tokens))
    cache = None
    for sigma in (0.9, 0.4):
        latent = torch.randn(1, 128, 3, 5)
        x, ids = diffusers._pack_latents(latent), diffusers._prepare_latent_ids(latent)
        others = text, torch.tensor([sigma])
        options = {"txt_ids": diffusers._prepare_text_ids(text), "return_dict": False}
        if cache is None:
            both = torch.cat([*map(diffusers._pack_latents, references), x], dim=1)
            ids = torch.cat([diffusers._prepare_image_ids(references), ids], dim=1)
            want, cache = diffusers.transformer(
                both, *others, ids, kv_cache_mode="extract", num_ref_tokens=17, **options
            )
        else:
            (want,) = diffusers.transformer(x, *others, ids, kv_cache_mode="cached", kv_cache=cache, **options)
        (got,) = run_passes([predict(ops.upload(x[0]), sigma, 0.0)], weights.blocks)
        assert relative_error(got, want[0]) <= 1e-4
    assert runs == [17]


@pytest.mark.parametrize("count", [pytest.param(0, marks=pytest.mark.slow), 1, pytest.param(3, marks=pytest.mark.slow)])
def test_whole_images(folder, diffusers, count):
    pipeline, request = opened(folder), replace(EDIT, inputs=PICTURES[:count], steps=None)
    options = {"width": 64, "height": 64, "generator": torch.Generator().manual_seed(1)}
    want = diffusers(PICTURES[:count] or None, "a cat", **options).images[0]
    assert psnr(pipeline.generate(request).image, want) >= 60
    if count == 1:
        assert psnr(pipeline.generate(replace(request, inputs=PICTURES[1:2])).image, want) < 40
        pipeline._model.kv = False
        assert psnr(pipeline.generate(request).image, want) < 40


@pytest.mark.slow
def test_references_run_again_only_when_they_must(folder, loras, runs):
    pipeline, request = opened(folder), replace(EDIT, steps=1)
    for changes, again in (
        ({}, True),
        ({"prompt": "a dog", "seed": 2, "guidance": 2, "steps": 2, "width": 80}, False),
        ({"inputs": [photo(64, 64, 9)], "guidance": 1, "steps": 1}, True),
        ({"lora": loras[:1]}, True),
        ({"seed": 3}, False),
        ({"lora": [f"{loras[0]}:0.5"]}, True),
        ({"inputs": PICTURES[:2], "lora": ()}, True),
        ({"inputs": PICTURES[1::-1]}, True),
        ({"circular": "x"}, True),
    ):
        request = replace(request, **changes)
        runs.clear()
        got = pipeline.generate(request).image
        assert len(runs) == again, changes
        if not again:
            assert got == opened(folder).generate(request).image
    pipeline.generate(replace(request, inputs=()))
    assert pipeline._placement.prefix is None


@pytest.mark.slow
def test_a_pass_that_is_cut_short_leaves_nothing_behind(folder, monkeypatch):
    pipeline, mix = opened(folder), Forward.mix
    want = opened(folder).generate(EDIT).image

    def failing(error):
        def fail(self, w, streams, attended):
            if streams[0].name == "image":  # only the references run without text
                return mix(self, w, streams, attended)
            monkeypatch.setattr(Forward, "mix", mix)  # the references' first block is kept by now
            raise error

        monkeypatch.setattr(Forward, "mix", fail)

    failing(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        pipeline.generate(EDIT)
    assert pipeline.generate(EDIT).image == want
    failing(MemoryError())
    assert psnr(opened(folder).generate(EDIT).image, want) >= 60  # its smaller plan tiles the VAE


@pytest.mark.slow
def test_the_plan_counts_them_and_changes_no_pixel(folder, runs, monkeypatch):
    monkeypatch.setattr(Klein, "transformer_work", lambda *_: 256 << 20)  # the largest stage, as at full size
    roomy, request = opened(folder), replace(EDIT, inputs=[photo(256, 256)], guidance=2, vae_tile_size=128)
    want = roomy.generate(request).image
    placement, size = roomy._placement, 4 * 256 * 2 * 256 * 4  # blocks, tokens, keys and values, width and f32
    assert placement.prefix.device_bytes == sum(placement.stages["transformer"].prefix) == size
    for name, stage in placement.stages.items():
        assert placement.plan.work[name] >= size + stage.work(placement.plan.tiles.get(name))
    for host_has_room in (True, False):
        monkeypatch.setattr(prefixes, "_host_has_room", lambda *_, answer=host_has_room: answer)
        tight = opened(folder, max_memory=limits(roomy)[0])
        runs.clear()
        assert tight.generate(request).image == want
        assert tight._placement.plan.prefixes["transformer"] < 4
        assert len(runs) == (1 if host_has_room else 4)


@pytest.mark.parametrize(
    ("model", "file", "expected"),
    [
        ("editor", None, True),
        ("plain", None, False),
        ("klein-KV", None, True),
        ("plain", "flux-2-klein-9b-kv-fp8", True),
        ("plain", "myKlein9bkv", True),
        ("plain", "skv-merge", False),
        ("editor", "merge", True),
        ("editor", "flux-2-klein-9b-fp8", False),
    ],
)
def test_what_shows_that_it_is_kv(small, folder, model, file, expected):
    path = shutil.copytree(folder if model == "editor" else small, model)
    transformer = file and shutil.copyfile(small / TRANSFORMER, f"{file}.safetensors")
    settings = ModelSettings(path, transformer=transformer)
    assert kv.is_kv(assembly.assemble(assembly.choose(settings), ignore)) == expected


def test_an_index_that_is_silent_means_distilled(folder):
    index = shutil.copytree(folder, Path("copy")) / "model_index.json"
    edit_json(index, is_distilled=None)
    assert open_model(index.parent).variant.distilled


@pytest.mark.slow
def test_download_by_name_whatever_its_index_says(small, built, tmp_path, monkeypatch):
    with mock_hub.serve(small, tmp_path / "hf", monkeypatch) as hub:
        hub.open = ["black-forest-labs/FLUX.2-klein-9b-kv"]
        pipeline = opened("klein-9b-kv")
    assert (pipeline._model.kv, pipeline.origin.model, pipeline.resolve("a cat").steps) == (True, "klein-9b-kv", 4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_a_converted_file_stays_kv_and_replays(command, small, folder, built, kind):
    (file,) = written(command("convert", "-d", folder, "--quantize", kind, "-o", "mine.safetensors"))
    PICTURES[0].save("in.png")
    flags = "-p", "a cat", "-i", "in.png", "-S", 1, "-s", 2, "--rng", "torch", "--backend", "cpu", "--dtype", "f32"
    (image,) = written(command("-d", small, "--transformer", file, *flags, "-o", "a.png"))
    plain = opened(folder)
    want = plain.generate(EDIT).image
    plain._model.kv = False
    assert psnr(pixels(image), want) > psnr(pixels(image), plain.generate(EDIT).image) + 5
    assert (pixels(*written(command("--from", image, "-o", "b.png"))) == pixels(image)).all()


@pytest.mark.slow
def test_a_batch_and_the_server_share_them(command, folder, built, runs):
    PICTURES[0].save("in.png")
    rows = [{"prompt": prompt, "inputs": ["in.png"], "steps": 1, "seed": 1} for prompt in ("a cat", "a dog")]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    local = written(command("-f", "rows.jsonl", "-d", folder, "-o", "here/"))
    assert (len(local), len(runs)) == (2, 1)
    with closing(Served(ModelSettings(str(folder)))) as served:
        remote = written(command("-f", "rows.jsonl", "--server", served.url, "-o", "there/"))
    assert len(runs) == 2
    assert all((pixels(a) == pixels(b)).all() for a, b in zip(local, remote, strict=True))
