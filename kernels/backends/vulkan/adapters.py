"""Find the Vulkan devices. wgpu is imported only here, and only when they are asked for."""

import os
from contextlib import suppress
from functools import cache
from typing import Any

from iris_cli.errors import IrisError, first_line

KINDS = ("DiscreteGPU", "IntegratedGPU")  # the real ones, best first


@cache
def adapters() -> list[Any]:
    """`vulkan:0` is the first."""
    os.environ.setdefault("NODEVICE_SELECT", "1")  # Mesa's layer for choosing a GPU complains where there is no display
    try:
        import wgpu
        from wgpu.backends.wgpu_native.extras import set_instance_extras
    except (ImportError, OSError, RuntimeError) as error:
        remedy = "run `pip install '.[vulkan]'` in the Iris checkout"
        raise IrisError(f"the vulkan backend needs wgpu ({first_line(error)}); {remedy}") from error
    with suppress(RuntimeError):  # the program that imported Iris has started wgpu already
        set_instance_extras(backends=["Vulkan"], flags=[])
    found = [each for each in wgpu.gpu.enumerate_adapters_sync() if each.info["backend_type"] == "Vulkan"]
    if not found:
        raise IrisError("no Vulkan device was found; install the GPU's Vulkan driver (on Debian, mesa-vulkan-drivers)")
    return sorted(found, key=lambda each: KINDS.index(each.info["adapter_type"]) if is_gpu(each) else len(KINDS))


def is_gpu(adapter: Any) -> bool:
    return adapter.info["adapter_type"] in KINDS


def has_gpu() -> bool:
    try:
        return is_gpu(adapters()[0])
    except IrisError:
        return False


def describe(adapter: Any) -> str:
    return f"{adapter.info['device']}, {adapter.info['vendor']} {adapter.info['description']}"
