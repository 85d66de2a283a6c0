"""f16 with channels that pass 65,504: within the headroom nothing is redone, and beyond it one phase is, in f32."""

import shutil

import numpy as np
import pytest
from checkpoints import rewrite
from helpers import BACKENDS, notices, photo
from measure import psnr

from iris_cli import Pipeline, Request
from iris_cli.models import headroom

# A part, and the two weights in it that together make one channel loud.
LOUD = {
    "text": ("text_encoder", "layers.1.mlp.up_proj.weight", "layers.1.mlp.down_proj.weight"),
    "attention": ("transformer", *(f"transformer_blocks.0.attn.{n}.weight" for n in ("to_v", "to_out.0"))),
    "mlp": ("transformer", *(f"transformer_blocks.0.ff.linear_{n}.weight" for n in ("in", "out"))),
    "single": ("transformer", *(f"single_transformer_blocks.0.attn.to_{n}.weight" for n in ("qkv_mlp_proj", "out"))),
    "encoder": ("vae", *(f"encoder.down_blocks.0.resnets.0.{n}.weight" for n in ("norm2", "conv2"))),
    "decoder": ("vae", *(f"decoder.up_blocks.0.resnets.0.{n}.weight" for n in ("norm2", "conv2"))),
    "inside": ("vae", *(f"decoder.up_blocks.1.resnets.0.{n}.weight" for n in ("norm1", "conv1"))),
}


def loud_copy(made, tmp_path, case, factor):
    """The first of the two grows a little, and the first row of the second by `factor`."""
    part, first, second = LOUD[case]
    folder = shutil.copytree(made("klein")[0], tmp_path / "model")

    def amplify(tensors):
        named = {key.removeprefix("model."): tensor for key, tensor in tensors.items()}
        named[first] *= 64 if case == "attention" else 16  # attention averages its values down
        named[second][0] *= factor

    rewrite(next((folder / part).glob("*.safetensors")), amplify)
    return folder


def draw(folder, backend, dtype):
    events = []
    request = Request("a cat", init=photo(64, 64), strength=0.7, steps=1, seed=0)
    result = Pipeline(folder, backend=backend, dtype=dtype, on_event=events.append).generate(request)
    return result.image, notices(events, "fallback")


@pytest.mark.slow
@pytest.mark.parametrize("backend", [each for each in BACKENDS if each != "torch"])
@pytest.mark.parametrize("case", LOUD)
def test_a_loud_channel_stays_in_f16(made, tmp_path, monkeypatch, backend, case):
    folder = loud_copy(made, tmp_path, case, 2**11 if case in ("mlp", "single") else 2**15)
    (got, told), (want, _) = draw(folder, backend, "f16"), draw(folder, backend, "f32")
    assert told == [] and psnr(got, want) > 50
    monkeypatch.setattr(headroom, "SCALE", 1.0)
    assert draw(folder, backend, "f16")[1]  # so it did pass 65,504


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "stage"),
    [("text", "text encoder"), ("single", "transformer"), ("encoder", "VAE encoder"), ("decoder", "VAE decoder")],
)
def test_a_phase_that_overflows_is_redone_in_f32(made, tmp_path, case, stage):
    folder = loud_copy(made, tmp_path, case, 1e10)
    (got, told), (want, _) = draw(folder, "auto", "f16"), draw(folder, "auto", "f32")
    assert told[0].startswith(f"the {stage} overflowed f16") and psnr(got, want) > 50
    assert len(told) == 1 + (case == "text")  # whose output is then too large for the transformer too


@pytest.mark.slow
def test_the_image_after_an_overflow_is_the_same_as_alone_and_with_previews(made, tmp_path):
    pipeline = Pipeline(loud_copy(made, tmp_path, "decoder", 1e10), dtype="f16")
    request = Request("a cat", width=64, height=64, steps=2, seed=0)
    first, second = pipeline.generate(request), pipeline.generate(request, previews=True)
    assert np.array_equal(first.image, second.image) and len(second.step_seconds) == 2


@pytest.mark.slow
@pytest.mark.parametrize("family", ["klein", "zimage", "flux3"])
def test_each_family_agrees_with_f32(made, family):
    (got, told), (want, _) = (draw(made(family)[0], "auto", dtype) for dtype in ("f16", "f32"))
    assert told == [] and psnr(got, want) > 50
