"""From declared settings to click's options, which `--help` shows in titled groups."""

from collections.abc import Callable, Mapping
from typing import Any

import click

from iris_cli.errors import UsageError
from iris_cli.request import SETTINGS
from iris_cli.settings import Choice, File, Number, Setting, Switch, Text, Whole, flag

GROUPS = (
    "Image",
    "Output",
    "Model",
    "Sampling",
    "Editing",
    "Tiling",
    "Batches",
    "Device and memory",
    "Server",
    "Display",
)


class Flag(click.Option):
    """Its value is None unless it was given, so that only then does it override a row or an image's record."""

    def __init__(self, name: str, setting: Setting) -> None:
        self.setting, kind = setting, setting.kind
        options: dict[str, Any] = {"is_flag": True, "default": None}
        if not isinstance(kind, Switch):
            options = {"multiple": True, "metavar": kind.metavar, "callback": self._read}
        if isinstance(kind, Choice):
            options["shell_complete"] = lambda _, __, start: [each for each in kind.names if each.startswith(start)]
        elif isinstance(kind, File):
            options["type"] = click.Path(readable=False)  # for shell completion
        declarations = [*(setting.flags or [flag(name)]), name]
        super().__init__(declarations, help=describe(setting), hidden=setting.group is None, **options)

    def _read(self, context: click.Context, _: object, texts: tuple[str, ...]) -> Any:
        name, kind = str(self.name), self.setting.kind
        if not texts or context.resilient_parsing:
            return None
        # A later number or choice may override an alias's or a script's. A second prompt or file would be lost.
        if isinstance(kind, Text | File) and not kind.repeatable and len(set(texts)) > 1:
            remedy = "put several prompts in a file, and pass -f FILE" if name == "prompt" else "keep one"
            raise UsageError(f"{self.setting.flag(name)} is given {len(texts)} times; {remedy}")
        return self.setting.read(name, texts if kind.repeatable else texts[-1])


class Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str | None, list[tuple[str, str]]] = {title: [] for title in GROUPS}
        for option in self.get_params(ctx):
            if row := option.get_help_record(ctx):
                groups.setdefault(option.setting.group if isinstance(option, Flag) else "Help", []).append(row)
        for title, rows in groups.items():
            if rows:
                with formatter.section(str(title)):
                    formatter.write_dl(rows)


# Settings of an image that the shell and the server take as flags, to be the defaults of all their images.
DEFAULTS = {name: SETTINGS[name] for name in ("base", "distilled", "metadata")}


def command(*tables: Mapping[str, Setting]) -> Callable[[Callable[[dict[str, Any]], int]], click.Command]:
    """A command with a flag for each of these settings. Its function takes the flags that were given."""

    def decorate(function: Callable[[dict[str, Any]], int]) -> click.Command:
        def call(**flags: Any) -> int:
            return function({name: value for name, value in flags.items() if value is not None})

        flags = [Flag(name, each) for table in tables for name, each in table.items() if each.flags != ()]
        return Command(function.__name__, params=[*flags], callback=call, help=function.__doc__)

    return decorate


def describe(setting: Setting) -> str:
    """Its help, with its range or its choices filled in."""
    kind = setting.kind
    if isinstance(kind, Whole | Number):
        return setting.help.format(f"{kind.low:g} to {kind.high:g}")
    return setting.help.format(", ".join(kind.names)) if isinstance(kind, Choice) else setting.help
