"""The optional parts of an install."""

from importlib.util import find_spec

from iris_cli.errors import IrisError
from iris_cli.text import command_line

MODULES = {"ray": ("ray",)}


def require(extra: str, purpose: str) -> None:
    if not all(map(find_spec, MODULES[extra])):
        install = command_line(["pip", "install", f".[{extra}]"])
        raise IrisError(f"{purpose} needs the {extra} extra; run `{install}` in Iris's checkout")
