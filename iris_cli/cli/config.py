"""Saved defaults: which of the config file's settings hold for a command, under its flags and its environment."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from iris_cli.errors import IrisError, UsageError
from iris_cli.files import expand_home
from iris_cli.model_settings import PARTS, ModelSettings
from iris_cli.request import NEEDS, OUTPUT, WRITTEN, override
from iris_cli.settings import File, Setting, Switch, Text, declared, plain

if TYPE_CHECKING:
    from iris_cli.cli.config_file import ConfigFile

GROUP = "Saved defaults"
FLAGS = {
    "preset": Setting(Text("NAME"), GROUP, "Use the config file's table [preset.NAME]."),
    "config": Setting(File(), GROUP, "Read defaults from this file. [$IRIS_CONFIG, or the one `iris config` names]"),
    "no_config": Setting(Switch(), GROUP, "Read no config file."),
}
VARIABLES = {"model": "IRIS_MODEL", "model_path": "IRIS_MODEL_PATH", "server": "IRIS_SERVER"}
FILE = "config file"

MACHINE = ("backend", "device", "max_memory", "mmap", "blas_threads")
# A saved setting gives way to any of these, where they come from higher up. `Setting.replaces` adds those of an image.
YIELDS_TO = {
    "verbose": ("quiet",),
    "quiet": ("verbose",),
    "json": ("events",),
    "events": ("json",),
    "prompt": ("prompts",),
    "embeddings": ("prompts",),
    "prompts": ("prompt", "embeddings"),
    "server": ("ray", "devices", "keep_warm"),
    "ray": ("server", "device", "keep_warm"),
    "strength": ("upscale",),
    "upscale": ("mask", "outpaint"),
}
# A saved setting waits until one of these is there.
WAITS_FOR = {name: others for name, (others, _) in NEEDS.items()}
WAITS_FOR |= {"zoom": ("show", "show_steps"), "resume": ("prompts", "each", "sweep", "copies")}
# A saved setting is left out if any of these is there, wherever that comes from.
NOT_WITH = {
    "keep_warm": ("server", "ray", "devices"),
    **dict.fromkeys(MACHINE, ("server",)),
    **dict.fromkeys(("show_steps", "preview"), ("ray", "devices")),
    **dict.fromkeys(("json", "events", "sheet", "resume"), ("stdout",)),
}
OF_THE_MODEL = (*PARTS, "lora", "base", "distilled")
# What a replay doesn't take from the file. The rest says where to work and where the result goes.
WEIGHTS = declared(ModelSettings).keys() - {*MACHINE, "model_path", "no_license_info", "strict", "lora"}
DRAWING = {name for name, each in WRITTEN.items() if each.group != OUTPUT}
DRAWING |= {"count", "prompts", "each", "sweep", "seed_by", "wildcards"}


class Saved(NamedTuple):
    value: Any
    origin: str  # FILE, a preset or a variable


class Config:
    """The config file and the preset that a command line chooses."""

    def __init__(self, typed: Mapping[str, Any], settings: Callable[[], Mapping[str, Setting]]) -> None:
        self.path: Path | None = None
        self.file: ConfigFile | None = None
        self.layers: dict[str, dict[str, Any]] = {}  # from the lowest up
        if typed.get("no_config"):
            if others := [f"--{name}" for name in ("config", "preset") if name in typed]:
                raise UsageError(f"--no-config and {others[0]} contradict each other; keep one")
            return
        named = typed.get("config") or expand_home(os.environ.get("IRIS_CONFIG", "").strip('"'))
        self.path = Path(named) if named else default_path()
        if named or os.path.lexists(self.path):
            self.file = _read(self.path, settings())
            self.layers[FILE] = self.file.defaults
        if (preset := typed.get("preset")) is not None:
            if not self.file:
                raise UsageError(f"--preset needs a config file; write [preset.{preset}] in {self.path}")
            self.layers[f"preset {preset}"] = self.file.preset(preset)

    def saved(self, taken: Collection[str], given: Mapping[str, Any], unused: Collection[str] = ()) -> dict[str, Saved]:
        """Those of the `taken` settings that are left under what is given. Only a preset can set the `unused` ones."""
        layers = self.layers | {FILE: _without(self.layers.get(FILE, {}), unused)}
        for name, variable in _without(VARIABLES, unused).items():
            if value := os.environ.get(variable):
                layers[f"${variable}"] = {name: value}
        found: dict[str, Saved] = {}
        for origin, layer in layers.items():
            values = {name: value for name, value in layer.items() if name in taken}
            found = _under(values, found)
            found |= {name: Saved(value, origin) for name, value in values.items() if value is not None}
        return _under(given, found)


class Flags(dict[str, Any]):
    """A command's flags, with the saved defaults that hold under them. Those who use a variable read it themselves."""

    def __init__(self, typed: dict[str, Any], config: Config, taken: Collection[str]) -> None:
        """`typed` is the command line alone, and `taken` are the settings that the command takes from the file."""
        self.typed, self._config, self._taken = typed, config, taken
        self._given, self._unused = _without(typed, FLAGS), set[str]()
        if config.file:
            saved = {name: each.value for name, each in config.saved(taken, {}).items()}
            if typed.get("wildcards") == "":  # with no folder
                self._given["wildcards"] = saved.get("wildcards", "")
            if typed.get("source") or (typed.get("each") and (saved | typed).get("each_as") == "from"):
                self._unused = _unused_in_replay(typed.get("source"), saved.get("backend"))
        self._saved = self._defaults({})
        super().__init__(self._saved | self._given)

    def for_row(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The settings of an image that this row of a batch goes on top of. One with a `source` is a replay."""
        return override({}, _of_an_image(self._defaults(row) | self._given))

    def waiting(self) -> dict[str, Any]:
        """The saved settings of an image that need another, such as `strength`."""
        return {
            name: each.value for name, each in self._config.saved(self._taken, self._given).items() if name in NEEDS
        }

    def _defaults(self, row: Mapping[str, Any]) -> dict[str, Any]:
        if not any(self._config.layers.values()):
            return {}
        given = self._given | _of_an_image(row)
        unused = self._unused | (DRAWING if row.get("source") else set())
        saved = self._config.saved(self._taken, given, unused)
        present = _present({name: each.value for name, each in saved.items()} | given)
        return {
            name: value
            for name, (value, origin) in saved.items()
            if not origin.startswith("$")
            and (name not in WAITS_FOR or present.intersection(WAITS_FOR[name]))
            and not present.intersection(NOT_WITH.get(name, ()))
        }

    def explain(self, error: IrisError, settings: Mapping[str, Setting]) -> None:
        """An error about a setting that nobody typed says where that is saved."""
        message = str(error)
        for name, value in self._saved.items():
            words = [
                settings[name].flag(name),
                *(settings[name].flags or ()),
                *[name.replace("_", " ")] * ("_" in name),
            ]
            words += [each for each in (value if isinstance(value, tuple) else [value]) if isinstance(each, str)]
            if any(word and re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", message) for word in words):
                error.args = (f"{message} ({words[0][2:]} is set in {self._config.path})",)
                return


def default_path() -> Path:
    from platformdirs import user_config_path

    return user_config_path("iris", appauthor=False, roaming=True) / "config.toml"


def _read(path: Path, settings: Mapping[str, Setting]) -> "ConfigFile":
    from iris_cli.cli.config_file import ConfigFile  # most commands have no file to parse

    return ConfigFile(path, settings)


def _under(above: Mapping[str, Any], saved: Mapping[str, Saved]) -> dict[str, Saved]:
    kept = {name: each for name, each in saved.items() if not _gives_way(name, saved, above)}
    if sweeps := kept.pop("sweep", None):
        fixed = set(map(plain, above))
        if left := tuple(each for each in sweeps.value if plain(each.partition("=")[0]) not in fixed):
            kept["sweep"] = sweeps._replace(value=left)
    return kept


def _gives_way(name: str, saved: Mapping[str, Saved], above: Mapping[str, Any]) -> bool:
    present = _present(above)
    if name in above or present.intersection(YIELDS_TO.get(name, ())):
        return True
    if name in ("width", "height") and "init" in present and saved[name].origin == FILE:  # it has a size of its own
        return True
    if name in OF_THE_MODEL and "model" in saved and above.get("model") not in (None, saved["model"].value):
        return True
    if not (own := override({}, _of_an_image({name: saved[name].value}))):
        return False
    merged = override(own, _of_an_image(above))
    return all(field not in merged or merged[field] != value for field, value in own.items())


def _unused_in_replay(source: str | None, backend: str | None) -> set[str]:
    """Another tool's image leaves the model open. The saved backend is kept for an image that it made."""
    if source is None:
        return DRAWING | WEIGHTS
    from iris_cli.images.formats import read_record

    with suppress(IrisError):
        return DRAWING | WEIGHTS | ({"backend"} if read_record(Path(source))["backend"] != backend else set())
    return DRAWING


def _present(values: Mapping[str, Any]) -> set[str]:
    """The names of those that are set, with `devices` and `copies` for several, and `stdout` for `-o -`."""
    more = {"devices": "," in (values.get("device") or ""), "stdout": values.get("output") == "-"}
    more["copies"] = (values.get("count") or 1) > 1
    return {name for name, value in {**values, **more}.items() if value is not False and value not in (None, "")}


def _of_an_image(values: Mapping[str, Any]) -> dict[str, Any]:
    """On a command line, `lora` is the model's."""
    return {name: value for name, value in values.items() if name in WRITTEN and name != "lora"}


def _without(values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}
