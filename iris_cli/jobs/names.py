"""`--name`: a template for the names of a run's images."""

import re
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import PureWindowsPath
from string import Formatter

from iris_cli.errors import UsageError
from iris_cli.request import SETTINGS
from iris_cli.text import file_stem, slug

FIELDS = ["index", "id", "model", "input", "date", *SETTINGS]
PROSE = ("prompt", "negative_prompt")
PATHS = ("lora", "init", "inputs", "mask")


class Template:
    """Only the template's own text can make a folder. What is filled in never holds a slash."""

    def __init__(self, text: str) -> None:
        try:
            parts = list(Formatter().parse(text))
        except ValueError:
            raise UsageError(f"the name {text[:80]!r} has a stray brace; write it as {{seed}}-{{prompt}}") from None
        self.parts = [(literal, _field(name), spec or "") for literal, name, spec, _ in parts]
        for _, name, spec, conversion in parts:
            if conversion or not re.fullmatch(r"(0\d{1,2}d?)?", spec or ""):
                raise UsageError(f"a name can only pad {str(name)[:40]} with zeros, as in {{index:03}}; change it")

    def fill(self, value_of: Callable[[str], object]) -> str:
        return "".join(
            literal + (_spelt(name, value_of(name)).zfill(int(spec.rstrip("d") or 0)) if name else "")
            for literal, name, spec in self.parts
        )


def _field(written: str | None) -> str | None:
    if written is None:
        return None
    if (name := written.strip().lower().replace("-", "_")) not in FIELDS:
        close = get_close_matches(name[:40], FIELDS, 1)
        remedy = f"did you mean {{{close[0]}}}?" if close else "use {index}, {seed}, {prompt}, {input} or a setting"
        raise UsageError(f"a name can't hold {{{written[:40]}}}; {remedy}")
    return name


def _spelt(name: str, value: object) -> str:
    if name in PROSE:
        return slug(str(value))
    if isinstance(value, list | tuple):
        return file_stem("+".join(_spelt(name, each) for each in value) or "none")
    if isinstance(value, float):
        return f"{value:g}"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return file_stem(without_paths(str(value)) if name in PATHS else str(value))


def without_paths(text: str) -> str:
    """`loras/ink.safetensors:0.5` as `ink:0.5`."""
    return re.sub(r"\.[A-Za-z]\w+(?=:[^:]*$|$)", "", PureWindowsPath(text).name)
