"""`iris serve`: its flags. iris_cli/server does the work."""

from typing import Any

import click

from iris_cli.cli.flags import given, setup_flags
from iris_cli.engine.loading import ModelSettings
from iris_cli.extras import require
from iris_cli.request import check_range


@click.command()
@setup_flags
@click.option("--host", default="127.0.0.1", help="Any address but loopback needs $IRIS_API_KEY. [127.0.0.1]")
@click.option("--port", default=8000, help="0 takes a free one. [8000]")
def serve(host: str, port: int, **flags: Any) -> None:
    """Keep a model warm for `iris generate --server` and for clients of OpenAI's images API."""
    setup = ModelSettings.take(given(flags))
    check_range("port", port, 0, 65535)
    require("serve", "`iris serve`")

    from iris_cli.server import serving

    serving.serve(setup, host, port)
