"""`iris shell`. cli/shell does the work."""

from typing import Any

from iris_cli.cli.flags import DEFAULTS, command
from iris_cli.cli.options import DisplayOptions
from iris_cli.model_settings import ModelSettings
from iris_cli.request import OUTPUT
from iris_cli.settings import File, Setting, Switch, declared, take

OWN = {
    "output": Setting(File("FOLDER"), OUTPUT, "Where every image goes. [a new temporary folder]", ("-o", "--output")),
    "overwrite": Setting(Switch(), OUTPUT, "Let !save replace any file."),
    "verbose": declared(DisplayOptions)["verbose"],
}


@command(declared(ModelSettings), DEFAULTS, OWN)
def shell(flags: dict[str, Any]) -> int:
    """Keep a model warm, and make and edit images at a prompt."""
    model = ModelSettings(**take(ModelSettings, flags))

    from iris_cli.cli.shell.loop import run

    output, overwrite, verbose = flags.pop("output", None), flags.pop("overwrite", False), flags.pop("verbose", False)
    return run(model, flags, output, overwrite, verbose)
