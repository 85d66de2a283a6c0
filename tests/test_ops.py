import pytest
import torch
from helpers import BACKENDS, needs_gpu

from iris_cli.kernels.backends import DTYPES, open_backend
from iris_cli.kernels.cases import CASES, FULL_SIZE
from iris_cli.kernels.reference import TorchOps


@pytest.fixture(scope="module", params=DTYPES)
def dtype(request):
    return request.param


@pytest.fixture(scope="module", params=BACKENDS)
def ops(request, dtype):
    return open_backend(request.param, None, dtype, print)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(ops, case):
    assert case.failure(ops) is None


@needs_gpu
@pytest.mark.parametrize("case", FULL_SIZE, ids=lambda case: case.name)
def test_full_size_case(case):
    assert case.failure(open_backend("cuda", None, "bf16", print)) is None


def test_nan_survives_every_rounding(ops):
    with ops.active():
        x = ops.upload(torch.tensor([[0x7FFFFFFF] * 8], dtype=torch.int32).view(torch.float32), torch.float32)
        y = ops.copy(x, ops.empty(1, 8))
        assert ops.swiglu(y, None, y).isnan().all()
        with pytest.raises(FloatingPointError):
            ops.pixels(y.view(1, 1, 8))


class Overruns(TorchOps):
    def copy(self, x, out):
        out.as_strided((1,), (1,), out.storage_offset() + out.shape[1]).zero_()
        return super().copy(x, out)


class SkipsARow(TorchOps):
    def copy(self, x, out):
        out[1:] = x[1:]
        return out


@pytest.mark.parametrize(("faulty", "words"), [(Overruns, "outside"), (SkipsARow, "error nan")])
def test_the_cases_catch_faults(faulty, words):
    case = next(case for case in CASES if case.name.startswith("cast"))
    assert words in case.failure(faulty(torch.device("cpu"), torch.float32))


def test_the_extension_refuses_mismatched_arguments():
    ops = open_backend("cpu", None, "f32", print)
    with pytest.raises(RuntimeError, match="wrong shape or type"):
        ops.swiglu(torch.zeros(4, 8), torch.zeros(4, 16), torch.zeros(4, 8))
