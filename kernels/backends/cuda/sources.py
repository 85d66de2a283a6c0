"""The files that the GPU kernels are built from, and what they are built for."""

from pathlib import Path

FOLDER = Path(__file__).parent
HOPPER = 90


def files() -> list[Path]:
    """The device code. No two have the same name, so a compiler can be given them as one flat folder."""
    found = [*FOLDER.iterdir(), *(FOLDER.parent / "native").iterdir()]
    return sorted(path for path in found if path.suffix in (".h", ".cuh", ".cu"))


def target(arch: int) -> str:
    """Hopper's matrix instructions are its own, and need the suffix."""
    return f"{arch}a" if arch == HOPPER else str(arch)
