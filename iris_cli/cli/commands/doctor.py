"""`iris doctor`."""

import os
import platform
from contextlib import suppress

import click

from iris_cli import __version__
from iris_cli.cache import cache_folder
from iris_cli.errors import IrisError


@click.command()
def doctor() -> int:
    """Report devices and backends, and test each backend's ops."""
    import torch

    from iris_cli.kernels import backends
    from iris_cli.kernels.backends.vulkan import adapters

    print(f"iris {__version__}, torch {torch.__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(f"kernel cache: {cache_folder()}\n\ndevices")
    memory = (
        f", {os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') / 2**30:.1f} GiB" if os.name == "posix" else ""
    )
    name, vectors = torch.cpu.get_capabilities().get("cpu_name", ""), torch.backends.cpu.get_cpu_capability()
    print(f"  cpu     {name}, {torch.get_num_threads()} threads, {vectors}{memory}")
    for index in range(torch.cuda.device_count()):
        free, total = torch.cuda.mem_get_info(index)
        print(
            f"  cuda:{index}  {torch.cuda.get_device_name(index)}, {free / 2**30:.1f} of {total / 2**30:.1f} GiB free"
        )
    if torch.backends.mps.is_available():
        print("  mps     Apple GPU")
    with suppress(IrisError):  # the backend's own line gives the remedy
        for index, adapter in enumerate(adapters.adapters()):
            print(f"  vulkan:{index}  {adapters.describe(adapter)}{'' if adapters.is_gpu(adapter) else ' (no GPU)'}")

    print("\nbackends")
    return max([_self_test(backend) for backend in (*backends.TUNED, "torch")])


def _self_test(backend: str) -> int:
    """A backend that is merely unavailable is no failure."""
    from iris_cli.kernels import backends
    from iris_cli.kernels.backends.vulkan import adapters
    from iris_cli.kernels.checks import selftest
    from iris_cli.kernels.checks.cases import CASES

    def say(text: str) -> None:
        print(f"  {backend:<7} {text}", flush=True)

    try:
        ops = backends.open_backend(backend, None, "auto", say, check=False)
    except IrisError as error:
        say(f"unavailable: {error}")
        return 0
    if backend == "vulkan" and not adapters.has_gpu():
        say("not tested: its only device is a software one, slower than the cpu backend")
        return 0
    failures = list(selftest.failures(ops))
    where = f"on {ops.device} in {backends.DTYPE_NAMES[ops.dtype]}"
    say(f"{len(CASES) - len(failures)} of {len(CASES)} op cases pass {where}")
    for failure in failures:
        print(f"          FAILED {failure}")
    if failures:
        print("          don't use this backend here, and please report this output")
    return int(bool(failures))
