import gc
import os
import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

# No test may reach the real hub or the user's caches. huggingface_hub reads these when it is imported.
HOME = tempfile.TemporaryDirectory(prefix="iris-tests-", ignore_cleanup_errors=True)  # Windows holds loaded kernels
os.environ |= {"IRIS_CACHE": f"{HOME.name}/iris", "HF_HOME": f"{HOME.name}/hub", "HF_HUB_OFFLINE": "1"}
os.environ["IRIS_CONFIG"] = os.devnull  # nor the user's saved defaults
for name in ("IRIS_MODEL", "IRIS_MODEL_PATH", "IRIS_SERVER", "IRIS_API_KEY", "RAY_ADDRESS", "HF_TOKEN", "HF_HUB_CACHE"):
    os.environ.pop(name, None)
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):  # thread teams that share cores only wait
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, os.cpu_count() // int(workers))))
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def without_old_objects():
    """The collector would walk all of torch and diffusers again and again, for a tenth of the tests' time."""
    gc.freeze()


def slashed(text):
    """So that tests can spell paths in one way."""
    return str(text).replace(os.sep, "/")


class Done(NamedTuple):
    status: int
    out: str
    err: str

    def refused(self, status, *words):
        assert (self.status, self.out) == (status, ""), self
        assert len(self.err.splitlines()) == 1, self.err
        assert all(slashed(word) in slashed(self.err) for word in words), self.err


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def without_other_tests_notes():
    """Many tests write the same bytes, and the cache's notes would lead a replay to another test's copy."""
    for kind in ("models", "inputs", "images"):
        shutil.rmtree(f"{HOME.name}/iris/{kind}", ignore_errors=True)


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A small distilled klein that diffusers built and saved."""
    from random_model import SMALL, random_pipeline

    folder = tmp_path_factory.mktemp("models") / "small"
    random_pipeline(SMALL).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """The folder of a small model of any family, and diffusers' pipeline for it."""
    import torch
    from random_model import family_sizes, load_diffusers, random_pipeline

    @cache
    def make(family, distilled=True):
        folder = tmp_path_factory.mktemp(family)
        random_pipeline(family_sizes(family, small=True), distilled, family=family).save_pretrained(folder)
        return folder, load_diffusers(folder, "cpu", torch.float32)

    return make


@pytest.fixture
def spare(small, tmp_path):
    """A copy of it to damage."""
    return shutil.copytree(small, tmp_path / "spare")


@pytest.fixture(scope="session")
def oracle(small):
    import torch
    from diffusers import Flux2KleinPipeline

    pipeline = Flux2KleinPipeline.from_pretrained(small, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@pytest.fixture(scope="session")
def exact(small):
    from iris_cli import Pipeline

    return Pipeline(small, backend="cpu", dtype="f32")


@pytest.fixture
def command(capsys):
    """Run the command in this process."""
    from iris_cli.cli import run

    def call(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        if sys.platform == "win32":  # as if the process had ended: a file that is mapped can't be moved there
            gc.collect()
        out, err = capsys.readouterr()
        lists_images = arguments[0] != "info" and not out.startswith("{")
        return Done(status, slashed(out) if lists_images else out, err)

    return call


@pytest.fixture(scope="session")
def built(exact):
    """The kernels of the CPU and of the default device, so that no test sees the notice that they are being built."""
    from iris_cli.kernels.backends import open_backend

    open_backend("auto", None, "auto", print)


@pytest.fixture
def iris(command, small, built, monkeypatch):
    """The command, on the small model."""
    monkeypatch.setenv("IRIS_MODEL", str(small))
    return command


@pytest.fixture
def as_a_command():
    """Errors name flags, as they do for the command's users."""
    from iris_cli.errors import naming_flags

    with naming_flags():
        yield


@pytest.fixture
def loras(small):
    """Two LoRAs for the small model, in a ComfyUI folder named `models`."""
    import foreign
    from checkpoints import factors, kohya_names

    (folder := Path("models/loras")).mkdir(parents=True)
    weights = foreign.read(small, "transformer")
    for seed, name in enumerate(("ink", "oil")):
        foreign.write(kohya_names(factors(weights, seed)), folder / f"{name}.safetensors")
    return "models/loras/ink.safetensors", "models/loras/oil.safetensors"
