"""Both routes to the CUDA kernels, as far as they go without a GPU: compiling, caching and each card's limits."""

import ctypes
import itertools
import re
import shutil
import struct
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from toolchains import require

from iris_cli import IrisError
from iris_cli.kernels.backends.cuda import nvrtc, routes, sources
from iris_cli.kernels.backends.cuda.cuda_library import CudaLibrary, all_kernels, usual_kernels
from iris_cli.kernels.backends.cuda.extension import ExtensionRoute
from iris_cli.kernels.backends.cuda.launch import Kernel
from iris_cli.kernels.backends.cuda.matmul_library import FP8, INT8, usual_8bit_kernels
from iris_cli.kernels.backends.cuda.matmuls import MatmulOps, _narrow_bias
from iris_cli.kernels.backends.native.check import BF16, FLOATS
from iris_cli.kernels.backends.native.library import ACTIVATION_NUMBERS
from iris_cli.kernels.contract import F32, Weight
from iris_cli.kernels.quant.formats import FORMATS
from iris_cli.kernels.runtime import cuda_driver
from iris_cli.kernels.weights import Lora, Patch

GPU, SMALL = torch.device("cuda", 0), Kernel.of("elementwise", "activate", F32, 1, 0)
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}  # for a block, by CUDA's programming guide
REGISTERS = 64 << 10  # for a block, on all of them


class Recorder(CudaLibrary):
    """It keeps the launches, and the first word of each argument at each start."""

    processors = 132

    def __init__(self, device="meta", arch=90):
        super().__init__(SimpleNamespace(name="", expect=lambda _: None), torch.device(device), arch)
        self.launches, self.starts = [], []

    def stream(self):
        return 0

    def prepare(self, launch, packed):
        self.launches.append(launch)
        return lambda: self.starts.append([ctypes.string_at(pointer, 8) for pointer in packed.pointers])


@pytest.fixture(autouse=True)
def no_driver(monkeypatch):
    monkeypatch.setattr(cuda_driver, "tile_map", lambda *numbers: struct.pack("6Q80x", *numbers))


