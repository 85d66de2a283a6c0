"""Many clients at once on every API, with LoRA changes and model switches. An image must equal the one made alone."""

import base64
import json
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
import pytest
from benchmark_warm import soak
from helpers import IRIS, environment, not_on_windows, photo
from served import model_folder, png

MODELS, LORAS = ("first", "second"), ("", " <lora:ink>", " <lora:oil:0.5> <lora:ink:-1>")
START = base64.b64encode(png(photo(64, 64))).decode()
KINDS = ("iris", "openai", "stream", "txt2img", "img2img", "switch", "poll", "png-info", "refused", "leaves")


class Clients:
    def __init__(self, url):
        self.address, variants = urlsplit(url).netloc, [(model, tags) for model in MODELS for tags in LORAS]
        self.alone = {(kind, *each): self.image(kind, *each) for kind in ("iris", "img2img") for each in variants}
        assert len(set(self.alone.values())) == len(self.alone)

    def ask(self, route, body=None, status=200):
        with closing(HTTPConnection(self.address, timeout=300)) as connection:
            connection.request("GET" if body is None else "POST", route, body and json.dumps(body))
            response = connection.getresponse()
            text = response.read().strip()
            assert response.status == status, text
            return json.loads(text.splitlines()[-1].removeprefix(b"data: "))

    def image(self, kind, model, tags):
        body = {"prompt": f"a cat{tags}", "seed": 1, "steps": 2}
        if kind == "iris":
            return self.ask("/iris/generate", body | {"model": model})["data"]
        if kind == "openai":
            return self.ask("/v1/images/generations", body | {"model": model})["data"][0]["b64_json"]
        if kind == "stream":
            body |= {"model": model, "stream": True, "partial_images": 1}
            return self.ask("/v1/images/generations", body)["b64_json"]
        body |= {"override_settings": {"sd_model_checkpoint": model}, "init_images": [START] * (kind == "img2img")}
        return self.ask(f"/sdapi/v1/{kind}", body)["images"][0]

    def one(self, index):
        draw = random.Random(index)
        kind, model, tags = KINDS[index % len(KINDS)], draw.choice(MODELS), draw.choice(LORAS)
        if kind == "switch":
            self.ask("/sdapi/v1/options", {"sd_model_checkpoint": model})
        elif kind == "poll":
            assert 0 <= self.ask("/sdapi/v1/progress")["progress"] <= 1
            assert [each["name"] for each in self.ask("/sdapi/v1/loras")] == ["ink", "oil"]
        elif kind == "png-info":
            assert model in self.ask("/sdapi/v1/png-info", {"image": self.alone["iris", model, tags]})["info"]
        elif kind == "refused":
            self.ask("/sdapi/v1/options", {"sd_model_checkpoint": "third"}, 404)
            self.ask("/sdapi/v1/txt2img", {"prompt": "<lora:chalk>"}, 422)
        elif kind == "leaves":
            with closing(HTTPConnection(self.address)) as connection:
                connection.request("POST", "/sdapi/v1/txt2img", json.dumps({"prompt": tags, "steps": 256}))
                self.ask("/sdapi/v1/sd-models")
        else:
            assert self.image(kind, model, tags) == self.alone["img2img" if kind == "img2img" else "iris", model, tags]


@pytest.mark.slow
@not_on_windows("it counts handles, not files")
def test_1000_requests_leave_memory_and_files_flat(small, exact, tmp_path):
    command = [*IRIS, "serve", "-d", "first", "--model-path", model_folder(tmp_path / "models", small), "--port", "0"]
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment()) as server,
    ):
        try:
            url, process, held = server.stdout.readline().strip(), psutil.Process(server.pid), []
            clients = Clients(url)
            for first in range(0, 500, 100):
                with ThreadPoolExecutor(8) as threads:
                    list(threads.map(clients.one, range(first, first + 100)))
                clients.ask("/sdapi/v1/options", {"sd_model_checkpoint": "first"})
                assert soak(url, 100, first).total() == 100
                held.append((process.memory_info().rss >> 20, process.num_fds()))
        finally:
            server.kill()
    print("MiB and open files after each 200:", held)
    assert held[-1][0] < 1.1 * held[0][0]
    assert held[-1][1] <= held[0][1] + 8  # the last connections may still be closing
    assert "Traceback" not in (tmp_path / "log").read_text()
