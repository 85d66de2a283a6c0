"""Downloads, against a mock hub on loopback."""

import hashlib
import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import foreign
import pytest
from helpers import pixels, spawn
from measure import psnr

from iris_cli import Request

COMMIT = "a" * 40
OPEN, GATED = "black-forest-labs/FLUX.2-klein-4B", "black-forest-labs/FLUX.2-klein-9B"


@pytest.fixture
def hub(small, exact, tmp_path):
    files = {path.relative_to(small).as_posix(): path.read_bytes() for path in small.rglob("*") if path.is_file()}
    files |= dict.fromkeys(
        ("flux-2-klein-4b.safetensors", "editing.jpg", "vae/diffusion_pytorch_model.fp16.safetensors"), b"no"
    )

    class Handler(BaseHTTPRequestHandler):
        def answer(self, status, body=b"", **headers):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def do_GET(self):
            path = self.path.split("?")[0]
            server.requests.append((self.command, path))
            if OPEN not in path and GATED not in path:
                return self.answer(404, X_Error_Code="RepoNotFound")
            if path.startswith("/api/models/"):
                siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
                return self.answer(200, json.dumps({"id": OPEN, "sha": COMMIT, "siblings": siblings}).encode())
            if GATED in path:
                return self.answer(403, X_Error_Code="GatedRepo")
            name = path.split("/", 5)[5]
            if name == server.broken and self.command == "GET":
                return self.answer(400)
            return self.answer(
                200, files[name], ETag=f'"{hashlib.sha256(files[name]).hexdigest()}"', X_Repo_Commit=COMMIT
            )

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.broken = [], None
        env = {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        env["HF_HUB_ETAG_TIMEOUT"] = "60"  # the machine's own may be more than a Windows socket takes
        if sys.platform == "win32":  # as for most accounts there; Wine would claim to have made the links
            env["HF_HUB_DISABLE_SYMLINKS"] = "1"
        env["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        server.iris = lambda *arguments, **changes: spawn(*arguments, **env | changes)
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        yield server
        server.shutdown()


def fetched(hub):
    return sorted(path.split("/", 5)[5] for method, path in hub.requests if method == "GET" and "/resolve/" in path)


def test_download_resume_and_offline_use(hub):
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
    assert " yes " not in hub.iris("models").stdout.splitlines()[1]

    missing, hub.broken, hub.requests = hub.broken, None, []
    done = hub.iris("-p", "a cat", "-s", 1, "-o", "a.png")
    assert done.returncode == 0
    assert "download: 100%" in done.stderr
    assert fetched(hub) == [missing]

    hub.requests = []
    assert " yes " in hub.iris("models").stdout.splitlines()[1]
    assert Path(hub.iris("download", OPEN).stdout.strip()).name == COMMIT
    assert hub.iris("--from", "a.png", "-o", "b.png").returncode == 0
    assert Path("a.png").read_bytes() == Path("b.png").read_bytes()
    assert hub.requests == []


def test_a_lone_file_fetches_only_the_other_parts(hub, small, exact):
    transformer = foreign.convert(foreign.read(small, "transformer"), foreign.BFL)
    tensors = {f"model.diffusion_model.{name}": each for name, each in transformer.items()}
    foreign.write(
        tensors | {f"vae.{name}": each for name, each in foreign.read(small, "vae").items()}, "flux-2-klein-4b.sft"
    )
    Path("cut.sft").write_bytes(Path("flux-2-klein-4b.sft").read_bytes()[:-1])
    assert "truncated" in hub.iris("-d", "cut.sft", "-p", "a cat").stderr
    assert hub.requests == []
    done = hub.iris(
        "-d", "flux-2-klein-4b.sft", "-p", "a cat", "-s", 1, "-S", 1, "--dtype", "f32", "--device", "cpu", "-o", "a.png"
    )
    assert "for a distilled model, by its name" in done.stderr
    assert [name for name in fetched(hub) if not name.endswith("config.json")] == [
        "model_index.json",
        "text_encoder/model.safetensors",
        "tokenizer/tokenizer.json",
    ]
    assert psnr(pixels("a.png"), exact.generate(Request("a cat", steps=1, seed=1)).image) >= 60


@pytest.mark.parametrize(("name", "words"), [("klein-9b", "hf auth login"), ("some/typo", "no model on the hub")])
def test_refusals(hub, name, words):
    done = hub.iris("download", name)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1), done.stderr
    assert words in done.stderr


def test_an_unreachable_hub(hub):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = hub.iris("download", "klein-4b", HF_ENDPOINT=f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1), done.stderr
    assert "check the connection" in done.stderr
    assert "-d demo" in done.stderr
