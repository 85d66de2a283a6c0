"""Batches shared out over Ray, on clusters that these tests start on loopback."""

import inspect
import os
import signal
import socket
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from functools import partial
from ipaddress import ip_address
from itertools import count, islice
from pathlib import Path
from unittest.mock import patch

import foreign
import psutil
import pytest
from checkpoints import factors, kohya_names
from helpers import IRIS, environment, photo, spawn
from hypothesis import given
from hypothesis import strategies as st

from iris_cli import IrisError, Request, __version__, extras
from iris_cli.cluster import starting
from iris_cli.cluster.starting import private, read_address, secluded
from iris_cli.images.formats import read_record
from iris_cli.jobs.executor import Job, looking_ahead
from iris_cli.model_settings import ModelSettings

EXACT = ("--backend", "cpu", "--dtype", "f32", "-s", 1)


@pytest.fixture(autouse=True)
def ray_keeps_its_files_apart():
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,  # short, for the paths of its sockets
        patch.dict(os.environ, environment(RAY_TMPDIR=folder)),
    ):
        yield


@contextmanager
def machines(number):
    """A head with nothing to offer, and that many machines of one CPU."""
    with secluded():
        from ray.cluster_utils import Cluster

        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0}, shutdown_at_exit=False)
        try:
            for _ in range(number):
                cluster.add_node()
            yield cluster
        finally:
            cluster.shutdown()


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*.*")}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--ray", ""], "HOST:PORT"),
        (["--ray", "ray://127.0.0.1:10001"], "HOST:PORT"),
        (["--ray", "auto", "--device", "cuda:0"], "--device cuda or cpu"),
        (["--device", "cpu,"], "empty entry"),
        (["--device", "cpu,cpu", "--show-steps"], "use --show"),
        (["--device", "cpu,cpu", "--server", "127.0.0.1:1"], "keep one"),
    ],
)
def test_wrong_flags(iris, flags, words):
    iris("-p", "a cat", *flags).refused(2, words)


def test_what_is_refused_before_ray_starts(iris, monkeypatch):
    iris("-p", "a cat", "--device", "cpu,cpu", "-d", "./gone").refused(1, "gone")
    with socket.socket() as head:
        head.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{head.getsockname()[1]}"
        iris("-p", "a cat", "--ray", address).refused(1, "no answer", "ray start --head")
        head.listen()
        monkeypatch.setattr(psutil, "process_iter", lambda _: [])
        iris("-p", "a cat", "--ray", address).refused(1, "ray start --address")
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    iris("-p", "a cat", "--device", "cpu,cpu").refused(1, "pip install", ".[ray]")


@given(st.text() | st.lists(st.sampled_from(["head", "::1", *"[]:/@#?1 \n", "6379", "99999"]), max_size=5).map("".join))
def test_any_address_is_read_or_refused(text):
    try:
        host, port = read_address(text)
    except IrisError as error:
        assert "HOST:PORT" in str(error)
    else:
        assert host.lower() in text.lower()
        assert 0 < port < 65536


def test_addresses():
    assert [read_address(text) for text in ("Head:1", "head", "[::1]:2")] == [("head", 1), ("head", 6379), ("::1", 2)]


def test_rays_internals_are_as_iris_takes_them(capsys):
    with secluded():
        from ray._private import node, ray_constants, worker

        assert "self.start_api_server(" in inspect.getsource(node.Node.start_head_processes)
        assert inspect.getsource(node).count("services.start_api_server(") == 1
        assert all(f'"{name}"' in inspect.getsource(ray_constants) for name in starting.RAY_SETTINGS)
        assert "print_to_stdstream(" in inspect.getsource(worker.listen_error_messages)
        for enabled in (True, False):
            with patch(starting.PRINTING, enabled):
                worker.print_to_stdstream({"lines": ["a death"], "pid": "raylet", "is_err": False}, False)
            assert ("a death" in capsys.readouterr().out) == enabled


