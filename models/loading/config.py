"""A checkpoint's JSON files, read so that every fault names its file and key."""

import json
import math
from pathlib import Path
from typing import Any

from iris_cli.errors import IrisError, first_line

AGAIN = "download or copy the model again"  # for a file that is missing or cut short
OTHER = "use files made for one of `iris models`"  # for a whole file, which would arrive the same a second time


class Config:
    def __init__(self, path: Path, values: dict[str, Any] | None = None) -> None:
        """The JSON file's values, or those that were worked out for the file."""
        self.path = path
        try:
            self.values: dict[str, Any] = json.loads(path.read_bytes()) if values is None else values
        except (OSError, ValueError, RecursionError) as error:
            raise IrisError(f"can't read {path} ({first_line(error)}); {AGAIN}", "bad_file") from error
        if not isinstance(self.values, dict):
            raise IrisError(f"{path} is not a JSON object; {OTHER}", "bad_file")

    def get(self, key: str, default: Any = None) -> Any:
        """The value at a dotted key. A null counts as absent."""
        value: Any = self.values
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return default if value is None else value

    def section(self, key: str) -> "Config":
        if not isinstance(self.get(key), dict):
            raise self.fault(key, "a JSON object")
        return Config(self.path, self.get(key))

    def fault(self, key: str, wanted: str) -> IrisError:
        return IrisError(
            f"{self.path}: {key} is {json.dumps(self.get(key))[:60]}, but Iris needs {wanted}; {OTHER}", "bad_file"
        )

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < least:
            raise self.fault(key, f"a whole number of at least {least}")
        return value

    def sizes(self, key: str) -> tuple[int, ...]:
        value = self.get(key)
        if not isinstance(value, list) or not value or any(type(item) is not int or item < 1 for item in value):
            raise self.fault(key, "a list of positive whole numbers")
        return tuple(value)

    def axes(self, key: str, count: int, head: int) -> tuple[int, ...]:
        """How a head's channels are shared among the rotary axes."""
        sizes = self.sizes(key)
        if len(sizes) != count or sum(sizes) != head or any(size % 2 for size in sizes):
            raise self.fault(key, f"{count} even sizes that add up to {head}")
        return sizes

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.fault(key, "a positive number")
        return float(value)

    def require(self, **assumed: Any) -> None:
        """Refuse a variant of the architecture that Iris would compute wrongly. An absent key is as assumed."""
        for key, value in assumed.items():
            if self.get(key, value) != value:
                found = json.dumps(self.get(key))[:60]
                raise IrisError(
                    f"{self.path}: Iris doesn't support {key} = {found}; pick one of `iris models`", "bad_file"
                )
