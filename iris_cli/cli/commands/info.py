"""`iris info`."""

import json
from pathlib import Path

import click

from iris_cli.request import unlike_defaults
from iris_cli.text import printable


@click.command()
@click.argument("image", type=click.Path(readable=False))
@click.option("--json", "as_json", is_flag=True, help="Print the image's own record.")
def info(image: str, as_json: bool) -> None:
    """Print an image's settings, and the command that makes it again."""
    from iris_cli.images import formats
    from iris_cli.images.replay import Replay

    replay = Replay(Path(image))
    if as_json:
        print(json.dumps(json.loads(formats.stored_record(replay.image))))
        return
    shown, record = unlike_defaults(replay.shown_settings()), replay.record
    shown |= {
        name: record[name]
        for name in ("model", "backend", "route", "device", "dtype", "quantize", "iris")
        if record[name]
    }
    for name, value in (*shown.items(), *replay.file_flags()):
        text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
        print(f"{name.replace('_', ' '):<16}{printable(text)}")
    print(f"\n{replay.command()}")
