"""The `hip` backend: the CUDA sources through torch's hipify, with matmuls, attention and convolution in torch."""

import contextlib
import io
import os
import re
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from iris_cli.errors import IrisError
from iris_cli.kernels.backends import bounded
from iris_cli.kernels.backends.native.backend import Binding, NativeOps
from iris_cli.kernels.contract import F32, Tensor
from iris_cli.kernels.runtime import build


def hipcc() -> list[str]:
    """A compiler of torch's own major ROCm release, so that the kernels use the runtime that torch has loaded."""
    major = torch.version.hip.split(".")[0] if torch.version.hip else ""
    homes = [home for home in (os.environ.get("ROCM_PATH"), os.environ.get("ROCM_HOME")) if home]
    for folder in [*(str(Path(home, "bin")) for home in homes), None, "/opt/rocm/bin"]:
        found = shutil.which("hipcc", path=folder)
        told = subprocess.run([found, "--version"], capture_output=True, text=True).stdout if found else ""
        if found and f"HIP version: {major}" in told:
            return [found]
    raise IrisError(f"no hipcc for ROCm {major or '6 or later'} was found; install that ROCm, or set ROCM_PATH")


def hipify(files: list[Path], folder: Path) -> list[Path]:
    """Translate copies, since hipify writes beside its input. The binding has nothing of CUDA in it."""
    from torch.utils.hipify import hipify_python

    copies = [str(shutil.copy(path, folder)) for path in files if path.suffix in (".cu", ".cuh")]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        done = hipify_python.hipify(
            str(folder),
            output_directory=str(folder),
            extra_files=copies,
            hipify_extra_files_only=True,
            is_pytorch_extension=True,
        )
    kernels = [Path(str(done[copy].hipified_path)) for copy in copies if copy.endswith(".cu")]
    return [*kernels, *(path for path in files if path.suffix == ".cpp")]


def extension(arch: str) -> build.Extension:
    flags = (f"--offload-arch={arch}", "-DIRIS_GPU", "-fPIC", "-fvisibility=hidden")
    return build.Extension("hip", hipcc, flags, "cuda", hipify)


def architecture(device: torch.device) -> str:
    """Such as gfx90a. Code built without the features that follow the name runs with them on or off."""
    return str(torch.cuda.get_device_properties(device).gcnArchName).split(":")[0]


def lacks_bf16(device: torch.device) -> bool:
    """Vega, and RDNA before its third generation."""
    return bool(re.fullmatch(r"gfx90[0-69c]|gfx10..", architecture(device)))


class HipOps(NativeOps):
    name = "hip"
    library: Any

    def __init__(
        self, device: torch.device, dtype: torch.dtype, quantize: str | None, notify: Callable[[str], None]
    ) -> None:
        if quantize:
            raise IrisError("the hip backend has no 8-bit matmuls; leave out --quantize")
        properties, arch = torch.cuda.get_device_properties(device), architecture(device)
        self.shares, self.hardware = 4 * properties.multi_processor_count, f"{properties.name}, {arch}"
        super().__init__(device, dtype, None, Binding(build.load(extension(arch), notify), self._stream))

    def _stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self.device.address.index)

    def normals(self, seed: int, drawn: tuple[int, int, int], height: int, width: int) -> Tensor:
        out = self.empty(height, width, drawn[0], dtype=F32)
        self.library.normals(out.flatten(0, 1), seed, *drawn[1:], width)
        return out

    def attention(self, q: Tensor, k: Tensor, v: Tensor, heads: int, *, causal: bool = False) -> Tensor:
        # torch has a fused kernel only for some of AMD's GPUs, and otherwise holds every score at once.
        if not causal and q.shape[1] == k.shape[1]:
            a, b, c = (x.unflatten(1, (heads, -1)).transpose(0, 1)[None] for x in (q, k, v))
            sdpa = torch.backends.cuda
            if sdpa.can_use_flash_attention(sdpa.SDPAParams(a, b, c, None, 0.0, False, False)):
                return super().attention(q, k, v, heads)
        return bounded.attention(q, k, v, heads, causal)
