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

    def build(folder: Path) -> Path:
        return _compile(extension, extension.compiler(), folder)

    library = cache_folder() / "kernels" / key / "kernels.so"
    if not library.exists():
        extension.compiler()
        notify(f"building the {extension.name} kernels; this takes some seconds, once")
        once(library, build)
    try:
        torch.ops.load_library(str(library))
    except OSError as error:
        cause = first_line(error.__cause__ or error)
        raise IrisError(f"can't load the kernels ({cause}); delete {library.parent} to build them again") from error
    return namespace


def once(target: Path, build: Callable[[Path], Path]) -> None:
    """Have `build` make a file in a scratch folder, and move it to `target`, whose folder is its own.

    The lock spares a second process the work. The rename means that a killed build leaves no target.
    """
    from filelock import FileLock

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.parent / "lock"):
            if target.exists():
                return
            for abandoned in target.parent.glob("build-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            with tempfile.TemporaryDirectory(prefix="build-", dir=target.parent, ignore_cleanup_errors=True) as folder:
                build(Path(folder)).replace(target)
    except OSError as error:
        raise IrisError(
            f"can't build kernels in {target.parent} ({first_line(error)}); set IRIS_CACHE to a writable folder"
        ) from error


def run(command: list[str], folder: Path, what: str) -> None:
    """Run a compiler in the scratch folder of `once`. If it fails, its output is kept beside that folder."""
    done = subprocess.run(command, capture_output=True, cwd=folder)
    if done.returncode:
        log = folder.parent / "build.log"
        log.write_bytes(done.stdout + done.stderr)
        raise IrisError(f"{command[0]} failed to build the {what} kernels; its output is in {log}")


def _compile(extension: Extension, compiler: list[str], folder: Path) -> Path:
    def call(arguments: list[str]) -> None:
        run([*compiler, *extension.flags, *arguments], folder, extension.name)

    common = ["-O3", "-std=c++20", f"-I{NATIVE}", f"-I{TORCH / 'include'}", f"-DIRIS_LIBRARY={extension.key}"]
    sources = [path for path in extension.files if path.suffix in (".cpp", ".cu")]
    if extension.translate:
        sources = extension.translate(extension.files, folder)

    def compile_one(path: Path) -> None:
        language = ["-x", "c++"] * (path.suffix == ".cpp")  # hipcc would take it for device code
        call([*common, STABLE_ABI, *language, "-c", str(path), "-o", f"{path.stem}.o"])

    with ThreadPoolExecutor() as pool:
        list(pool.map(compile_one, sources))
    objects = [f"{path.stem}.o" for path in sources]
    call(["-shared", *objects, f"-L{TORCH / 'lib'}", "-ltorch_cpu", "-o", "kernels.so"])
    return folder / "kernels.so"
