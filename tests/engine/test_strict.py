"""--strict: each fallback that would change the pixels is an error, and what changes none is not."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints import rewrite
from helpers import limits, notices

from iris_cli import IrisError, Pipeline, Request
from iris_cli.engine.memory_plan import GIB
from iris_cli.kernels import backends
from iris_cli.models.vae import tiling

CAT = Request("a cat", width=64, height=64, steps=1, seed=1)
SMALL = "-p", "a cat", "-W", 64, "-H", 64, "-s", 1, "--device", "cpu"


def opened(folder, **options):
    return Pipeline(folder, backend="cpu", dtype="f32", mmap=False, **options)


def test_another_backend(iris, monkeypatch):
    def broken(*_):
        raise IrisError("there is no compiler")

    monkeypatch.setitem(backends.TUNED, "cpu", (broken, "cpu"))
    iris(*SMALL, "--strict", "-o", "a.png").refused(1, "--strict", "there is no compiler")
    assert not Path("a.png").exists()
    assert iris(*SMALL, "--strict", "--backend", "torch").status == 0


def test_going_on_in_f32(small):
    folder = Path(shutil.copytree(small, "loud"))
    name = "decoder.up_blocks.0.resnets.0.conv2.weight"
    rewrite(folder / "vae/diffusion_pytorch_model.safetensors", lambda tensors: tensors[name][0].mul_(1e12))
    with pytest.raises(IrisError, match="overflowed f16") as refusal:
        Pipeline(folder, backend="cpu", dtype="f16", strict=True).generate(CAT)
    assert refusal.value.code == "strict"


@pytest.mark.slow
def test_tiles_that_the_memory_calls_for(small):
    request, roomy = replace(CAT, width=384, height=384), opened(small)
    roomy.generate(request)
    tight = opened(small, max_memory=0.95 * roomy._placement.plan.work["decoder"] / GIB, strict=True)
    for _ in range(2):
        with pytest.raises(IrisError, match="would run in tiles") as refusal:
            tight.generate(request)
    tile = int(str(refusal.value).replace("=", " ").split()[-1])
    assert tight.generate(replace(request, vae_tile_size=tile)).metadata["settings"]["vae_tile_size"] == tile


@pytest.mark.slow
def test_decoding_on_the_cpu(small, monkeypatch):
    def full(*_, **__):
        raise torch.OutOfMemoryError("out of memory")

    pipeline = opened(small, strict=True)
    want = pipeline.generate(CAT).image
    with monkeypatch.context() as patch, pytest.raises(IrisError, match="the CPU decodes"):
        patch.setattr(pipeline._placement, "on_host", False)
        patch.setattr(tiling, "run", full)
        pipeline.generate(CAT)
    assert np.array_equal(pipeline.generate(CAT).image, want)


def test_offloading_is_allowed(small):
    roomy, events = opened(small), []
    want = roomy.generate(CAT).image
    got = opened(small, max_memory=limits(roomy)[1], strict=True).generate(CAT, events.append).image
    assert "streamed" in notices(events, "plan")[0]
    assert np.array_equal(got, want)
