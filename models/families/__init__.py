"""The families of models, each in a folder of its own, which is all that adding one takes.

A folder's `__init__.py` holds the descriptor `FAMILY`, and its `model.py` the transformer. They are two files so that
names can be resolved and files recognised without importing torch, which takes seconds.
"""

import pkgutil
from functools import cache
from importlib import import_module
from pathlib import Path

from iris_cli.errors import IrisError
from iris_cli.models.families.family import Family
from iris_cli.models.loading import layout
from iris_cli.models.loading.config import Config
from iris_cli.models.loading.network_kind import NetworkKind


@cache
def families() -> list[Family]:
    return [import_module(f"{__name__}.{each.name}").FAMILY for each in pkgutil.iter_modules(__path__) if each.ispkg]


def network_kinds() -> list[NetworkKind]:
    return list(dict.fromkeys(getattr(family, part) for part in layout.STEMS for family in families()))


def family_of(folder: Path) -> Family:
    if not (index := layout.index_file(folder)).is_file():
        raise IrisError(
            f"{folder} has no {index.name}; pass the folder that holds it, transformer/ and vae/", "bad_file"
        )
    name = str(Config(index).get("_class_name"))
    if (found := next((family for family in families() if name in family.pipelines), None)) is None:
        raise IrisError(f"{index} describes a {name}, which Iris can't run; pick one of `iris models`", "bad_file")
    return found
