"""The names that single files and LoRAs give to a network's modules, against the key tables' diffusers names."""

import re
from collections.abc import Iterable, Mapping

# A module's rows are cut into equal shares. Each goes to one of diffusers' modules, as its share number so-and-so.
KeyMap = Mapping[str, tuple[tuple[str, int], ...]]
MAX_BLOCKS = 100
LORA_KEY = re.compile(r"[._](lo(ra|kr)[._]|hada_)|\.(diff(_b)?|[wb]_norm)$")


def is_lora(names: Iterable[str]) -> bool:
    return any(map(LORA_KEY.search, names))


def key_map(*groups: tuple[str, str, Mapping[str, str]]) -> dict[str, tuple[tuple[str, int], ...]]:
    """From their prefix, diffusers', and the names after them. `#` is any block's number, and `*` is q, k and v."""
    table = {}
    for their_prefix, prefix, names in groups:
        for number in map(str, range(MAX_BLOCKS if "#" in prefix else 1)):
            for theirs, ours in names.items():
                modules = [(prefix + ours).replace("#", number).replace("*", part) for part in "qkv"]
                table[(their_prefix + theirs).replace("#", number)] = tuple((m, 0) for m in dict.fromkeys(modules))
    return table
