"""Time a warm image in f16 beside bf16, in one run and taking turns.

    IRIS_CUDA_ARCH=86 python scripts/benchmark_precision.py FOLDER

IRIS_CUDA_ARCH takes the path of another card, here an RTX 30's. The GPU must hold the model twice.
"""

import argparse
import itertools
import time
from functools import partial

from benchmark_against import compare
from measure import psnr

from iris_cli import Pipeline, Request


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--side", type=int, default=1024)
    options, seeds = parser.parse_args(), itertools.count()
    pipelines = {dtype: Pipeline(options.folder, dtype=dtype) for dtype in ("f16", "bf16")}

    def request(seed: int) -> Request:
        return Request(f"a photo of cat number {seed}", width=options.side, height=options.side, seed=seed)

    def warm_image(pipeline: Pipeline) -> float:
        began = time.perf_counter()
        pipeline.generate(request(next(seeds)))
        return time.perf_counter() - began

    compare(f"warm, {options.side} px", {dtype: partial(warm_image, each) for dtype, each in pipelines.items()}, 5)
    results = {dtype: pipeline.generate(request(0)) for dtype, pipeline in pipelines.items()}
    for dtype, result in results.items():
        print(f"{dtype:<6}" + "  ".join(f"{phase} {1000 * seconds:.1f}" for phase, seconds in result.seconds.items()))
    print(f"f16 against bf16: {psnr(results['f16'].image, results['bf16'].image):.1f} dB")


if __name__ == "__main__":
    main()
