"""`iris shell`. cli/shell does the work."""

from iris_cli.cli.config import Flags
from iris_cli.cli.flags import command
from iris_cli.cli.options import DisplayOptions, Options
from iris_cli.model_settings import ModelSettings
from iris_cli.request import FILES, OUTPUT, WRITTEN
from iris_cli.settings import File, Setting, Switch, declared, take

OWN = {
    "output": Setting(File("FOLDER"), OUTPUT, "Where every image goes. [a new temporary folder]", ("-o", "--output")),
    "overwrite": Setting(Switch(), OUTPUT, "Let !save replace any file."),
    **{name: declared(Options)[name] for name in ("wildcards", "format", "name")},
}
IMAGES = {name: each for name, each in WRITTEN.items() if name not in ("prompt", *FILES)}
SHOWN = {name: declared(DisplayOptions)[name] for name in ("verbose", "show", "show_steps", "zoom")}


@command(IMAGES, declared(ModelSettings), OWN, SHOWN)
def shell(flags: Flags) -> int:
    """Keep a model warm, and make and edit images at a prompt."""
    model = ModelSettings(**take(ModelSettings, flags))

    from iris_cli.cli.shell.loop import run

    own = {name: flags.pop(name) for name in OWN if name in flags}
    shown = take(DisplayOptions, flags)
    return run(model, flags.waiting() | flags, shown, **own)
