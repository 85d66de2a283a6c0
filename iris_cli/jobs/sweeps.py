"""`--sweep FLAG=A,B,...`: every combination of some settings' values."""

import csv
import math
from collections.abc import Sequence
from difflib import get_close_matches
from itertools import product
from typing import NamedTuple

from iris_cli.errors import UsageError
from iris_cli.jobs.batch import cells
from iris_cli.jobs.batch.source import Flags
from iris_cli.model_settings import ModelSettings
from iris_cli.request import WRITTEN
from iris_cli.settings import declared, plain

MAX_COMBINATIONS = 10_000
SWEPT = [*WRITTEN, "size"]


class Value(NamedTuple):
    label: str
    flags: Flags


class Sweep(NamedTuple):
    name: str
    values: list[Value]


def read_sweeps(texts: Sequence[str]) -> list[Sweep]:
    sweeps = list(map(_read, texts))
    swept = [name for sweep in sweeps for name in sweep.values[0].flags]
    if twice := next((name for name in swept if swept.count(name) > 1), None):
        raise UsageError(f"--sweep names {twice} twice; put all its values in one list")
    if (total := math.prod(len(sweep.values) for sweep in sweeps)) > MAX_COMBINATIONS:
        raise UsageError(f"the sweeps make {total:,} combinations, and the limit is {MAX_COMBINATIONS:,}; shorten them")
    return sweeps


def combinations(sweeps: Sequence[Sweep]) -> list[Value]:
    """The last sweep changes fastest. With no sweep there is one, which sets nothing."""
    return [
        Value(", ".join(each.label for each in values), {name: v for each in values for name, v in each.flags.items()})
        for values in product(*(sweep.values for sweep in sweeps))
    ]


def _read(text: str) -> Sweep:
    written, _, listed = text.partition("=")
    if (name := cells.setting(written)) not in SWEPT:
        if plain(written) in map(plain, declared(ModelSettings)):
            raise UsageError(f"--sweep can't change {written}, since the model loads once; run a command for each")
        close = get_close_matches(written[:40].lower(), SWEPT, 1)
        remedy = f"did you mean {close[0]}?" if close else "write it as steps=4,8"
        raise UsageError(f"--sweep's {written[:40]!r} isn't a setting of an image; {remedy}")
    assert name
    try:
        words = [word.strip() for word in next(csv.reader([listed], skipinitialspace=True, strict=True))]
    except csv.Error:
        raise UsageError(f"--sweep can't split the values of {name}; put one that holds a comma in quotes") from None
    if not words or not all(words):
        raise UsageError(f"--sweep has an empty value for {name}; write it as {name}=A,B")
    return Sweep(name, [Value(f"{name.replace('_', '-')}={word}", cells.read_cell(name, word)) for word in words])