def widest_launches(arch):
    """Every kernel, at twice the width of the widest network."""
    library, cols = Recorder(arch=arch), 8192

    def new(rows, cols, dtype=F32):
        return torch.empty(rows, cols, dtype=dtype, device="meta")

    for width in (cols, cols - 4):  # aligned for packs of 8, and not
        x, row, scales = new(64, width), new(1, width), new(64, 1)
        for dtype in FLOATS:
            y, stats, head = new(64, width, dtype), new(4, 3), new(1, width // 2)
            for other in FLOATS:
                library.combine(y, None, new(64, width, other), None, None, 1.0)
            for halves in (False, True):
                library.head_norm_rope(y, head, head, head, 1, 0.0, halves)
            for function in ACTIVATION_NUMBERS:
                library.activate(y, y, None, function)
            library.normalize(y, y, None, row, True)
            library.upsample(y, new(25, 4 * width, dtype), None, None, 4, 1)
            library.rescale(y, new(64, width, BF16), scales, row)
            library.norm(y, x, None, None, None, 0.0, None, None, None, 0.0, True)
            library.softmax(y, x, 1.0)
            library.group_stats(stats, y, None, new(2, 2 * width))
            library.group_norm(y, y, stats, row, row, 0.0, True)
    for dtype in FLOATS:
        for name, form in FORMATS.items():
            runs = new(64, cols // 16, torch.uint8) if name == "nvfp4" else None
            data = new(64, cols // form.values * form.size, torch.uint8)
            library.dequantize(new(64, cols, dtype), data, None, runs, name)
    library.normals(new(64, 8), 1, 8, 8, 8)
    for dtype in FLOATS:
        for function in (None, "silu"):
            library.quantize(new(64, 4 * cols, INT8), scales, 256, None, new(64, 4 * cols, dtype), None, function)
        absent = (None, None, None, 0.0, None, None, None, 0.0)
        library.quantized_norm(new(64, cols, INT8), scales, 256, new(64, cols), *absent, True, dtype)
    for outputs, epilogue in itertools.product((32, 384, 1792, 3072, 9216), ("plain", "gelu_tanh", "swiglu")):
        out, sums = new(4608, outputs, BF16), 2 * outputs if epilogue == "swiglu" else outputs
        for dtype in (INT8, FP8, BF16):
            by_token, by_row = (None if dtype == BF16 else new(count, 1) for count in (4608, sums))
            operands = new(4608, cols, dtype), by_token, new(sums, cols, dtype), by_row, None, None, None, epilogue
            if dtype == INT8:
                library.int8_matmul(out, *operands)
            if arch == 90:
                library.hopper_matmul(out, None, *operands)
    for dtype in (BF16, torch.float16):
        library.int8_attention(*[new(512, cols, dtype)] * 4, 128)
    if arch == 90:
        x = new(512, cols, BF16)
        for causal in (False, True):
            library.hopper_attention(x, x, x, x, causal)
    return library.launches


@pytest.mark.parametrize("arch", [75, 86, 90])
def test_the_table_has_every_kernel_that_is_launched_and_no_other(arch):
    assert {launch.kernel for launch in widest_launches(arch)} == set(all_kernels(arch))
    for dtype in FLOATS:
        assert {*usual_kernels(arch, dtype), *usual_8bit_kernels(arch, dtype, "int8")} < set(all_kernels(arch))


@pytest.mark.parametrize(
    ("arch", "dtype", "kind", "wanted"),
    [
        (75, torch.float16, "int8", "norm int8_matmul int8_matmul quantize int8_matmul int8_matmul"),
        (86, BF16, "int8", "norm int8_matmul int8_matmul quantize int8_matmul int8_matmul"),
        (90, BF16, "int8", "norm matmul matmul quantize matmul matmul"),
        (90, BF16, "fp8", "norm matmul matmul quantize matmul matmul"),
        (90, BF16, None, "norm matmul matmul matmul matmul"),
    ],
)
def test_an_mlp_under_loras_takes_no_pass_of_its_own_for_them(monkeypatch, arch, dtype, kind, wanted):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=132))
    ops = MatmulOps(torch.device("cpu"), dtype, kind, Recorder("cpu", arch))
    ops.arch = arch

    def layer(rows, cols):
        weight = ops.place(Weight((torch.zeros(rows, cols),), torch.zeros(rows)), lossy=True)
        loras = tuple(Lora(torch.zeros(rows // 2, 4), torch.zeros(4, cols), start=start) for start in (0, rows // 2))
        return weight.patched(ops.place_patch(Patch(loras), weight))

    first, second = layer(1024, 256), layer(256, 512)
    ops.library.launches.clear()
    h = ops.norm(torch.zeros(9, 256), ops.operand(9, 256, first), 0.0, center=True)
    ops.linear(ops.gated_linear(h, first, ops.operand(9, 512, second)), second)
    assert " ".join(re.search(r"(\w+)_kernel", each.kernel.name)[1] for each in ops.library.launches) == wanted


@pytest.mark.slow
@pytest.mark.parametrize("arch", SHARED_KIB)
def test_every_kernel_compiles_and_fits_the_card(arch):
    require(nvrtc.find)
    launches, kernels = widest_launches(arch), all_kernels(arch)
    with ThreadPoolExecutor(2) as pool:
        compiled = dict(zip(kernels, pool.map(nvrtc.Compiler(arch, arch).compile, kernels), strict=True))
    for launch in launches:
        _, code, log = compiled[launch.kernel]
        assert code.startswith(b"\x7fELF") and f"sm_{arch}" in log
        registers = -(-int(re.search(r"Used (\d+) registers", log)[1]) // 8) * 8  # they are given out in eights
        declared = sum(map(int, re.findall(r"(\d+) bytes smem", log)))
        assert registers * launch.block[0] * launch.block[1] <= REGISTERS, launch.kernel
        assert declared + launch.shared <= SHARED_KIB[arch] << 10, launch.kernel
        assert " 0 bytes spill stores" in log, launch.kernel


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has only the NVRTC route")
@pytest.mark.parametrize("arch", [75, 90])
def test_the_extension_compiles_and_registers(arch):
    require(routes.nvcc)
    extension = routes.extension(arch, arch)
    with pytest.raises(RuntimeError, match="no such kernel"):
        ExtensionRoute(extension, print).ops.function(len(extension.kernels))


@pytest.mark.parametrize(
    ("arch", "gpu", "target"),
    [(75, 75, "sm_75"), (90, 90, "sm_90a"), (86, 90, "compute_86"), (129, 129, "sm_121"), (990, 990, "compute_89")],
)
def test_the_target_is_one_that_nvrtc_knows_and_the_card_runs(arch, gpu, target):
    require(nvrtc.find)
    assert nvrtc.Compiler(arch, gpu).target() == target


def test_the_keys_cover_sources_torch_and_target(monkeypatch, tmp_path):
    require(nvrtc.find)

    def keys(arch=90):
        return [nvrtc.Compiler(arch, 90).key, routes.extension(arch, 90).key]

    found = keys() + keys(75)
    monkeypatch.setattr(torch, "__version__", "9.9")
    found += keys()
    shutil.copytree(sources.FOLDER.parent, tmp_path / "backends")
    (tmp_path / "backends/native/view.h").write_text("")
    monkeypatch.setattr(sources, "FOLDER", tmp_path / "backends/cuda")
    assert len({*found, *keys()}) == 8


@pytest.fixture
def compiler(monkeypatch, tmp_path):
    require(nvrtc.find)
    monkeypatch.setenv("IRIS_CACHE", str(tmp_path / "cache"))
    return nvrtc.Compiler(86, 86)


def compiled_ahead(compiler):
    kernels, notices = nvrtc.KernelCache(compiler), []
    kernels.compile_ahead([SMALL], notices.append)
    return kernels.get(SMALL), notices


def test_a_kernel_is_compiled_once_and_again_if_its_file_is_damaged(compiler, tmp_path):
    first, notices = compiled_ahead(compiler)
    assert b"activate" in first.symbol and len(notices) == 1
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(nvrtc.Compiler, "compile")
        assert compiled_ahead(compiler) == (first._replace(log=""), [])
    (file,) = tmp_path.glob("cache/kernels/*/*")
    for damaged in (b"", file.read_bytes()[:-9]):
        file.write_bytes(damaged)
        again = compiled_ahead(compiler)[0]  # NVRTC puts a hash into its private symbols that may differ each time
        assert (again.symbol, len(again.code)) == (first.symbol, len(first.code))
        assert file.read_bytes().endswith(again.code)


def test_without_a_writable_cache_the_kernels_still_compile(compiler, tmp_path):
    (tmp_path / "cache").write_text("")
    compiled, (notice,) = compiled_ahead(compiler)
    assert compiled.code and "IRIS_CACHE" in notice


def test_a_fault_in_a_kernel_is_one_line(compiler):
    compiler.files["common.cuh"] += b"nonsense"
    with pytest.raises(IrisError, match=r"^NVRTC can't compile activate.*error.*backend='torch'"):
        compiler.compile(SMALL)


def test_a_call_is_described_once_and_checked_again_when_anything_changes():
    library, x = Recorder("cpu"), torch.zeros(8, 16)
    for _ in range(3):
        library.combine(x, None, x, None, None, 1.0)
    assert (len(library.launches), len(library.starts)) == (1, 3)
    for view, alpha in (
        (x, 2.0),
        (x.flatten()[1:].as_strided((7, 16), (16, 1)), 1.0),
        (x[:4], 1.0),
        (x[::2], 1.0),
        (x.view(BF16)[:, :16], 1.0),
    ):
        library.combine(view, None, view, None, None, alpha)
    assert len(library.launches) == 6
    with pytest.raises(RuntimeError, match="another shape"):
        library.combine(x, None, x[:4], None, None, 1.0)
    with pytest.raises(RuntimeError, match="the GPU's tensors"):
        Recorder().combine(x, None, x, None, None, 1.0)


def test_a_later_call_brings_its_own_addresses():
    def words(*addresses):
        return [struct.pack("Q", each) for each in addresses]

    library, (a, b, c, d) = Recorder("cpu"), torch.zeros(4, 512, 264, dtype=BF16)
    library.activate(a, a, None, "silu")
    library.activate(b, c, None, "silu")
    assert library.starts[1] == words(b.data_ptr(), c.data_ptr(), 0)
    library.hopper_matmul(a, a[:, :8], a, None, a, *[None] * 4, "swiglu")
    library.hopper_matmul(d, c[:, :8], b, None, a, *[None] * 4, "swiglu")
    assert library.starts[3][:6] == words(b.data_ptr(), a.data_ptr(), 0, 0, d[:, 8:].data_ptr(), c.data_ptr())
    assert len(library.launches) == 2


@pytest.mark.parametrize(("name", "value"), [("IRIS_CUDA_ARCH", "61"), ("IRIS_CUDA_ROUTE", "zig")])
def test_a_wrong_switch_is_refused(monkeypatch, name, value):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    monkeypatch.setenv(name, value)
    with pytest.raises(IrisError, match=name):
        routes.open_route(GPU, BF16, print)


def test_the_extension_is_taken_only_where_nvrtc_is_missing(compiler, monkeypatch):
    def missing():
        raise IrisError("no NVRTC")

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    monkeypatch.setattr(routes, "usual_kernels", lambda *_: [])
    monkeypatch.setattr(routes, "ExtensionRoute", lambda extension, _: extension)
    monkeypatch.delenv("IRIS_CUDA_ROUTE", raising=False)
    assert routes.open_route(GPU, BF16, print).name == "nvrtc"
    monkeypatch.setattr(nvrtc, "find", missing)
    assert routes.open_route(GPU, BF16, print).name == "nvcc"
    monkeypatch.setenv("IRIS_CUDA_ROUTE", "nvrtc")
    with pytest.raises(IrisError, match="no NVRTC"):
        routes.open_route(GPU, BF16, print)


def test_a_bias_is_cast_once_for_cublas_and_its_copy_goes_with_it():
    bias = torch.randn(1, 8)
    assert _narrow_bias(bias, BF16) is _narrow_bias(bias, BF16)
    for dtype in FLOATS:
        assert torch.equal(_narrow_bias(bias, dtype), bias[0].to(dtype))
    copy = weakref.ref(_narrow_bias(bias, BF16))
    del bias
    assert copy() is None
