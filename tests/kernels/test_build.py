import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import environment, spawn
from toolchains import require

from iris_cli import IrisError
from iris_cli.kernels.backends.cpu import backend as cpu
from iris_cli.kernels.backends.cuda import backend as cuda
from iris_cli.kernels.runtime import build

LOAD = "from iris_cli.kernels.backends import open_backend; print(open_backend('cpu', None, 'f32', print).name)"


@pytest.mark.slow
def test_a_killed_build_and_two_racing_builds(tmp_path):
    log, wrapper = tmp_path / "calls", tmp_path / "compiler"
    wrapper.write_text(f'#!/bin/sh\necho "$@" >> {log}\nexec c++ "$@"\n')
    wrapper.chmod(0o755)
    env = environment(IRIS_CACHE=str(tmp_path / "cache"), CXX=str(wrapper))

    def start():
        return subprocess.Popen([sys.executable, "-c", LOAD], env=env, stdout=subprocess.PIPE, start_new_session=True)

    with start() as victim:
        while not log.exists() and victim.poll() is None:
            time.sleep(0.02)
        os.killpg(victim.pid, signal.SIGKILL)
    assert not list(tmp_path.glob("cache/kernels/*/*.so"))

    for process in [start(), start()]:
        assert process.communicate(timeout=200)[0].endswith(b"cpu\n")
    assert log.read_text().count("-shared") == 1
    assert sorted(path.name for path in tmp_path.glob("cache/kernels/*/*") if path.name != "lock") == ["kernels.so"]


def test_without_a_compiler_auto_goes_on_and_a_named_backend_fails(small, tmp_path):
    env = {"IRIS_CACHE": str(tmp_path / "cache"), "CXX": "no-such-compiler"}
    done = spawn("-d", small, "-p", "a cat", "-s", 1, "--device", "cpu", "--json", **env)
    assert done.returncode == 0
    assert '"backend": "torch"' in done.stdout
    assert "install g++" in done.stderr
    done = spawn("-d", small, "-p", "a cat", "--backend", "cpu", **env)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)


def test_a_failed_build_keeps_its_log():
    broken = build.Extension("cpu", cpu.compiler, ("--no-such-flag",))
    with pytest.raises(IrisError, match=r"build\.log") as caught:
        build.load(broken, print)
    assert "no-such-flag" in Path(str(caught.value).split(" is in ")[1]).read_text()


def test_the_key_covers_sources_torch_and_target(monkeypatch, tmp_path):
    keys = [cuda.extension(90).key, cuda.extension(75).key]
    monkeypatch.setattr(torch, "__version__", "9.9")
    keys.append(cuda.extension(90).key)
    shutil.copytree(build.NATIVE.parent, tmp_path / "backends")
    (tmp_path / "backends/cuda/common.cuh").write_text("")
    monkeypatch.setattr(build, "NATIVE", tmp_path / "backends/native")
    assert len({*keys, cuda.extension(90).key}) == 4


@pytest.mark.slow
@pytest.mark.parametrize("arch", [75, 90])
def test_the_cuda_sources_compile_and_register(arch):
    require(cuda.nvcc)
    library = build.load(cuda.extension(arch), print)
    with pytest.raises(RuntimeError, match="on the GPU"):
        library.softmax(torch.zeros(1, 8), torch.zeros(1, 8), 1.0, 0)
