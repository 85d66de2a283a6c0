"""What a Python program expects of `Pipeline`, `Request` and `Result`."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import photo
from PIL import Image

from iris_cli import Block, IrisError, Notice, Phase, Pipeline, Preview, Request, Step
from iris_cli.keywords import reword


def test_a_prompt_is_a_request(exact):
    assert exact.generate("a cat").request.prompt == "a cat"


@pytest.mark.parametrize("format", ["png", "jpeg", "webp"])
def test_a_result_gives_its_files_bytes(exact, format):
    result = exact.generate(Request("a", steps=1))
    result.save(path := Path(f"a.{format}"))
    result.save(buffer := io.BytesIO(), format)
    with Path(f"b.{format}").open("wb") as file:
        result.save(file)
    assert result.to_bytes(format) == buffer.getvalue() == path.read_bytes() == Path(file.name).read_bytes()
    assert len(result.to_bytes(format, metadata="none")) < len(buffer.getvalue())
    with pytest.raises(IrisError, match="contradicts"):
        result.save("c.ppm", format)


def test_pictures_may_be_bytes_or_file_objects(exact):
    photo(64, 64).save(path := Path("in.png"))
    with path.open("rb") as file:
        forms = [path, path.read_bytes(), io.BytesIO(path.read_bytes()), file]
        requests = [Request("a", steps=1, seed=1, init=each) for each in forms]
    assert len({exact.generate(each).to_bytes() for each in [*requests, requests[-1]]}) == 1
    assert exact.resolve(Request("a", inputs=[bytearray(path.read_bytes())])).width == 64
    with pytest.raises(IrisError, match="init file"):
        exact.generate(Request("a", init=b"no picture"))
    with pytest.raises(IrisError, match="'rb'"):
        Request(init=io.StringIO("x"))
    with path.open() as text, pytest.raises(IrisError, match="'rb'"):
        Request(init=text)


def test_numpy_values_and_circular(exact):
    request = Request("a", seed=np.int64(7), width=np.uint8(64), sigmas=np.array([1, 0.5]), circular=np.True_)
    assert request == Request("a", seed=7, width=64, sigmas=[1, 0.5], circular_x=True, circular_y=True)
    assert Image.open(io.BytesIO(exact.generate(request).to_bytes())).info["iris:seed"] == "7"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"power_alpha": "2"}, "power_alpha must be a number from 0.01 to 100, not '2'"),
        ({"steps": 2.0}, "steps must be a whole number from 1 to 256, not 2.0"),
        ({"sampler": "--steps"}, "er-sde, not '--steps'"),
        ({"variation_seed": 1}, "variation_seed needs a share of its noise to blend in; add variation=0.2 or so"),
        ({"negative_prompt": "a"}, "leave it out, or add guidance=2 or so"),
    ],
)
def test_errors_use_keywords_and_show_the_value(exact, settings, message):
    with pytest.raises(IrisError) as caught:
        exact.check(Request("a", **settings))
    assert (str(caught.value)[-len(message) :], caught.value.code) == (message, "usage")


def test_only_settings_are_reworded():
    message = "can't read a--steps.png; pass --dtype f32 or -i IMAGE, or run `iris -d x`, or pip --index-url"
    assert reword(message) == message.replace("--dtype f32", "dtype='f32'").replace("-i IMAGE", "inputs=IMAGE")


@pytest.mark.parametrize("kind", [MemoryError, FloatingPointError, torch.OutOfMemoryError, StopIteration, IrisError])
@pytest.mark.parametrize("when", [Phase, Block, Step, Preview])
def test_a_callbacks_exception_reaches_the_caller(exact, kind, when):
    error, raised = kind("out of memory"), []

    def fail(event):
        if isinstance(event, when):
            raised.append(event)
            raise error

    with pytest.raises(kind) as caught:
        exact.generate(Request("a", steps=2), fail, previews=True)
    assert (caught.value is error, error.__context__, len(raised)) == (True, None, 1)


def test_a_callback_can_stop_the_opening(built):
    def fail(event):
        if isinstance(event, Notice):
            raise OSError(event.topic)

    with pytest.raises(OSError, match="demo"):
        Pipeline("demo", on_event=fail)