def test_gpus_of_other_makes(monkeypatch):
    def places(kinds, **flags):
        nodes = [{"Alive": True, "Resources": {"GPU": 1, f"accelerator_type:{kind}": 1}} for kind in kinds]
        with secluded():
            monkeypatch.setattr("ray.nodes", lambda: nodes)
        return [(device, asks["accelerator_type"]) for device, asks in starting._found(ModelSettings(**flags))]

    kinds = ["M2-Pro", "Intel-GPU-Max-1100", "H100", "M60"]
    assert places(kinds) == [(None, None)] * 4
    assert places(kinds, device="cuda") == [("cuda", "H100"), ("cuda", "M60")]
    with pytest.raises(IrisError, match="no GPU for CUDA"):
        places(kinds[:2], backend="cuda")


def test_looking_ahead_reads_no_further():
    assert list(looking_ahead("abcd", 2)) == [("a", ["b", "c"]), ("b", ["c", "d"]), ("c", ["d"]), ("d", [])]
    endless = count()
    assert list(islice(looking_ahead(endless, 1), 2)) == [(0, [1]), (1, [2])]
    assert next(endless) == 3


@pytest.mark.slow
def test_a_cluster_gives_a_local_runs_files_and_resumes_it(iris):
    photo(99, 99).save("photo.png")
    Path("cut.png").write_bytes(Path("photo.png").read_bytes()[:-999])
    Path("x.csv").write_text("prompt,output,init,count\na,a.jpg\nb,,cut.png\nc,c.webp,photo.png\nd,,,3\n")
    here = iris("-f", "x.csv", *EXACT, "-S", 5, "-q", "-o", "here")
    with machines(2) as cluster:
        flags = "-f", "x.csv", *EXACT, "-q", "-o", "there"
        there = spawn(*flags, "-S", 5, "--ray", cluster.address)
        assert (there.returncode, there.stderr, there.stdout) == (1, here.err, here.out.replace("here", "there"))
        assert contents("there") == contents("here") != {}
        photo(99, 99).save("cut.png")
        assert iris(*flags, "--resume", "--ray", "Auto") == (0, "there/00002-b.png\n", "")
        assert read_record(Path("there/00002-b.png"))["settings"]["seed"] == 6
        iris("-p", "a cat", "--ray", cluster.address).refused(1, "no GPU", "--device cpu")


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["worker", "frozen", "machine"])
def test_a_death_midway_loses_and_repeats_nothing(iris, monkeypatch, victim):
    Path("x.txt").write_text("".join(f"cat number {number}\n" for number in range(16)))
    here = iris("-f", "x.txt", *EXACT, "-S", 1, "-o", "here")
    with machines(2 if victim == "machine" else 1) as cluster:  # a lone worker has to be replaced
        import ray

        from iris_cli.cluster.driver import Cluster

        def kill_after_a_few_images(self, worker, widen=Cluster._widen, calls=count(1)):  # noqa: B008
            widen(self, worker)
            if next(calls) == 5:
                where = worker.actor.__ray_call__.remote(
                    lambda _: (os.getpid(), ray.get_runtime_context().get_node_id())
                )
                process, machine = ray.get(where)
                os.kill(process, signal.SIGSTOP if victim == "frozen" else signal.SIGKILL)
                monkeypatch.setattr("iris_cli.cluster.pulse.SILENT", 8)
                if victim == "machine":
                    (node,) = (node for node in cluster.worker_nodes if node.node_id == machine)
                    cluster.remove_node(node, allow_graceful=False)

        monkeypatch.setattr(Cluster, "_widen", kill_after_a_few_images)
        there = iris("-f", "x.txt", *EXACT, "-S", 1, "-o", "there", "--ray", cluster.address)
    assert (there.status, there.out) == (0, here.out.replace("here", "there"))
    assert "a worker was lost" in there.err
    assert contents("there") == contents("here")


