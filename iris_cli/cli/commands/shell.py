"""`iris shell`. cli/shell does the work."""

from typing import Any

from iris_cli.cli.flags import command
from iris_cli.cli.options import DisplayOptions
from iris_cli.model_settings import ModelSettings
from iris_cli.request import OUTPUT
from iris_cli.settings import File, Setting, declared, take

OWN = {
    "output": Setting(File("FOLDER"), OUTPUT, "Where every image goes. [a new temporary folder]", ("-o", "--output")),
    "verbose": declared(DisplayOptions)["verbose"],
}


@command(declared(ModelSettings), OWN)
def shell(flags: dict[str, Any]) -> int:
    """Keep a model warm, and make and edit images at a prompt."""
    model = ModelSettings(**take(ModelSettings, flags))

    from iris_cli.cli.shell.loop import run

    return run(model, flags.pop("output", None), flags.pop("verbose", False))
