"""`iris doctor`."""

import os
import platform

import click

from iris_cli import __version__
from iris_cli.cache import cache_folder
from iris_cli.errors import IrisError, first_line


@click.command()
def doctor() -> int:
    """Report devices and backends, and test each backend's ops."""
    import torch

    from iris_cli.kernels import backends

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

    print("\nbackends")
    return max([_self_test(backend) for backend in (*backends.TUNED, "torch")])


def _self_test(backend: str) -> int:
    """A backend that is merely unavailable is no failure."""
    from iris_cli.kernels import backends
    from iris_cli.kernels.cases import CASES

    try:
        ops = backends.open_backend(backend, None, "auto", lambda text: print(f"  {backend:<7} {text}", flush=True))
    except IrisError as error:
        print(f"  {backend:<7} unavailable: {error}")
        return 0
    failures = []
    for case in CASES:
        try:
            failure = case.failure(ops)
        except RuntimeError as error:
            failure = first_line(error)
        failures += [f"{case.name}: {failure}"] if failure else []
    where = f"on {ops.device} in {backends.DTYPE_NAMES[ops.dtype]}"
    print(f"  {backend:<7} {len(CASES) - len(failures)} of {len(CASES)} op cases pass {where}", flush=True)
    for failure in failures:
        print(f"          FAILED {failure}")
    if failures:
        print("          don't use this backend here, and please report this output")
    return int(bool(failures))
