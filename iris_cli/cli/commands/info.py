"""`iris info`."""

import json
from pathlib import Path

import click

from iris_cli.request import map_files, unlike_defaults
from iris_cli.text import printable


@click.command()
@click.argument("image")
@click.option("--json", "as_json", is_flag=True, help="Print the image's own record.")
def info(image: str, as_json: bool) -> None:
    """Print an image's settings, and the command that makes it again."""
    from iris_cli.images import formats, replay

    record = formats.read_record(Path(image))
    if as_json:
        print(json.dumps(record))
        return
    shown = unlike_defaults(map_files(record["settings"], lambda entry, _: entry["name"]))
    shown |= {
        name: record[name] for name in ("model", "backend", "device", "dtype", "quantize", "iris") if record[name]
    }
    for name, value in (*shown.items(), *replay.file_flags(record)):
        print(f"{name.replace('_', ' '):<16}{printable(', '.join(value) if name == 'inputs' else str(value))}")
    print(f"\n{replay.command(record)}")
