"""A server on a thread of this process, and ways to talk to it."""

import base64
import io
import json
import shutil
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import foreign
import numpy as np
from checkpoints import factors, kohya_names
from PIL import Image

from iris_cli.errors import naming_flags
from iris_cli.events import ignore
from iris_cli.server import serving
from iris_cli.server.middleware import Access
from iris_cli.server.served_models import ServedModels


class Served:
    def __init__(self, setup, key="", aliases=(), origins=(), **defaults):
        self.listener, self.models = serving.listen("127.0.0.1", 0, key), ServedModels(setup, defaults, ignore, aliases)
        self.server = serving.open_server(self.models, Access(key, origins), ignore, lambda line: None)
        self.url, self.port = serving.url_of(self.listener), self.listener.getsockname()[1]
        self.middleware, self.queue = self.server.middleware, self.server.queue
        self.thread = threading.Thread(target=naming_flags()(self.server.run), args=[[self.listener]])
        self.thread.start()

    def close(self):
        self.server.should_exit = True
        self.thread.join()

    @contextmanager
    def send(self, route, body=None, method=None, **headers):
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request(method or ("GET" if body is None else "POST"), route, data, headers)
            yield connection

    @contextmanager
    def open(self, route, body=None, **headers):
        with self.send(route, body, **headers) as connection, connection.getresponse() as response:
            yield response

    def ask(self, route, body=None, **headers):
        with self.open(route, body, **headers) as response:
            return response.status, [json.loads(line) for line in response]

    def json(self, route, body=None, **headers):
        """The last line of a reply that must succeed."""
        status, lines = self.ask(route, body, **headers)
        assert status == 200, lines
        return lines[-1]

    def settle(self, held=0):
        until(lambda: self.middleware.held == held)


def until(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def png(image):
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def picture(text):
    return Image.open(io.BytesIO(base64.b64decode(text)))


def same(text, result):
    return np.array_equal(picture(text), result.image)


def model_folder(root, small):
    """A model path with two whole models and two LoRAs."""
    transformer = foreign.read(small, "transformer")
    for name in ("first", "second"):
        shutil.copytree(small, root / "diffusers" / name)
    weights = root / "diffusers/second/transformer/diffusion_pytorch_model.safetensors"
    foreign.write({name: 0.9 * each for name, each in transformer.items()}, weights)
    (root / "loras").mkdir()
    for seed, name in enumerate(("ink", "oil")):
        foreign.write(kohya_names(factors(transformer, seed)), root / f"loras/{name}.safetensors")
    return root
