"""From declared settings to click's options, which `--help` shows in titled groups."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import click

from iris_cli.cli.config import FLAGS, GROUP, Config, Flags
from iris_cli.errors import IrisError, UsageError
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
    GROUP,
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
        if kind.metavar.startswith("["):  # its value may be left out
            options |= {"is_flag": False, "flag_value": ""}
        spellings = list(setting.flags or [flag(name)])
        self.unlisted = isinstance(kind, Switch) and not name.startswith("no_") and "/" not in spellings[-1]
        if self.unlisted:  # --no-NAME undoes a switch that is saved, or in an image's record
            spellings.append(f" /--no-{setting.flag(name)[2:]}")
        super().__init__([*spellings, name], help=describe(setting), hidden=setting.group is None, **options)

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        row = super().get_help_record(ctx)
        return (row[0].partition(" / ")[0], row[1]) if row and self.unlisted else row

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


def command(
    *tables: Mapping[str, Setting], saved: Collection[str] | None = None
) -> Callable[[Callable[[Flags], int]], click.Command]:
    """A command with a flag for each of these settings. Its function takes those that were given, or are saved.

    `saved` names the settings that it takes from the config file, if that isn't all of them.
    """
    settings = {name: each for table in (*tables, FLAGS) for name, each in table.items() if each.flags != ()}

    def decorate(function: Callable[[Flags], int]) -> click.Command:
        def call(**values: Any) -> int:
            typed = {name: value for name, value in values.items() if value is not None}
            chosen = Config(typed, lambda: all_settings() | settings)
            flags = Flags(typed, chosen, settings if saved is None else saved)
            try:
                return function(flags)
            except IrisError as error:
                flags.explain(error, settings)
                raise

        options = [Flag(name, each) for name, each in settings.items()]
        return Command(function.__name__, params=[*options], callback=call, help=function.__doc__)

    return decorate


def all_settings() -> dict[str, Setting]:
    """Those of every command. Where two declare one name, it is the first one's."""
    root, settings = click.get_current_context().find_root().command, dict[str, Setting]()
    assert isinstance(root, click.Group)
    for option in (option for each in root.commands.values() for option in each.params if isinstance(option, Flag)):
        settings.setdefault(str(option.name), option.setting)
    return settings


def describe(setting: Setting) -> str:
    """Its help, with its range or its choices filled in."""
    kind = setting.kind
    if isinstance(kind, Whole | Number):
        return setting.help.format(f"{kind.low:g} to {kind.high:g}")
    return setting.help.format(", ".join(kind.names)) if isinstance(kind, Choice) else setting.help
