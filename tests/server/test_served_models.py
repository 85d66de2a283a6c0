"""A server with model paths: clients choose its models and LoRAs by name, and can reach nothing else."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import foreign
import pytest
from served import Served, model_folder, same

from iris_cli import Pipeline, Request
from iris_cli.hub import repos
from iris_cli.model_settings import ModelSettings

QUICK = {"prompt": "a cat", "steps": 1, "seed": 1}
CPU = {"backend": "cpu", "dtype": "f32"}
ROUTES = ("/iris/generate", "/iris/resolve", "/v1/images/generations", "/sdapi/v1/txt2img")


@pytest.fixture(scope="module")
def folder(small, tmp_path_factory):
    return model_folder(tmp_path_factory.mktemp("private") / "models", small)


@pytest.fixture(scope="module")
def server(folder, exact):
    with closing(Served(ModelSettings("first", model_path=[folder], **CPU))) as running:
        yield running


@pytest.fixture
def served(server):
    yield server
    server.json("/sdapi/v1/options", {"sd_model_checkpoint": "first"})


@pytest.fixture(scope="module")
def second(folder):
    return Pipeline(folder / "diffusers/second", **CPU).generate(Request(**QUICK))


def image(served, **fields):
    return served.json("/sdapi/v1/txt2img", QUICK | fields)["images"][0]


def test_the_lists_hold_names_and_no_path(served):
    routes = "/sdapi/v1/sd-models", "/sdapi/v1/loras", "/v1/models", "/iris"
    models, loras, openai, about = replies = list(map(served.json, routes))
    assert [each["title"] for each in models] == [each["id"] for each in openai["data"]] == ["first", "second"]
    assert ([each["name"] for each in loras], about["model"]) == (["ink", "oil"], "first")
    assert "private" not in json.dumps(replies)


@pytest.mark.slow
def test_switching(served, exact, second):
    first = exact.generate(Request(**QUICK))
    assert same(image(served, override_settings={"sd_model_checkpoint": "Second"}), second)
    assert same(image(served), first)
    assert same(served.json("/v1/images/generations", QUICK | {"model": "second"})["data"][0]["b64_json"], second)
    served.json("/sdapi/v1/options", served.json("/sdapi/v1/options") | {"sd_model_checkpoint": "second"})
    assert served.json("/sdapi/v1/options")["sd_model_checkpoint"] == "second"
    assert same(image(served), second)
    image(served, override_settings={"sd_model_checkpoint": "first"}, override_settings_restore_afterwards=False)
    assert same(image(served), first)


@pytest.mark.slow
def test_a_command_keeps_its_model_when_another_client_switches(served, command, second, monkeypatch):
    generate = Pipeline.generate

    def switching(*arguments, **options):
        served.models.chosen = "first"
        return generate(*arguments, **options)

    served.json("/sdapi/v1/options", {"sd_model_checkpoint": "second"})
    monkeypatch.setattr(Pipeline, "generate", switching)
    for more in ([], ["-d", "second"]):
        done = command("-p", "a cat", "-s", 1, "--count", 2, "--json", "--server", served.url, *more)
        assert [json.loads(line)["model"] for line in done.out.splitlines()] == ["second"] * 2
    command("-p", "a cat", "-d", "third", "--server", served.url).refused(2, "--model")


def test_no_request_names_a_model_outside_the_paths(served, folder):
    for name in (str(folder / "diffusers/second"), "../diffusers/second", "demo", "klein-9b", "some/repo", "ink", 7):
        assert served.ask("/sdapi/v1/options", {"sd_model_checkpoint": name})[0] == 404


def test_no_switch_starts_a_download(small, exact, monkeypatch):
    monkeypatch.setattr(repos, "download", lambda *_, **__: 1 / 0)
    Path("private").mkdir()
    foreign.write(foreign.convert(foreign.read(small, "transformer"), foreign.BFL), "private/lone.safetensors")
    with closing(Served(ModelSettings(str(small), model_path=["private"], **CPU))) as served:
        status, (reply,) = served.ask("/sdapi/v1/options", {"sd_model_checkpoint": "lone"})
        assert (status, "private" in reply["detail"]) == (422, False)
        assert same(image(served), exact.generate(Request(**QUICK)))


@pytest.mark.slow
def test_loras_by_name(served, folder, exact):
    ink, oil = (f"{folder}/loras/{name}.safetensors" for name in ("ink", "oil"))
    both = exact.generate(Request(**QUICK, lora=[ink, f"{oil}:0.5"]))
    assert same(image(served, prompt="a cat <lora:ink> <lora:OIL:0.5>"), both)
    assert same(served.json("/iris/generate", QUICK | {"prompt": "a cat <lora:oil:.5>", "lora": ["ink"]})["data"], both)
    assert same(image(served), exact.generate(Request(**QUICK)))


@pytest.mark.parametrize("route", ROUTES)
def test_loras_by_nothing_else(served, folder, route):
    own = shutil.copy(folder / "loras/ink.safetensors", "own.safetensors")  # in the server's own folder
    for name in (own, Path(own).absolute(), folder / "loras/ink.safetensors", "../loras/ink.safetensors"):
        for fields in ({"lora": [str(name)]}, {"prompt": f"a cat <lora:{name}:1>"}):
            status, (reply,) = served.ask(route, QUICK | fields)
            assert (status, "no LoRA named" in reply["error"]["message"]) == (422, True)
    assert served.ask("/iris/origin", {"lora": [own]})[0] == 422
    record = served.json("/iris/resolve", {"prompt": f"<lo<lora:oil>ra:{own}>"})  # what is left of it stays text
    assert [each["name"] for each in record["files"]] == ["oil.safetensors"]


def test_a_damaged_lora_is_named_without_its_path(served, folder):
    (cut := folder / "loras/cut.safetensors").write_bytes((folder / "loras/ink.safetensors").read_bytes()[:-99])
    (reply,) = served.ask("/iris/generate", QUICK | {"lora": ["cut"]})[1]
    cut.unlink()
    assert "cut.safetensors" in reply["error"]["message"] and "private" not in reply["error"]["message"]


@pytest.mark.slow
def test_the_commands_loras(served, folder, command):
    Path("x.csv").write_text("prompt,lora\na,\nb,oil:0.5\nc <lora:oil>,\n")
    flags = "-f", "x.csv", "-s", 1, "-S", 1, "--lora", "ink", "-d", "first", "--backend", "cpu", "--dtype", "f32"
    here = command(*flags, "--model-path", folder, "-o", "here").out.split()
    there = command(*flags, "--server", served.url, "-o", "there").out.split()
    assert len(here) == 3
    assert [Path(each).read_bytes() for each in here] == [Path(each).read_bytes() for each in there]
    assert command(*flags, "--server", served.url, "-o", "there", "--resume")[:2] == (0, "")
    assert command("--from", here[1], "--server", served.url, "-o", "again.png").status == 0
    assert Path("again.png").read_bytes() == Path(here[1]).read_bytes()
    command("-p", "a", "--lora", "chalk", "--server", served.url).refused(1, "chalk", "ink")
