"""`iris serve`. iris_cli/server does the work."""

from typing import Any

from iris_cli.cli.flags import DEFAULTS, command
from iris_cli.cli.options import SERVER, DisplayOptions
from iris_cli.extras import require
from iris_cli.model_settings import ModelSettings
from iris_cli.settings import Setting, Text, Whole, declared, take

OWN = {
    "host": Setting(Text("HOST"), SERVER, "Any address but loopback needs $IRIS_API_KEY. [127.0.0.1]"),
    "port": Setting(Whole(0, 65535), SERVER, "0 takes a free one. [8000]"),
}


@command(declared(ModelSettings), DEFAULTS, OWN)
def serve(flags: dict[str, Any]) -> int:
    """Keep a model warm for `iris generate --server` and for clients of OpenAI's images API."""
    model = ModelSettings(**take(ModelSettings, flags))
    require("serve", "`iris serve`")

    from iris_cli.cli.display import Display
    from iris_cli.server import protocol, serving

    key = protocol.api_key()
    with serving.listen(flags.pop("host", "127.0.0.1"), flags.pop("port", 8000), key) as listener:
        with Display(DisplayOptions()) as display:
            server = serving.open_server(model, flags, key, display, display.say)
        print(serving.url_of(listener), flush=True)
        server.run([listener])
    return 0
