"""`iris shell`: its flags. iris_cli/shell does the work."""

from typing import Any

import click

from iris_cli.cli.flags import given, option, setup_flags, switch
from iris_cli.engine.loading import ModelSettings


@click.command()
@setup_flags
@option("-o", "--output", metavar="FOLDER", about="Where every image goes. [a new temporary folder]")
@switch("-v", "--verbose", about="Print the configuration and each phase's and step's time.")
def shell(output: str | None, verbose: bool | None, **flags: Any) -> int:
    """Keep a model warm, and make and edit images at a prompt."""
    setup = ModelSettings.take(given(flags))

    from iris_cli.cli.shell.loop import run

    return run(setup, output, bool(verbose))
