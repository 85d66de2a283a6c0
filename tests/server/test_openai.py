"""OpenAI's images API, through the clients that people use."""

import base64
from contextlib import closing

import openai
import pytest
from helpers import photo
from PIL import Image
from served import Served, picture, png, same

from iris_cli import Request
from iris_cli.model_settings import ModelSettings

QUICK = {"seed": 1, "steps": 1}


@pytest.fixture(scope="module")
def served(small, exact):
    settings = ModelSettings(str(small), backend="cpu", dtype="f32")
    with closing(Served(settings, aliases=["dall-e-2", "gpt-image-1"])) as running:
        yield running


@pytest.fixture(scope="module")
def client(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0) as opened:
        yield opened


def test_generations_and_models(client, exact):
    assert [model.id for model in client.models.list()] == ["small", "dall-e-2", "gpt-image-1"]
    assert client.models.retrieve("dall-e-2").id == "small"
    settings = {"seed": 5, "steps": 2, "guidance": 2, "negative_prompt": "a dog"}
    reply = client.images.generate(model="small", prompt="a cat", size="80X64 ", n=2, extra_body=settings)
    assert [image.seed for image in reply.data] == [5, 6]
    for image in reply.data:
        request = Request("a cat", width=80, height=64, **settings | {"seed": image.seed})
        assert same(image.b64_json, exact.generate(request))
    reply = client.images.generate(prompt="cat " * 600, output_format="JPG", quality="auto", user="me")
    assert picture(reply.data[0].b64_json).format == "JPEG"
    assert reply.notices == []
    reply = client.images.generate(prompt="a cat", size="70x64", extra_body={"circular": True, "steps": 1})
    assert "resampling" in reply.notices[0]


def test_edits(client, exact):
    first, second, settings = photo(80, 64), photo(64, 64, 1), {"seed": 1, "steps": 1}
    uploads = [("a.png", png(first)), ("b.png", png(second))]
    white = Image.new("L", first.size)
    white.paste(255, (0, 0, 40, 64))
    clear = Image.merge("LA", [white, white.point(lambda level: 255 - level)])
    for sent, extra, meant in (
        ({"image": uploads[0]}, {}, {"inputs": [first]}),
        ({"image": uploads}, {}, {"inputs": [first, second]}),
        ({"image": uploads[0]}, {"strength": 0.5}, {"init": first, "strength": 0.5}),
        ({"image": uploads, "mask": png(clear)}, {}, {"init": first, "inputs": [second], "mask": white}),
    ):
        reply = client.images.edit(prompt="a cat", extra_body=settings | extra, **sent)
        assert same(reply.data[0].b64_json, exact.generate(Request("a cat", **settings, **meant)))
    with pytest.raises(openai.BadRequestError, match="no transparent part"):
        client.images.edit(prompt="a cat", image=uploads[0], mask=png(white))
    with pytest.raises(openai.UnprocessableEntityError, match=r"notes\.txt is not a picture"):
        client.images.edit(prompt="a cat", image=("notes.txt", b"hello"))


def test_any_name_with_a_star(client, served, monkeypatch):
    with pytest.raises(openai.NotFoundError, match="--alias"):
        client.images.generate(model="dall-e-3", prompt="a cat")
    monkeypatch.setattr(served.models, "aliases", ["*"])
    assert client.images.generate(model="dall-e-3", prompt="a cat", extra_body=QUICK).data
    assert [model.id for model in client.models.list()] == ["small"]


def test_fields_that_change_nothing_say_so(client, exact):
    fields = {"quality": "hd", "style": "vivid", "background": "opaque", "output_compression": 100}
    reply = client.images.generate(prompt="a cat", extra_body=QUICK | {"width": 80, "circular": True}, **fields)
    assert same(reply.data[0].b64_json, exact.generate(Request("a cat", **QUICK, width=80, circular=True)))
    assert sorted(notice.split()[0] for notice in reply.notices) == ["quality", "style"]
    assert (reply.size, reply.output_format, reply.background) == ("80x64", "png", "opaque")


@pytest.mark.parametrize("kind", ["jpeg", "webp"])
def test_output_compression(client, kind):
    low, high = (
        client.images.generate(prompt="a", output_format=kind, output_compression=level, extra_body=QUICK).data[0]
        for level in (0, 100)
    )
    assert picture(low.b64_json).format == kind.upper()
    assert len(low.b64_json) < len(high.b64_json)


@pytest.mark.slow
def test_partial_images_are_streamed(client, exact):
    settings, previews = {"seed": 1, "steps": 6}, []
    result = exact.generate(Request("a cat", **settings), previews.append, previews=True)
    previews = {each.step: each for each in previews if hasattr(each, "image")}
    *partial, last = client.images.generate(prompt="a cat", stream=True, partial_images=2, extra_body=settings)
    assert [(each.type, each.partial_image_index) for each in partial] == [
        ("image_generation.partial_image", index) for index in (0, 1)
    ]
    assert same(partial[0].b64_json, previews[2]) and same(partial[1].b64_json, previews[4])
    assert (last.type, same(last.b64_json, result)) == ("image_generation.completed", True)
    upload = png(photo(99, 99))
    (only,) = client.images.edit(prompt="a cat", image=upload, stream=True, extra_body=QUICK)
    assert only.type == "image_edit.completed"
    with pytest.raises(openai.APIError, match="can't read"):
        list(client.images.edit(prompt="a cat", image=upload[:-999], stream=True))


@pytest.mark.slow
def test_open_webui(served):
    """As version 0.12.4 asks with its OpenAI engine at its defaults. It takes the data for a PNG."""
    body = {"model": "dall-e-2", "prompt": "a cat", "n": 1, "size": "512x512", "response_format": "b64_json"}
    (image,) = served.json("/v1/images/generations", body | QUICK, Authorization="Bearer ")["data"]
    assert (picture(image["b64_json"]).format, picture(image["b64_json"]).size) == ("PNG", (512, 512))


@pytest.mark.slow
def test_litellm(served, exact, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or its import would download one
    import litellm

    options = {"prompt": "a cat", "api_base": f"{served.url}/v1", "api_key": "none", "size": "80x64"}
    wanted = exact.generate(Request("a cat", width=80, height=64, **QUICK))
    for model, more in (("openai/small", {}), ("openai/dall-e-2", {}), ("gpt-image-1", {"quality": "high"})):
        reply = litellm.image_generation(model=model, **options, **QUICK, **more)
        assert same(reply.data[0].b64_json, wanted)
    reply = litellm.image_edit(model="gpt-image-1", image=png(photo(64, 64)), **options)
    assert base64.b64decode(reply.data[0].b64_json).startswith(b"\x89PNG")
