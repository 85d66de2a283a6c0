"""The choice among torch's attention kernels, on builds that lack some."""

from contextlib import contextmanager

import pytest
import torch

from iris_cli.kernels.backends import attention

Q, K, V = torch.randn(3, 20, 32, generator=torch.Generator().manual_seed(0))
ORDER = "flash", "cudnn", "efficient"


@pytest.fixture
def build(monkeypatch):
    def make(offered, error=None, failing=()):
        tried = []

        @contextmanager
        def sdpa_kernel(kernel):
            tried.append(name := next(name for name, each in attention.GPU_KERNELS.items() if each == kernel))
            if name in failing:
                raise error
            yield

        for name in ORDER:
            monkeypatch.setattr(torch.backends.cuda, f"can_use_{name}_attention", lambda _, name=name: name in offered)
        monkeypatch.setattr(attention, "sdpa_kernel", sdpa_kernel)
        monkeypatch.setattr(attention, "_failed", set())
        return tried

    return make


@pytest.mark.parametrize(
    ("offered", "failing", "expected"),
    [
        (ORDER, (), ["flash", "flash"]),
        (ORDER[1:], (), ["cudnn", "cudnn"]),
        (ORDER[1:], ("cudnn",), ["cudnn", "efficient", "efficient"]),
        ((), (), []),
    ],
)
def test_the_first_kernel_that_runs_is_taken(build, offered, failing, expected):
    tried = build(offered, RuntimeError("no kernel image is available"), failing)
    for _ in range(2):
        got = attention.first_available(ORDER, Q, K, V, 2, False)
        torch.testing.assert_close(got, attention.by_torch(Q, K, V, 2, False))
    assert tried == expected


def test_running_out_of_memory_changes_no_choice(build):
    tried = build(ORDER, torch.OutOfMemoryError(), ORDER)
    for _ in range(2):
        with pytest.raises(torch.OutOfMemoryError):
            attention.first_available(ORDER, Q, K, V, 2, False)
    assert tried == ["flash", "flash"]
