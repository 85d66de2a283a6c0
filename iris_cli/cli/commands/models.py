"""`iris models` and `iris download`."""

import click

from iris_cli.cli.options import DisplayOptions
from iris_cli.hub.catalog import DEMO_DRAWS, KNOWN


@click.command()
def models() -> None:
    """List the models that Iris knows by name."""
    from iris_cli.hub import repos

    rows = [("name", "size", "licence", "downloaded", "")]
    for name, known in KNOWN.items():
        state = "built in" if not known.repo else "yes" if repos.cached(known.repo) else "no"
        rows.append((name, repos.size_text(known.gigabytes * 1e9), known.license, state, known.about))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print(f"\n{DEMO_DRAWS}")


@click.command()
@click.argument("name")
def download(name: str) -> None:
    """Fetch the files that Iris reads of a model, and print their folder."""
    from iris_cli.cli.display import Display
    from iris_cli.hub import repos

    with Display(DisplayOptions()) as display:
        folder = repos.locate(name, display).folder
    print(folder)
