"""Downloads, against a mock hub on loopback."""

import json
import socket
from pathlib import Path

import foreign
import pytest
import torch
from helpers import pixels
from measure import psnr
from mock_hub import COMMIT, GATED, OPEN, serve
from safetensors.torch import save

from iris_cli import Download, IrisError, Request
from iris_cli.hub import assembly, downloading, repos
from iris_cli.model_settings import ModelSettings

TRANSFORMER = "transformer/diffusion_pytorch_model"


@pytest.fixture
def hub(small, exact, tmp_path, monkeypatch):
    with serve(small, tmp_path / "hf", monkeypatch) as server:
        yield server


def fetched(hub):
    return sorted(path.split("/", 5)[5] for method, path in hub.requests if method == "GET" and "/resolve/" in path)


def test_download_resume_and_offline_use(hub, command, built):
    hub.broken = "transformer/diffusion_pytorch_model.safetensors"
    done = hub.iris("download", "klein-4b")
    assert done.returncode == 1
    assert done.stderr.startswith("note: downloading 1")
    assert "run this again" in done.stderr.splitlines()[-1]
    assert fetched(hub) == [
        "model_index.json",
        "scheduler/scheduler_config.json",
        "text_encoder/config.json",
        "text_encoder/model.safetensors",
        "tokenizer/tokenizer.json",
        "tokenizer/tokenizer_config.json",
        "transformer/config.json",
        hub.broken,
        "vae/config.json",
        "vae/diffusion_pytorch_model.safetensors",
    ]
    assert " yes " not in command("models").out.splitlines()[1]

    missing, hub.broken, hub.requests = hub.broken, None, []
    done = command("-p", "a cat", "-s", 1, "-o", "a.png")
    assert done.status == 0
    assert "download: 100%" in done.err
    assert fetched(hub) == [missing]

    hub.requests = []
    assert " yes " in command("models").out.splitlines()[1]
    assert Path(command("download", OPEN).out.strip()).name == COMMIT
    assert command("--from", "a.png", "-o", "b.png").status == 0
    assert Path("a.png").read_bytes() == Path("b.png").read_bytes()
    assert hub.requests == []


def test_a_lone_file_fetches_only_the_other_parts(hub, small, exact, command):
    transformer = foreign.convert(foreign.read(small, "transformer"), foreign.BFL)
    tensors = {f"model.diffusion_model.{name}": each for name, each in transformer.items()}
    foreign.write(
        tensors | {f"vae.{name}": each for name, each in foreign.read(small, "vae").items()}, "flux-2-klein-4b.sft"
    )
    Path("cut.sft").write_bytes(Path("flux-2-klein-4b.sft").read_bytes()[:-1])
    assert "truncated" in command("-d", "cut.sft", "-p", "a cat").err
    assert hub.requests == []
    done = command(
        "-d", "flux-2-klein-4b.sft", "-p", "a cat", "-s", 1, "-S", 1, "--dtype", "f32", "--device", "cpu", "-o", "a.png"
    )
    assert "for a distilled model, by its name" in done.err
    assert [name for name in fetched(hub) if not name.endswith("config.json")] == [
        "model_index.json",
        "text_encoder/model.safetensors",
        "tokenizer/tokenizer.json",
    ]
    assert psnr(pixels("a.png"), exact.generate(Request("a cat", steps=1, seed=1)).image) >= 60


@pytest.mark.parametrize(
    ("name", "refusal", "words"),
    [
        ("klein-9b", None, "hf auth login"),
        ("some/typo", None, "no model on the hub"),
        ("klein-4b@nope", None, "no revision 'nope'"),
        ("klein-4b", (401, "Invalid credentials in Authorization header"), "rejects your token"),
        ("klein-4b", (403, "Please enable access to public gated repositories"), "let your token read"),
    ],
)
def test_refusals(hub, command, name, refusal, words):
    hub.refusal = refusal
    command("download", name).refused(1, words)


@pytest.mark.parametrize("name", ["klein-4b@", "klein-4b@../../x", "a/b@c d", "demo@main"])
def test_what_is_no_revision(command, name):
    command("-d", name, "-p", "a cat").refused(2, "revision")


