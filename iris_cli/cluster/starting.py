"""Reach a Ray cluster, or start a private one for this machine's devices, and find the places for workers on it."""

import logging
import os
import re
import secrets
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch
from urllib.parse import urlsplit

import psutil

from iris_cli.errors import IrisError, UsageError, first_line
from iris_cli.events import Callback, Notice
from iris_cli.extras import require
from iris_cli.hub import assembly, repos
from iris_cli.model_settings import ModelSettings

if TYPE_CHECKING:
    from iris_cli.cluster.driver import Cluster

CONNECT_SECONDS = 10
RAY_PORT = 6379
TOKEN = secrets.token_hex()  # for all private clusters of this process, since Ray keeps the first that it reads
STORE_BYTES = 1 << 30  # for images on their way; left alone, Ray sets aside a third of the memory
Place = tuple[str | None, dict[str, Any]]  # a worker's device, or None for its machine's GPU, and what it asks Ray for
# Ray reads these when it is imported.
RAY_SETTINGS = {
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it prints a native stack dump on SIGTERM
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run` it would upload the working folder to every worker
}
# Ray has no public switch for either of these two. tests/cluster has a test that fails if a release changes them.
API_SERVER, PRINTING = "ray._private.node.Node.start_api_server", "ray._private.worker._worker_logs_enabled"
NOT_CUDA = re.compile(r"Intel-.*|Apple-.*|M\d(-\w+)?")  # Ray's names for the other makes that it counts as GPU


@contextmanager
def open_cluster(address: str | None, setup: ModelSettings, images: int, on_event: Callback) -> Iterator["Cluster"]:
    """On the cluster at that address, or else on the devices that the setup lists."""
    require("ray", "a list of devices" if address is None else "--ray")
    setup = setup.with_named_model()
    if address is None:
        choice = assembly.choose(setup)
        if choice.model and not choice.replaced:
            repos.locate(choice.model, on_event)  # a download from here shows its progress
    with private() if address is None else _joined(address):
        from iris_cli.cluster.driver import Cluster, start_actor
        from iris_cli.cluster.worker import Worker

        places = _listed(setup) if address is None else _found(setup)[:images]
        on_event(Notice("cluster", f"starting workers: {len(places)}" + ", as devices come free" * bool(address)))
        starters = [
            partial(start_actor, Worker, asks, replace(setup, device=name), Path.cwd(), "num_gpus" in asks)
            for name, asks in places
        ]
        yield Cluster(starters, len(starters) if address is None else 1, on_event, strict=setup.strict)


@contextmanager
def secluded() -> Iterator[None]:
    """A cluster started in here listens on loopback, needs a token, and contacts nothing. Import Ray only inside."""
    settings = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this is what keeps Ray on loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": TOKEN,
    }
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, RAY_SETTINGS | settings))
        try:  # Ray's API server asks the clouds' metadata addresses where it is, even with the dashboard off
            stack.enter_context(patch(API_SERVER))
        except (AttributeError, ImportError) as error:
            raise IrisError(
                f"Iris can't keep this release of Ray private ({first_line(error)}); pip install 'ray==2.61.*'"
            ) from error
        yield


@contextmanager
def private() -> Iterator[None]:
    # Ray is told of no GPU, so it hides none, and each worker takes the one that the user named.
    with secluded(), _connected("local", num_cpus=0, num_gpus=0, object_store_memory=STORE_BYTES):
        yield


@contextmanager
def _joined(address: str) -> Iterator[None]:
    """Ray retries each of these faults for minutes."""
    if (address := address.strip()).lower() == "auto":
        address = "auto"
    else:
        host, port = read_address(address)
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        try:
            socket.create_connection((host, port), CONNECT_SECONDS).close()
        except (OSError, UnicodeError) as error:
            raise IrisError(
                f"no answer from {address} ({first_line(error)}); run `ray start --head` there", "connection"
            ) from error
    if not any(process.info["name"] in ("raylet", "raylet.exe") for process in psutil.process_iter(["name"])):
        raise IrisError(
            "this machine isn't part of a Ray cluster; join it with `ray start --address HOST:PORT --num-cpus 0`"
        )
    with _connected(address):
        yield


def read_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.netloc == address and address.isprintable() and "@" not in address:
            return parts.hostname, parts.port or RAY_PORT
    except ValueError:
        pass
    raise UsageError(f"--ray must be auto or the head's HOST:PORT, as `ray start` prints it, not {address[:40]!r}")


@contextmanager
def _connected(address: str, **options: Any) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, RAY_SETTINGS))
        import ray

        # Whatever it is told, Ray reports deaths on standard output, which is for the images' lines alone.
        stack.enter_context(patch(PRINTING, False, create=True))
        take_sigterm = stack.enter_context(_ending_on_sigterm())
        stack.callback(ray.shutdown)
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL, **options)
        except Exception as error:  # it raises plain ones too
            raise IrisError(f"Ray doesn't start ({first_line(error)}); see its logs") from error
        take_sigterm()
        yield


@contextmanager
def _ending_on_sigterm() -> Iterator[Callable[[], object]]:
    """Yields the call that takes the signal back from Ray. It then unwinds as Ctrl-C does, and exits with 143."""
    if threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return
    before, received = signal.getsignal(signal.SIGTERM), []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:  # a second one mustn't cut the shutdown short
            raise KeyboardInterrupt

    try:
        yield partial(signal.signal, signal.SIGTERM, interrupt)
    finally:
        signal.signal(signal.SIGTERM, before)
        if received:
            raise SystemExit(128 + signal.SIGTERM)


def _listed(setup: ModelSettings) -> list[Place]:
    devices = [device.strip().lower() for device in (setup.device or "").split(",")]
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, (psutil.cpu_count(False) or 1) // len(devices)))
    return [(device, {"num_cpus": 0, "runtime_env": {"env_vars": {"OMP_NUM_THREADS": threads}}}) for device in devices]


def _found(setup: ModelSettings) -> list[Place]:
    """Every GPU, or with --device cpu every machine."""
    import ray

    machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    if "cpu" in (setup.device, setup.backend):
        cores = sorted((machine["CPU"] for machine in machines if machine.get("CPU")), reverse=True)
        if not cores:
            raise IrisError("the cluster offers no CPU; start a machine of it with `ray start --num-cpus N`")
        return [("cpu", {"num_cpus": count}) for count in cores]
    gpus = [_gpu_type(machine) for machine in machines for _ in range(int(machine.get("GPU", 0)))]
    only_cuda = setup.device == "cuda" or setup.backend in ("cuda", "hip")
    if not (usable := [kind for kind in gpus if not (only_cuda and NOT_CUDA.fullmatch(kind or ""))]):
        raise IrisError(f"the cluster has no GPU{' for CUDA or HIP' * bool(gpus)}; add one, or pass --device cpu")
    kinds = usable if usable != gpus else [None] * len(gpus)  # any worker may take any GPU, unless some won't do
    return [(setup.device, {"num_cpus": 0, "num_gpus": 1, "accelerator_type": kind}) for kind in kinds]


def _gpu_type(resources: dict[str, float]) -> str | None:
    return next((name.partition(":")[2] for name in resources if name.startswith("accelerator_type:")), None)
