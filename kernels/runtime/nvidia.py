"""Why torch can't use an NVIDIA card that is there, and the command that mends it."""

import os
import re
import sys
import warnings
from importlib.util import find_spec
from typing import NamedTuple

import torch

from iris_cli.errors import first_line
from iris_cli.kernels.runtime import nvml
from iris_cli.text import command_line

INDEX = "https://download.pytorch.org/whl"
UPDATE = "update the driver from https://www.nvidia.com/drivers"


class Build(NamedTuple):
    name: str
    release: int  # of CUDA. A driver runs every build of its own major release, and of earlier ones
    oldest: tuple[int, int]  # compute capabilities
    newest: tuple[int, int]


# The best first. Each has a torch that Iris supports: cu126 ends with 2.14, and cu128 with 2.11.
BUILDS = (Build("cu130", 13, (7, 5), (12, 9)), Build("cu126", 12, (5, 0), (9, 0)), Build("cu128", 12, (7, 5), (12, 9)))


def advice(index: int = 0) -> str | None:
    """None if torch can use that card, or there is none. NVML is slow to start, so a working torch never asks it."""
    if torch.version.hip or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    with warnings.catch_warnings(record=True) as warned:  # torch's own run to many lines
        warnings.simplefilter("always")
        try:
            if torch.cuda.is_available():
                return _lacking_kernels(index) if index < torch.cuda.device_count() else None
            cause = first_line(Warning(warned[0].message)) if warned else "it finds no device"
        except RuntimeError as error:
            cause = first_line(error)
    if (card := max(nvml.cards(), default=None)) is None:
        return None
    if not torch.version.cuda:
        return _mend(card, "it is built without CUDA")
    if (driver := nvml.cuda_release()) and driver < int(torch.version.cuda.split(".")[0]):
        return _mend(card, f"it is built for CUDA {torch.version.cuda}, and the driver is for CUDA {driver}")
    remedy = "check CUDA_VISIBLE_DEVICES" if "CUDA_VISIBLE_DEVICES" in os.environ else f"restart, or {UPDATE}"
    return _line(card, cause, remedy)


def _lacking_kernels(index: int) -> str | None:
    capability = torch.cuda.get_device_capability(index)
    if any(_runs(target, capability) for target in torch.cuda.get_arch_list()):
        return None
    card = nvml.Card(capability, torch.cuda.get_device_name(index))
    return _mend(card, "it has no kernels for compute capability {}.{}".format(*capability))


def _runs(target: str, capability: tuple[int, int]) -> bool:
    """Machine code, as in sm_86, runs on later cards of its generation. PTX, as in compute_86, on any later one."""
    built = divmod(int(re.sub(r"\D", "", target)), 10)
    return built <= capability and (built[0] == capability[0] or target.startswith("compute"))


def _mend(card: nvml.Card, cause: str) -> str:
    suited = [build for build in BUILDS if build.oldest <= card.capability <= build.newest]
    if not suited:
        return _line(card, cause, "look for a build that can at https://pytorch.org, or pass --device cpu")
    driver = nvml.cuda_release()
    if build := next((build for build in suited if driver is None or build.release <= driver), None):
        return _line(card, cause, f"run: {_install(build)}")
    return _line(card, cause, f"{UPDATE}, then run: {_install(suited[0])}")


def _line(card: nvml.Card, cause: str, remedy: str) -> str:
    return f"torch {torch.__version__} can't use the {card.name} ({cause}); {remedy}"


def _install(build: Build) -> str:
    """An installer would otherwise be content with the torch that is there."""
    if find_spec("pip"):
        words = [sys.executable, "-m", "pip", "install", "--force-reinstall"]
        words += ["--no-deps"] * (sys.platform == "win32")  # there CUDA's libraries are inside torch's own wheel
    else:  # uv makes environments without pip
        words = ["uv", "pip", "install", "--python", sys.executable, "--reinstall-package", "torch"]
    return command_line([*words, "torch", "--index-url", f"{INDEX}/{build.name}"])
