"""`iris config`. What it prints is a config file itself."""

import json
import os
import re
import sys
from typing import Any

import click

from iris_cli.cli.config import FLAGS, Config, Saved
from iris_cli.cli.flags import GROUPS, Command, Flag, all_settings
from iris_cli.settings import Duration, Setting, Switch
from iris_cli.text import UNSAFE, printable


@click.command("config", cls=Command, params=[Flag(name, each) for name, each in FLAGS.items()])
def show_config(**flags: Any) -> None:
    """Print each default, and where it comes from."""
    from iris_cli.cli.config_file import UNSAVED

    chosen = Config({name: value for name, value in flags.items() if value is not None}, all_settings)
    saved = chosen.saved(settings := all_settings(), {})
    state = "" if chosen.file else ", which doesn't exist"
    print(printable(f"# The config file is {chosen.path}{state}." if chosen.path else "# No config file is read."))
    if chosen.file and chosen.file.presets:
        print(f"# Its presets are {', '.join(map(_toml, chosen.file.presets))}.")
    for group in dict.fromkeys((*GROUPS, *(each.group for each in settings.values()))):
        names = [name for name, each in settings.items() if each.group == group and (group or name in saved)]
        if names := [name for name in names if name not in (*UNSAVED, *FLAGS)]:
            print(f"\n## {group or 'Other'}")
            print("\n".join(_line(name, settings[name], saved.get(name)) for name in names))


def _line(name: str, setting: Setting, saved: Saved | None) -> str:
    key = setting.flag(name).removeprefix("--").partition("/")[0]
    if saved is None:
        return f"{'# ' + key:<42}  # built in: {_built_in(name, setting)}"
    value = saved.value
    if saved.origin.startswith("$") and setting.kind.repeatable:
        value = value.split(os.pathsep)
    elif isinstance(setting.kind, Duration):
        value = f"{value / 60:g}m" if value % 60 == 0 else f"{value:g}s"
    return f"{f'{key} = {_toml(value)}':<42}  # {printable(saved.origin)}"


def _built_in(name: str, setting: Setting) -> str:
    if isinstance(setting.kind, Switch):
        return _toml(name == "mmap")
    stated = re.search(r"\[(?:\$\w+(?:, or )?)?([^\[]*)\]$", setting.help)
    return (stated and stated[1]) or "none"


def _toml(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, str) and "'" not in value and all(map(_prints, value)):
        return f"'{value}'"
    return "".join(char if _prints(char) else f"\\U{ord(char):08x}" for char in json.dumps(value, ensure_ascii=False))


def _prints(char: str) -> bool:
    return not UNSAFE.match(char) and bool(char.encode(sys.getfilesystemencoding(), "ignore"))
