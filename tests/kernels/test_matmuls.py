"""Our own CUDA matmuls and quantisers against exact arithmetic, at the shapes where their tiles and waves end."""

import pytest
import torch
import torch.nn.functional as F
from helpers import needs_gpu

from iris_cli.kernels.backends import open_backend
from iris_cli.kernels.checks import formulas
from iris_cli.kernels.checks.bench import TOLERANCE, Case
from iris_cli.kernels.checks.cases import QUANTIZED
from iris_cli.kernels.quant.quantize import quantize_rows

pytestmark = needs_gpu
HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
SHAPES = [(1, 16, 200), (130, 272, 40), (257, 2304, 520), (1100, 1104, 3080), (2433, 256, 2056), (4608, 512, 3072)]
SHAPES += [(440, 1296, 3064)]  # on Hopper, in the middling tile


def random(*shape):
    return torch.randn(shape, generator=torch.Generator("cuda").manual_seed(sum(shape)), device="cuda")


def opened(monkeypatch, arch="", dtype="bf16", kind=None):
    monkeypatch.setenv("IRIS_CUDA_ARCH", arch)
    return open_backend("cuda", None, dtype, print, kind)


def layer(kind, dtype, rows, inner, cols, epilogue, extras):
    """A matmul's arguments after `out`, and its result."""
    sums, operands, values = 2 * cols if epilogue == "swiglu" else cols, [], []
    for matrix in (random(rows, inner) * (1 + random(rows, 1).abs()), random(sums, inner + 1)[:, 1:] / inner**0.5):
        scaled = quantize_rows(matrix, kind, 0) if kind else None
        operands += [scaled.data.contiguous(), scaled.scales] if kind else [matrix.to(dtype).contiguous(), None]
        values.append(scaled.data.double() * scaled.scales if kind else matrix.to(dtype).double())
    want, bias, hidden, up = values[0] @ values[1].T, None, None, None
    if extras:
        rank = 32 * (1 + rows % 3)  # half a tile, a whole one, and both
        bias, hidden, up = random(1, sums), random(rows, rank).to(dtype), (random(sums, rank) / 9).to(dtype)
        want += bias + hidden.double() @ up.double().T
    if epilogue == "swiglu":
        want = F.silu(want[:, :cols]) * want[:, cols:]
    elif epilogue == "gelu_tanh":
        want = F.gelu(want, approximate="tanh")
    return (*operands, bias, hidden, up, epilogue), want


def check(buffer, want):
    """Every value, since a fault in one tile of many hardly moves a norm."""
    assert buffer[0].isnan().all() and buffer[-1].isnan().all() and buffer[:, -8:].isnan().all()
    bound = 0.02 * want.abs() + 0.02 * want.abs().amax(1, keepdim=True).clamp(min=1)
    assert ((buffer[1:-1, :-8] - want).abs() < bound).all()
    assert (buffer[1:-1, :-8] - want).norm() < TOLERANCE[torch.bfloat16] * want.norm()


@pytest.mark.parametrize(("epilogue", "extras"), [("plain", False), ("swiglu", True), ("gelu_tanh", True)])
@pytest.mark.parametrize(("rows", "inner", "cols"), SHAPES)
@pytest.mark.parametrize(("arch", "dtype"), [("75", torch.float16), ("86", torch.bfloat16)])
def test_the_int8_kernel(monkeypatch, arch, dtype, rows, inner, cols, epilogue, extras):
    arguments, want = layer("int8", dtype, rows, inner, cols, epilogue, extras)
    buffer = torch.full((rows + 2, cols + 8), torch.nan, dtype=dtype if extras else torch.float32, device="cuda")
    opened(monkeypatch, arch).library.int8_matmul(buffer[1:-1, :-8], *arguments)
    check(buffer, want)


@pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")
@pytest.mark.parametrize(("epilogue", "extras"), [("plain", False), ("swiglu", True), ("gelu_tanh", True)])
@pytest.mark.parametrize(("rows", "inner", "cols"), SHAPES)
@pytest.mark.parametrize("kind", [None, "int8", "fp8"])
def test_the_hopper_kernel(monkeypatch, kind, rows, inner, cols, epilogue, extras):
    arguments, want = layer(kind, torch.bfloat16, rows, inner, cols, epilogue, extras)
    lead = random(rows, 24).bfloat16()
    buffer = torch.full((rows + 2, 24 + cols + 8), torch.nan, dtype=torch.bfloat16, device="cuda")
    opened(monkeypatch).library.hopper_matmul(buffer[1:-1, :-8], lead, *arguments)
    assert torch.equal(buffer[1:-1, :24], lead)
    check(buffer[:, 24:], want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("cols", "rotation"), [(16, 0), (48, 16), (1088, 64), (3072, 256), (32768, 256), (3072, 0)])
def test_the_quantiser_rounds_as_the_files_are_rounded(monkeypatch, dtype, cols, rotation):
    x = random(5, cols).to(dtype)
    got, want = opened(monkeypatch)._quantized(x, "int8", rotation), quantize_rows(x.cpu(), "int8", rotation)
    torch.testing.assert_close(got.scales.cpu(), want.scales, rtol=1e-5, atol=0)
    apart = (got.data.cpu().int() - want.data.int()).abs()
    assert apart.max() <= 1 and apart.sum() <= 1 + apart.numel() // 200  # only ties may fall the other way


@pytest.mark.parametrize(
    ("arch", "dtype", "kind"),
    [
        ("", "bf16", "int8"),
        ("75", "f16", "int8"),
        ("86", "bf16", "int8"),
        ("86", "f32", "int8"),
        pytest.param("89", "bf16", "fp8", marks=pytest.mark.skipif(not HOPPER, reason="needs FP8")),
    ],
)
def test_quantized_cases_on_each_path(monkeypatch, arch, dtype, kind):
    ops = opened(monkeypatch, arch, dtype, kind)
    assert {case.name: failure for case in QUANTIZED if (failure := case.failure(ops))} == {}


@pytest.mark.parametrize("gated", [True, False])
def test_loras_in_the_epilogue_in_bf16(monkeypatch, gated):
    case = Case("", lambda bench: formulas.adapted_mlp(bench, 70, 256, 320, gated), 3 * TOLERANCE[torch.bfloat16])
    assert case.failure(opened(monkeypatch)) is None
