"""`iris doctor`."""

import platform
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from iris_cli import __version__
from iris_cli.cache import cache_folder
from iris_cli.errors import IrisError
from iris_cli.text import printable

if TYPE_CHECKING:
    from iris_cli.kernels.contract import Ops


@click.command()
@click.option("--benchmark", is_flag=True, help="Time the kernels beside torch's instead, in under a minute.")
def doctor(benchmark: bool) -> int:
    """Report devices and backends, and test each backend's ops."""
    import torch

    from iris_cli.kernels import backends
    from iris_cli.kernels.backends.vulkan import adapters
    from iris_cli.kernels.runtime import host_memory
    from iris_cli.server import keep_warm

    print(f"iris {__version__}, torch {torch.__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(f"kernel cache: {cache_folder()}")
    print(f"kept warm: {printable(keep_warm.status() or 'nothing')}\n\ndevices")
    memory = _free_of(*host_memory.available_and_total())
    name, vectors = torch.cpu.get_capabilities().get("cpu_name", ""), torch.backends.cpu.get_cpu_capability()
    print(f"  cpu     {name}, {torch.get_num_threads()} threads, {vectors}, {memory}")
    for index in range(torch.cuda.device_count()):
        print(f"  cuda:{index}  {torch.cuda.get_device_name(index)}, {_free_of(*torch.cuda.mem_get_info(index))}")
    if torch.backends.mps.is_available():
        print("  mps     Apple GPU")
    with suppress(IrisError):  # the backend's own line gives the remedy
        for index, adapter in enumerate(adapters.adapters()):
            print(f"  vulkan:{index}  {adapters.describe(adapter)}{'' if adapters.is_gpu(adapter) else ' (no GPU)'}")

    if benchmark:
        return _benchmark()
    print("\nbackends")
    return max([_self_test(backend) for backend in (*backends.TUNED, "torch")])


def _free_of(free: int, total: int) -> str:
    return f"{free / 2**30:.1f} of {total / 2**30:.1f} GiB free"


def _where(ops: "Ops") -> str:
    from iris_cli.kernels.backends import DTYPE_NAMES

    return f"on {ops.device} in {DTYPE_NAMES[ops.dtype]}{f', built by {ops.route}' if ops.route else ''}"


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
    say(f"{len(CASES) - len(failures)} of {len(CASES)} op cases pass {_where(ops)}")
    for failure in failures:
        print(f"          FAILED {failure}")
    if failures:
        print("          don't use this backend here, and please report this output")
    return int(bool(failures))


def _benchmark() -> int:
    """Its table is in Markdown, for a report."""
    from iris_cli.kernels.backends import open_backend
    from iris_cli.kernels.checks import timing

    def say(text: str) -> None:
        print(f"  {text}", flush=True)

    def row(name: str, shape: str, *figures: str) -> None:
        print(f"| {name:<15} | {shape:<15} |", *(f"{figure:>10} |" for figure in figures), flush=True)

    print("\nbenchmark")
    backends = [own := open_backend("auto", None, "auto", say)]
    if own.name != "torch":
        backends.append(open_backend("torch", "cpu" if own.name == "vulkan" else str(own.device), "auto", say))
    for ops in backends:
        say(f"{ops.name:<7} {_where(ops)}")
    benchmark = timing.Benchmark(backends)
    say(f"klein 4B's ops, sized for {benchmark.side}x{benchmark.side} pixels\n")

    columns = [f"{ops.name}, ms" for ops in backends] + ["speed-up"] * (len(backends) - 1)
    row("op", "shape", *columns)
    row("-" * 15, "-" * 15, *["-" * 9 + ":"] * len(columns))
    failures = []
    for op, seconds, failure in benchmark.timings():
        figures = [f"{1000 * each:.3f}" for each in seconds] + [f"{each / seconds[0]:.2f}" for each in seconds[1:]]
        row(op.name, op.shape, *(figures or ["-"] * len(columns)))
        failures += [f"{op.name} was not timed: {failure}"] if failure else []
    if failures:
        print("", *failures, sep="\n")
    return int(bool(failures))
