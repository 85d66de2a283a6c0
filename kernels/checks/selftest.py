"""Run the op cases on a backend: for `iris doctor`, and before the first use of one that is unproven on hardware."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import torch

from iris_cli.cache import cache_folder
from iris_cli.errors import IrisError, first_line
from iris_cli.kernels.checks.cases import CASES
from iris_cli.kernels.contract import Ops

KERNELS = Path(__file__).parents[1]


def failures(ops: Ops) -> Iterator[str]:
    for case in CASES:
        try:
            failure = case.failure(ops)
        except Exception as error:  # torch and the drivers report what a device lacks in many ways
            failure = first_line(error)
        if failure:
            yield f"{case.name}: {failure}"


def require(ops: Ops, hardware: str, notify: Callable[[str], None]) -> None:
    """A pass is remembered until the sources, torch, the device, its driver or the precision change."""
    digest = hashlib.sha256(repr((torch.__version__, hardware, ops.dtype)).encode())
    for path in sorted(KERNELS.rglob("*")):
        if path.is_file() and path.suffix != ".pyc":
            digest.update(path.read_bytes())
    passed = cache_folder() / "checked" / f"{ops.name}_{digest.hexdigest()[:16]}"
    with suppress(OSError):
        if passed.exists():
            return
    notify(f"checking the {ops.name} kernels on this device; this takes some seconds, once")
    if failure := next(failures(ops), None):
        raise IrisError(f"the {ops.name} backend fails its check ({failure}); please report what `iris doctor` prints")
    with suppress(OSError):  # without a cache it is only checked again
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.write_text(f"{hardware}\n", "utf-8")
