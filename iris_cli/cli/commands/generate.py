"""`iris generate`. Its flags follow from the declared settings, and cli/generate_run.py does the work."""

import sys
from typing import Any

from iris_cli.cli.commands.shell import shell
from iris_cli.cli.flags import command
from iris_cli.cli.options import DisplayOptions, Options
from iris_cli.jobs.destination import Destination
from iris_cli.model_settings import ModelSettings
from iris_cli.request import WRITTEN
from iris_cli.settings import declared


@command(WRITTEN, declared(Options), declared(ModelSettings), declared(DisplayOptions))
def generate(flags: dict[str, Any]) -> int:
    """Make images from a prompt, or from a file of them."""
    if _means_the_shell(flags):
        assert shell.callback
        return int(shell.callback(**flags))
    options = Options.from_flags(flags)

    from iris_cli.cli.generate_run import run

    return run(options)


def _means_the_shell(flags: dict[str, Any]) -> bool:
    """A model and no prompt, at a terminal, as in iris.c."""
    fits = flags.keys() <= {parameter.name for parameter in shell.params} and not Destination(flags.get("output")).file
    return "model" in flags and fits and sys.stdin.isatty() and sys.stdout.isatty()
