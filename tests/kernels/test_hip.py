"""The CUDA sources as HIP: compiled for AMD's GPUs, and run on the CPU in waves of 32 and 64 through standins/hip."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, environment, needs_gpu
from toolchains import require

from iris_cli import IrisError
from iris_cli.kernels import backends
from iris_cli.kernels.backends.cuda import routes
from iris_cli.kernels.backends.cuda.launch import Launcher
from iris_cli.kernels.backends.hip import backend as hip
from iris_cli.kernels.checks import selftest
from iris_cli.kernels.checks.cases import CASES

STANDINS, CPU = ROOT / "tests/support/standins", torch.device("cpu")
REAL_EXTENSION = hip.extension
REGISTER = """
import sys
from iris_cli.kernels.backends.hip.backend import ExtensionRoute, extension
ExtensionRoute(extension(sys.argv[1]), print).ops.function(0)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "lanes"), [("gfx90a", 64), ("gfx1100", 32)])
def test_every_kernel_compiles_and_registers(arch, lanes, tmp_path):
    libraries = Path(require(hip.hipcc)[0]).resolve().parents[1] / "lib"
    env = environment(IRIS_CACHE=str(tmp_path), LD_LIBRARY_PATH=str(libraries))
    done = subprocess.run([sys.executable, "-c", REGISTER, arch], env=env, capture_output=True, text=True)
    assert "HIP has no NVIDIA driver" in done.stderr, [log.read_text() for log in tmp_path.rglob("build.log")]
    (built,) = (path.read_bytes() for path in tmp_path.glob("kernels/*/kernels.so"))
    kernels = {kernel.name.split("<")[0] for kernel in hip.extension(arch).kernels}
    assert len(kernels) >= 12 and f"amdhsa--{arch}".encode() in built
    assert [name for name in kernels if not re.search(rf"\d{name}\w+\.kd".encode(), built)] == []  # its descriptor
    assert set(re.findall(rb"\.wavefront_size(.)", built)) == {bytes([lanes])}


def change(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def emulation(old="", new=""):
    real = REAL_EXTENSION("gfx90a")

    def translate(units, folder):
        units = real.translate(units, folder)
        change(folder / "common_hip.cuh", old, new)
        change(folder / "binding.cpp", "#include <torch", "#undef __HIPCC__\n#include <torch")
        change(folder / "table.h", "reinterpret_cast<const void*>(kernel)", "entry(kernel)")
        return [*(path.rename(path.with_suffix(".cpp")) for path in units), STANDINS / "lanes.cpp"]

    flags = ("-D__HIPCC__", f"-I{STANDINS}", "-fPIC", "-fvisibility=hidden")
    flags += (f"-DCHANGED={len(new)}",)  # for a key of its own
    return replace(real, compiler=lambda: ["c++"], flags=flags, translate=translate)


@pytest.fixture
def amd(monkeypatch, tmp_path):
    """The CPU plays an AMD GPU under a ROCm torch."""
    properties = SimpleNamespace(name="Radeon", gcnArchName="gfx90a:sramecc+:xnack-", multi_processor_count=3)
    monkeypatch.setattr(torch.version, "hip", "7.0.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(Launcher, "stream", lambda _: 0)
    monkeypatch.setenv("MIOPEN_FIND_MODE", "")  # so that it is put back afterwards
    monkeypatch.delenv("MIOPEN_FIND_MODE")
    monkeypatch.setattr(selftest, "cache_folder", lambda: tmp_path)
    return properties


@pytest.fixture
def emulated(amd, monkeypatch):
    monkeypatch.setattr(backends, "TUNED", {"hip": (hip.HipOps, "cpu")})
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", lambda _: False)
    monkeypatch.setattr(hip, "extension", lambda _: emulation())


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "lanes"), [("bf16", 64), ("f32", 64), ("f16", 32)])
def test_op_cases(emulated, dtype, lanes, monkeypatch):
    monkeypatch.setenv("IRIS_TEST_LANES", str(lanes))
    assert list(selftest.failures(hip.HipOps(CPU, backends.DTYPES[dtype], None, print))) == []


@pytest.mark.slow
def test_a_fault_on_64_lanes_alone_is_named_and_auto_goes_on_with_torch(emulated, monkeypatch):
    monkeypatch.setattr(hip, "extension", lambda _: emulation("reduce_lanes(v, kLanes,", "reduce_lanes(v, warpSize,"))
    monkeypatch.setattr(selftest, "CASES", [case for case in CASES if "norm" in case.name.split()[0].split("_")])
    monkeypatch.setenv("IRIS_TEST_LANES", "64")
    notices = []
    assert backends.open_backend("auto", "cpu", "bf16", notices.append).name == "torch"
    assert all(each in notices[-1] for each in ("torch backend", "layer_norm 37 3072", "iris doctor"))
    with pytest.raises(IrisError, match="layer_norm"):
        backends.open_backend("hip", None, "bf16", print)
    monkeypatch.setenv("IRIS_TEST_LANES", "32")
    assert backends.open_backend("auto", "cpu", "bf16", print).name == "hip"


@needs_gpu
@pytest.mark.skipif(not torch.version.cuda, reason="not an NVIDIA GPU")
def test_the_python_side_on_an_nvidia_gpu(monkeypatch):
    arch = routes.own_architecture(torch.device("cuda", 0))
    monkeypatch.setattr(hip, "extension", lambda _: routes.extension(arch, arch))
    assert list(selftest.failures(hip.HipOps(torch.device("cuda", 0), torch.bfloat16, None, print))) == []


@pytest.mark.parametrize(
    ("arch", "dtype"), [("gfx906", "f16"), ("gfx1030", "f16"), ("gfx90a", "bf16"), ("gfx1100", "bf16")]
)
@pytest.mark.skipif(sys.platform == "win32", reason="the hip kernels build only on Linux")
def test_without_hipcc_auto_goes_on_with_torch(amd, arch, dtype, monkeypatch):
    amd.gcnArchName, notices = f"{arch}:xnack-", []
    monkeypatch.setattr(backends, "find_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(hip.shutil, "which", lambda *_, **__: None)
    ops = backends.open_backend("auto", None, "auto", notices.append)
    assert (ops.name, backends.DTYPE_NAMES[ops.dtype]) == ("torch", dtype)
    assert os.environ["MIOPEN_FIND_MODE"] == "FAST"
    assert notices == [
        "using the slower torch backend: no hipcc for ROCm 7 was found; install that ROCm, or set ROCM_PATH"
    ]
    for backend, words in (("hip", "no hipcc"), ("cuda", "backend='hip'")):
        with pytest.raises(IrisError, match=words):
            backends.open_backend(backend, None, "auto", print)


@pytest.mark.skipif(bool(torch.version.hip), reason="torch is built for ROCm")
def test_another_torch_is_refused(iris):
    iris("-p", "a cat", "--backend", "hip").refused(1, "not built for ROCm")


@pytest.mark.skipif(sys.platform == "win32", reason="the hip kernels build only on Linux")
def test_hipcc_is_found_beside_python(amd, monkeypatch, tmp_path):
    (tmp_path / "hipcc").write_text("#!/bin/sh\necho HIP version: 7.0\n")
    (tmp_path / "hipcc").chmod(0o755)
    monkeypatch.setattr(hip.sysconfig, "get_path", lambda _: str(tmp_path))
    assert hip.hipcc() == [str(tmp_path / "hipcc")]