def test_an_unreachable_hub(hub, command, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        command("download", "klein-4b").refused(1, "check the connection", "-d demo")


def test_offline_the_message_names_the_missing_parts(command, small, built):
    own = "--transformer", small / "transformer", "--text-encoder", small / "text_encoder"
    command("-p", "a cat", *own).refused(1, "the vae and tokenizer of", "HF_HUB_OFFLINE", "--vae and --tokenizer")


def test_a_gated_model_takes_its_vae_and_tokenizer_from_the_open_one(hub, small):
    tensors = {"img_in.weight": torch.zeros(4096, 1), "double_stream_modulation_img.lin.weight": torch.zeros(6, 1)}
    Path("nine").mkdir()
    foreign.write(tensors, "nine/diffusion_pytorch_model.safetensors")
    Path("nine/config.json").write_text("{}")
    choice = assembly.choose(ModelSettings("nine", text_encoder=small / "text_encoder"))
    with pytest.raises(IrisError, match="isn't downloaded"):
        assembly.assemble(choice, print, download=False)
    assert hub.requests == []
    sources = assembly.assemble(choice, print)
    assert sources.name == "klein-9b"
    assert sources.path("tokenizer").read_bytes() == hub.files["tokenizer/tokenizer.json"]
    assert (sources.path("vae") / "diffusion_pytorch_model.safetensors").is_file()
    assert not any(GATED in path for _, path in hub.requests)


def weights_fetched(hub):
    return [name for name in fetched(hub) if name.endswith(".safetensors")]


@pytest.mark.parametrize("method", ["sdnq", "bitsandbytes", None])
def test_a_repo_that_cant_be_read_is_refused_before_its_weights(hub, command, method):
    if method:
        config = json.loads(hub.files["text_encoder/config.json"]) | {"quantization_config": {"quant_method": method}}
        hub.files["text_encoder/config.json"] = json.dumps(config).encode()
    else:
        hub.files[f"{TRANSFORMER}.bin"] = hub.files.pop(f"{TRANSFORMER}.safetensors")
    command("download", OPEN).refused(1, method or "safetensors")
    assert weights_fetched(hub) == []


def test_variants_and_stale_indexes(hub, command):
    files, shard = hub.files, "model.fp16-00001-of-00001.safetensors"
    files[f"{TRANSFORMER}.bf16.safetensors"] = files.pop(f"{TRANSFORMER}.safetensors")
    files[f"{TRANSFORMER}.fp16.safetensors"] = b"no"
    files[f"text_encoder/{shard}"] = files.pop("text_encoder/model.safetensors")
    files["text_encoder/model.safetensors.index.fp16.json"] = json.dumps({"weight_map": {"a": shard}}).encode()
    files["vae/diffusion_pytorch_model.safetensors.index.json"] = b'{"weight_map": {"a": "gone.safetensors"}}'
    assert command("download", OPEN).status == 0
    wanted = [f"text_encoder/{shard}", f"{TRANSFORMER}.bf16.safetensors", "vae/diffusion_pytorch_model.safetensors"]
    assert weights_fetched(hub) == wanted
    assert repos.cached(OPEN)


def test_progress_never_goes_back():
    events = []
    bar = downloading.Progress(events.append, 200).bar(100, 50)
    received, written = bar(total=50), bar(total=50)
    for each, count in ((received, 30), (written, 10), (received, -30), (written, 30), (received, 70)):
        each.update(count)
    assert events == [Download(130, 200), Download(140, 200), Download(150, 200)]


@pytest.mark.slow
def test_a_revision_stays_when_the_branch_moves(hub, command, small, built, monkeypatch):
    def draw(*flags):
        assert (done := command("-p", "a cat", "-s", 1, "-S", 1, "-W", 64, "-H", 64, *flags)).status == 0, done.err
        return Path(flags[-1]).read_bytes()

    first, newer = draw("-d", "klein-4b", "-o", "a.png"), "b" * 40
    changed = save({name: 1.5 * each for name, each in foreign.read(small, "transformer").items()})
    hub.commits[newer] = hub.files | {f"{TRANSFORMER}.safetensors": changed}
    hub.refs = {"main": newer, "v1.0": COMMIT}
    assert command("download", "klein-4b@main").out.endswith(f"{newer}\n")
    draw("-d", "klein-4b", "-o", "b.png")
    assert psnr(pixels("a.png"), pixels("b.png")) < 40
    assert draw("-d", f"{OPEN}@v1.0", "-o", "c.png") == first

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("another machine").absolute()))
    assert draw("--from", "a.png", "-o", "d.png") == first
    hub.requests = []
    assert draw("-d", f"klein-4b@{COMMIT.upper()}", "-o", "e.png") == first
    assert f"klein-4b@{COMMIT}" in command("info", "a.png").out
    assert hub.requests == []
