"""Time a command under --keep-warm, against a cold one and against the image alone.

    python scripts/benchmark_keep_warm.py MODEL [--side 1024] [--runs 15]

MODEL is what -d takes. A folder that doesn't exist is made, with klein 4B's sizes and random weights (16 GB).
It ends any process that --keep-warm has left running.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from iris_cli.hub.catalog import short_name

IRIS = [sys.executable, "-m", "iris_cli"]
COLD_RUNS, WARM_UPS = 3, 2


def command(flags: list[str], seed: int) -> dict[str, float]:
    """Its wall time with a new prompt, and what that went to."""
    began = time.perf_counter()
    arguments = [*IRIS, "-p", f"a photo of cat number {seed}", "-S", str(seed), "--json", *flags]
    done = subprocess.run(arguments, check=True, capture_output=True)
    whole, seconds = time.perf_counter() - began, json.loads(done.stdout)["seconds"]
    start, save = seconds.pop("start"), seconds.pop("save")
    parts = {"imports and checks": start, "pipeline": sum(seconds.values()), "compressing, sending, writing": save}
    return {"whole command": whole, **parts, "Python's start and the rest": whole - sum(parts.values())}


def image_alone(model: str, side: int, runs: int) -> list[float]:
    from iris_cli import Pipeline, Request

    pipeline, times = Pipeline(model), []
    for seed in range(WARM_UPS + runs):
        began = time.perf_counter()
        pipeline.generate(Request(f"a photo of cat number {seed}", width=side, height=side, seed=seed))
        times.append(time.perf_counter() - began)
    return times[WARM_UPS:]


def report(label: str, times: list[float]) -> float:
    median = statistics.median(times)
    print(f"{label:<34}{1000 * median:9.1f} ms   ({1000 * min(times):.0f} to {1000 * max(times):.0f})", flush=True)
    return median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--side", type=int, default=1024)
    parser.add_argument("--runs", type=int, default=15)
    options = parser.parse_args()
    if not short_name(options.model) and not Path(options.model).exists():
        subprocess.run([sys.executable, Path(__file__).with_name("random_model.py"), options.model], check=True)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each start compiles every module again
    subprocess.run([*IRIS, "stop"], check=True, capture_output=True)
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["-d", options.model, "-W", str(options.side), "-H", str(options.side), "-o", f"{scratch}/a.png"]
        colds = [command([*flags, "--keep-warm", "0"], seed)["whole command"] for seed in range(1 + COLD_RUNS)]
        try:
            runs = [command([*flags, "--keep-warm", "1m"], seed) for seed in range(WARM_UPS + options.runs)]
        finally:
            subprocess.run([*IRIS, "stop"], check=True, capture_output=True)
    cold = report("a cold command", colds[1:])  # the first may build the kernels
    report("the first with --keep-warm", [runs[0]["whole command"]])
    print("a later one:")
    warm, *_ = [report(f"  {label}", [run[label] for run in runs[WARM_UPS:]]) for label in runs[0]]
    image = report("a warm image, with no command", image_alone(options.model, options.side, options.runs))
    print(f"a later command adds {1000 * (warm - image):.0f} ms to the image, and is {warm / cold:.2f} of a cold one")


if __name__ == "__main__":
    main()
