"""Packaging."""

import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import ROOT, needs_symlinks


@pytest.mark.slow
@pytest.mark.parametrize("symlinks", [pytest.param(True, marks=needs_symlinks), False])
def test_the_wheel_holds_every_file_under_one_name(tmp_path, symlinks):
    source, ignore = tmp_path / "source", shutil.ignore_patterns("__pycache__")
    for folder in ("iris_cli", "kernels", "models"):
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    links = [source / "iris_cli" / name for name in ("kernels", "models")]
    paths = [path for top in ("iris_cli", "kernels", "models") for path in (source / top).glob("**/*")]
    names = {path.relative_to(source).as_posix() for path in paths if path.is_file() and path not in links}
    if not symlinks:  # as git checks them out on Windows
        for link in links:
            link.unlink()
            link.write_text(f"../{link.name}")
        subprocess.run([sys.executable, "-c", "import iris_cli.models.loading.layout"], cwd=source, check=True)
    subprocess.run([sys.executable, "-m", "build", "-wnx", "-o", tmp_path, source], check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert packed == {f"iris_cli/{name.removeprefix('iris_cli/')}" for name in names}
