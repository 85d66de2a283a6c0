"""`iris stop`."""

import click

from iris_cli.text import printable


@click.command()
def stop() -> int:
    """End what --keep-warm left running, and free its memory."""
    from iris_cli.server import keep_warm

    print(f"stopped {printable(model)}" if (model := keep_warm.stop()) else "no model is being kept warm")
    return 0
