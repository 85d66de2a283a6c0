"""Build an extension on first use, and keep it in a cache keyed by its sources, torch and its target."""

import hashlib
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from iris_cli.cache import cache_folder
from iris_cli.errors import IrisError, first_line

NATIVE = Path(__file__).parents[1] / "backends" / "native"
TORCH = Path(torch.__file__).parent
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020b000000000000"  # the oldest torch that Iris supports, 2.11


@dataclass(frozen=True)
class Extension:
    """One backend's native code: the sources in its folder, and the shared binding."""

    name: str
    compiler: Callable[[], list[str]]  # asked for only when there is something to build
    flags: tuple[str, ...]
    borrows: str | None = None  # the backend whose sources it takes in place of its own
    translate: Callable[[list[Path], Path], list[Path]] | None = None  # from all the files, and into a scratch folder

    @property
    def files(self) -> list[Path]:
        found = [*NATIVE.iterdir(), *(NATIVE.parent / (self.borrows or self.name)).iterdir()]
        return sorted(path for path in found if path.suffix in (".h", ".cuh", ".cpp", ".cu"))

    @property
    def key(self) -> str:
        digest = hashlib.sha256(repr((torch.__version__, platform.machine(), platform.libc_ver(), self.flags)).encode())
        for path in self.files:
            digest.update(path.read_bytes())
        return f"iris_{self.name}_{digest.hexdigest()[:16]}"


def load(extension: Extension, notify: Callable[[str], None]) -> Any:
    """The extension's `torch.ops` namespace."""
    key = extension.key
    namespace = getattr(torch.ops, key)
    if hasattr(namespace, "norm"):
        return namespace
    library = cache_folder() / "kernels" / key / "kernels.so"
    try:
        if not library.exists():
            _build_once(extension, library, notify)
    except OSError as error:
        raise IrisError(
            f"can't build kernels in {library.parent} ({first_line(error)}); set IRIS_CACHE to a writable folder"
        ) from error
    try:
        torch.ops.load_library(str(library))
    except OSError as error:
        cause = first_line(error.__cause__ or error)
        raise IrisError(f"can't load the kernels ({cause}); delete {library.parent} to build them again") from error
    return namespace


def _build_once(extension: Extension, library: Path, notify: Callable[[str], None]) -> None:
    """The lock spares a second process the work. The rename means that a killed build leaves no library."""
    from filelock import FileLock

    compiler = extension.compiler()
    library.parent.mkdir(parents=True, exist_ok=True)
    notify(f"building the {extension.name} kernels; this takes some seconds, once")
    with FileLock(library.parent / "lock"):
        if library.exists():
            return
        for abandoned in library.parent.glob("build-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix="build-", dir=library.parent, ignore_cleanup_errors=True) as folder:
            _compile(extension, compiler, Path(folder), library.parent / "build.log").replace(library)


def _compile(extension: Extension, compiler: list[str], folder: Path, log: Path) -> Path:
    def run(arguments: list[str]) -> None:
        done = subprocess.run([*compiler, *extension.flags, *arguments], capture_output=True, cwd=folder)
        if done.returncode:
            log.write_bytes(done.stdout + done.stderr)
            raise IrisError(f"{compiler[0]} failed to build the {extension.name} kernels; its output is in {log}")

    common = ["-O3", "-std=c++20", f"-I{NATIVE}", f"-I{TORCH / 'include'}", f"-DIRIS_LIBRARY={extension.key}"]
    sources = [path for path in extension.files if path.suffix in (".cpp", ".cu")]
    if extension.translate:
        sources = extension.translate(extension.files, folder)

    def compile_one(path: Path) -> None:
        language = ["-x", "c++"] * (path.suffix == ".cpp")  # hipcc would take it for device code
        run([*common, STABLE_ABI, *language, "-c", str(path), "-o", f"{path.stem}.o"])

    with ThreadPoolExecutor() as pool:
        list(pool.map(compile_one, sources))
    objects = [f"{path.stem}.o" for path in sources]
    run(["-shared", *objects, f"-L{TORCH / 'lib'}", "-ltorch_cpu", "-o", "kernels.so"])
    return folder / "kernels.so"
