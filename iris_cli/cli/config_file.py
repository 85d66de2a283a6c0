"""Read the config file: TOML whose keys are the long flags' names. All of it is checked, whichever command runs."""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from iris_cli.errors import UsageError, first_line
from iris_cli.files import path_in
from iris_cli.request import OUTPUT, WRITTEN, override
from iris_cli.settings import File, Names, Setting, Switch, flag, plain

MAX_BYTES = 1 << 20
UNSAVED = ("source", "config", "no_config")
# A drive's or a relative path in double quotes, with single backslashes. Comments and other strings match as a whole.
STRINGS = re.compile(
    r""""(?P<path>(?:[A-Za-z]:|~|\.\.?)(?:\\[^\\"\n]+)*\\?)"(?=\s*(?:[,\]}#]|$))"""
    r"""|\xa0|#.*|'''(?s:.*?)(?:'''|\Z)|'[^'\n]*'?|"{3}(?s:\\.|[^\\])*?(?:"{3}|\\?\Z)|"(?:\\.|[^\\"\n])*"?""",
    re.MULTILINE,
)
BACKSLASHES = r"put a path with backslashes in single quotes, as in 'D:\models'"


class ConfigFile:
    def __init__(self, path: Path, settings: Mapping[str, Setting]) -> None:
        self.path, self.settings = path, settings
        self.keys = {key: name for name, each in settings.items() for key in _keys(name, each)}
        self.spellings = {plain(key): key for key in self.keys}
        self.presets: dict[str, dict[str, Any]] = {}
        document = self._parse()
        for key in [key for key in document if plain(key) == "preset"]:
            tables = document.pop(key)
            if not (isinstance(tables, dict) and all(isinstance(each, dict) for each in tables.values())):
                raise UsageError(f"{path}: write each preset as a table [preset.NAME], and choose one with --preset")
            self.presets |= {name: self._table(each, f"{path}, [preset.{name}]") for name, each in tables.items()}
        self.defaults = self._table(document, str(path))

    def preset(self, name: str) -> dict[str, Any]:
        found = [name] if name in self.presets else [each for each in self.presets if plain(each) == plain(name)]
        if len(found) != 1:
            remedy = f"choose from {', '.join(self.presets)}" if self.presets else "add that table"
            raise UsageError(f"{self.path} has no [preset.{name[:40]}]; {remedy}")
        return self.presets[found[0]]

    def _parse(self) -> dict[str, Any]:
        try:
            with self.path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
            if len(data) > MAX_BYTES:
                raise UsageError(f"{self.path} is over 1 MiB; is this the right config file?")
            text = data.decode(json.detect_encoding(data))  # UTF-8, or what a byte-order mark says
            return tomllib.loads(STRINGS.sub(_as_meant, text := re.sub(r"\r+\n?", "\n", text)))
        except OSError as error:
            raise UsageError(f"can't read the config file {self.path} ({first_line(error)}); check the path") from error
        except UnicodeError as error:
            raise UsageError(f"{self.path} is not UTF-8 text; save it as UTF-8") from error
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{self.path} is not TOML: {first_line(error)}; {_remedy(text, str(error))}") from error

    def _table(self, table: dict[str, Any], where: str) -> dict[str, Any]:
        values: dict[str, Any] = {}
        try:
            for written, value in table.items():
                key = self._key(written, value)
                if (name := self.keys[key]) in values:
                    raise UsageError(f"{written} is set twice; keep one")
                values[name] = self._value(key, value)
            override({}, {name: value for name, value in values.items() if name in WRITTEN})
        except UsageError as error:
            raise UsageError(f"{where}: {error}") from None
        return values

    def _key(self, written: str, value: object) -> str:
        if isinstance(value, dict):
            raise UsageError(f"[{written[:40]}] is no table of Iris's; put its keys at the top, or under [preset.NAME]")
        if not (key := self.spellings.get(plain(written))):
            close = [self.spellings[each] for each in get_close_matches(plain(written[:40]), self.spellings, 1)]
            close = ["width and height"] if plain(written) == "size" else close
            remedy = f"did you mean {close[0]}?" if close else "`iris config --no-config` lists the keys"
            raise UsageError(f"there is no setting {written[:40]!r}; {remedy}")
        if self.keys[key] in UNSAVED:
            raise UsageError(f"{key} can't be saved; pass --{key} on the command line")
        return key

    def _value(self, key: str, value: Any) -> Any:
        """It means what the same text would after the flag. None leaves the setting unset."""
        setting = self.settings[name := self.keys[key]]
        kind = setting.kind
        if isinstance(kind, Switch):
            return setting.read(name, str(value)) != (key.startswith("no-") and not name.startswith("no_"))
        if isinstance(value, bool) and kind.metavar.startswith("["):  # the flag with no value
            return "" if value else None
        items = value if isinstance(value, list) else [value]
        numbers = all(type(each) in (int, float) for each in items)
        if not numbers and not all(isinstance(each, str) for each in items):
            raise UsageError(f"{key} must be {kind.wanted}, not {str(value)[:40]}")
        texts = [str(each) for each in items]
        if isinstance(kind, File | Names):
            if any(re.search(r"[\x00-\x1f]", each) for each in texts):
                raise UsageError(f"{key} holds a control character; {BACKSLASHES}")
            texts = texts if setting.group == OUTPUT else [self._beside(each) for each in texts]
        if kind.repeatable:
            return setting.read(name, tuple(texts))
        if isinstance(value, list) and (not numbers or kind.accepts("")):
            raise UsageError(f"{key} takes one value, not a list")
        return setting.read(name, ",".join(texts))

    def _beside(self, text: str) -> str:
        """A path beside the file, if there is one. Anything else may be a model's name, so it stays as it is."""
        folder = self.path.absolute().parent
        there = path_in(text, lambda path: os.path.exists(folder / path))  # noqa: PTH110
        return str(folder / text) if there or re.match(r"\.\.?[/\\]", text) else text


def _keys(name: str, setting: Setting) -> list[str]:
    keys = re.findall(r"--([\w-]+)", " ".join(setting.flags or [flag(name)]))
    return [*keys, f"no-{keys[0]}"] if isinstance(setting.kind, Switch) and not name.startswith("no_") else keys


def _as_meant(string: re.Match[str]) -> str:
    r"""TOML would refuse "C:\Users", and find a tab in "D:\textures". A web page's no-break space is a space."""
    return string[0].replace("\\", "\\\\") if string["path"] else " " if string[0] == "\xa0" else string[0]


def _remedy(text: str, message: str) -> str:
    where = re.search(r"line (\d+)", message)
    line = text.rstrip("\n").split("\n")[: int(where[1]) if where else None][-1]
    if "\\" in line:
        return BACKSLASHES
    if message.startswith(("Cannot overwrite", "Cannot declare")):
        return "keep one, and write several values as a list: ['a', 'b']"
    return "write each line as steps = 4, show = true or model = 'demo', with straight quotes around text"
