"""Time this checkout beside another one, such as the last release, in one run and taking turns.

    git worktree add ../release e905309
    python scripts/benchmark_against.py FOLDER ../release

FOLDER is a model, and is made if it doesn't exist. --also times this checkout once more, with an environment variable
such as IRIS_CUDA_ROUTE=nvcc.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

HERE = Path(__file__).parents[1]
# It uses only the public API, so it runs in any release.
WARM = """
import sys, time
from iris_cli import Pipeline, Request
pipeline = Pipeline(sys.argv[1])
for seed, side in enumerate(map(int, sys.stdin)):
    began = time.perf_counter()
    pipeline.generate(Request(f"a photo of cat number {seed}", width=side, height=side, seed=seed))
    print(time.perf_counter() - began, flush=True)
"""


def compare(label: str, works: Mapping[str, Callable[[], float]], runs: int, warm_ups: int = 2) -> None:
    """The last of the works is the one that the others are compared with."""
    rounds = [{name: work() for name, work in works.items()} for _ in range(warm_ups + runs)][warm_ups:]
    *own, (other, theirs) = ((name, statistics.median(each[name] for each in rounds)) for name in works)
    for name, ours in own:
        print(
            f"{label:<16}{name:<12}{1000 * ours:9.1f} ms   {other} {1000 * theirs:.1f} ms   ratio {ours / theirs:.3f}",
            flush=True,
        )


def warm_image(process: "subprocess.Popen[str]", side: int) -> float:
    assert process.stdin and process.stdout
    print(side, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def whole_command(model: Path, env: Mapping[str, str]) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        command, began = (
            [sys.executable, "-m", "iris_cli", "-d", model, "-p", "a cat", "-o", "a.png", "-q"],
            time.perf_counter(),
        )
        subprocess.run(list(map(str, command)), env=env, cwd=scratch, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - began


def first_command(model: Path, env: Mapping[str, str]) -> float:
    """With none of Iris's kernels cached, and none of the driver's."""
    with tempfile.TemporaryDirectory() as empty:
        return whole_command(model, {**env, "IRIS_CACHE": empty, "CUDA_CACHE_PATH": empty})


def environment(checkout: Path) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return env | {"PYTHONPATH": os.pathsep.join([str(checkout.resolve()), env.get("PYTHONPATH", "")])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--sides", type=int, nargs="+", default=[1024, 512])
    parser.add_argument("--also", metavar="NAME=VALUE", action="append", default=[])
    options = parser.parse_args()
    if not (model := options.folder.resolve()).exists():
        subprocess.run([sys.executable, HERE / "scripts/random_model.py", model], check=True)
    envs = {"here": environment(HERE)}
    envs |= {each.partition("=")[2]: environment(HERE) | dict([each.split("=", 1)]) for each in options.also}
    envs["other"] = environment(options.checkout)
    compare("whole command", {name: partial(whole_command, model, env) for name, env in envs.items()}, 9, 1)
    here = {"first": partial(first_command, model, envs["here"]), "later": partial(whole_command, model, envs["here"])}
    compare("empty cache", here, 3, 0)
    with ExitStack() as stack:
        pipe, command = subprocess.PIPE, [sys.executable, "-P", "-c", WARM, str(model)]
        processes = {
            name: stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=env))
            for name, env in envs.items()
        }
        for side in options.sides:
            compare(f"warm, {side} px", {name: partial(warm_image, each, side) for name, each in processes.items()}, 21)


if __name__ == "__main__":
    main()