@pytest.mark.slow
def test_workers_that_fail(exact):
    origin = exact.origin

    class Frail:
        def __init__(self, version=__version__, fingerprint=origin.fingerprint, broken=False):
            if broken:
                raise ImportError("no module here")
            self.about = version, origin._replace(fingerprint=fingerprint), []

        def ready(self):
            return self.about

        def progress(self):
            return 0

        def draw(self, wire_request, name):
            if wire_request["prompt"] == "fatal":
                os._exit(1)
            return {}, {}, [], b"%d" % (1 / wire_request["seed"]), []

    def outcomes(cluster, *requests):
        for request in requests:
            ((_, wait),) = cluster.draw([Job(request, Path("a.png"))], False)
            try:
                yield wait(print).file()
            except IrisError as error:
                yield str(error)

    with private():
        from iris_cli.cluster.driver import Cluster, start_actor

        def cluster(*workers):
            return Cluster(
                [partial(start_actor, Frail, {"num_cpus": 0}, *each) for each in workers], len(workers), print
            )

        fatal, sound, faulty = Request("fatal"), Request("a", seed=1), Request("a", seed=0)
        results = outcomes(cluster(()), fatal, sound, faulty, fatal, fatal)
        assert "3 workers were lost on this image (its process or machine died)" in next(results)
        assert next(results) == b"1"
        assert "ZeroDivisionError" in next(results)
        with pytest.raises(ConnectionError, match="keep failing"):
            list(results)
        for workers, words in (
            ([("0.0",)], "one version"),
            ([(), (__version__, "0" * 16)], "the same files"),
            ([(__version__, None, True)], "no module here"),
        ):
            with pytest.raises(ConnectionError, match=words):
                cluster(*workers)


@pytest.mark.slow
def test_a_stuck_workers_images_go_to_the_others(exact, monkeypatch):
    origin, events = exact.origin, []

    class Stuck:
        def __init__(self, stuck, dtype="f32"):
            self.stuck, self.dtype = stuck, dtype

        def ready(self):
            return __version__, origin._replace(dtype=self.dtype), []

        def progress(self):
            return 0

        def draw(self, wire_request, name):
            if self.stuck and wire_request["seed"] > 2:
                threading.Event().wait()
            return {}, {}, [], wire_request["seed"], []

    with private():
        from iris_cli.cluster.driver import Cluster, start_actor

        def cluster(*workers, **options):
            starters = [partial(start_actor, Stuck, {"num_cpus": 0}, *each) for each in workers]
            return Cluster(starters, len(workers), events.append, **options)

        monkeypatch.setattr("iris_cli.cluster.pulse.STALLED", 2)
        jobs = [Job(Request("a", seed=seed), Path("a.png")) for seed in range(1, 41)]
        assert [wait(print).file() for _, wait in cluster([True], [False]).draw(jobs, False)] == list(range(1, 41))
        assert "no progress" in events[0].text
        with pytest.raises(ConnectionError, match="forbids mixing"):
            cluster([False], [False, "bf16"], strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_list_of_devices_stays_private_and_ends_with_the_command(iris, small, monkeypatch, ending, status):
    Path("loras").mkdir()
    foreign.write(kohya_names(factors(foreign.read(small, "transformer"))), "style.safetensors")
    foreign.write(kohya_names(factors(foreign.read(small, "transformer"))), "loras/ink.safetensors")
    monkeypatch.setenv("IRIS_MODEL_PATH", "loras")
    common = "-p", "a cat <lora:ink:-2>", *EXACT, "-S", 1, "--lora", "style.safetensors:0.5"
    here = iris(*common, "--count", 4, "-o", "here")
    flags = map(str, [*common, "--count", 10**6, "-o", "there", "--device", "cpu, CPU"])
    with subprocess.Popen([*IRIS, *flags], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as command:
        try:
            assert "".join(islice(command.stdout, 4)) == here.out.replace("here", "there")
            family = psutil.Process(command.pid).children(recursive=True)
            pids = {command.pid, *(process.pid for process in family)}
            ends = [end for each in psutil.net_connections() if each.pid in pids for end in (each.laddr, each.raddr)]
            names = " ".join(word for process in family if process.is_running() for word in process.cmdline())
            command.send_signal(ending)
            errors = command.communicate(timeout=120)[1]
        finally:
            command.kill()
    assert {ip_address(end.ip.removeprefix("::ffff:")).is_loopback for end in ends if end} == {True}
    assert (names.count("ray::Worker"), "dashboard.py" in names) == (2, False)
    complaints = [line for line in errors.splitlines() if line and not line.startswith(("note: ", "image", "seed "))]
    assert (command.returncode, complaints) == (status, ["iris: interrupted"] * (ending == signal.SIGINT))
    assert contents("here").items() <= contents("there").items()
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in psutil.wait_procs(family, 30)[1])


@pytest.mark.slow
def test_a_wrong_device_stops_the_run_before_any_image(iris):
    done = spawn("-p", "a cat", "--count", 2, "--device", "cpu,cuda:99", "-q")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "cuda:99" in done.stderr
