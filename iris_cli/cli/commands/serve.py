"""`iris serve`. iris_cli/server does the work."""

import re
from typing import Any

from iris_cli.cli.flags import command
from iris_cli.cli.options import SERVER, DisplayOptions
from iris_cli.errors import UsageError
from iris_cli.model_settings import ModelSettings
from iris_cli.request import SETTINGS
from iris_cli.settings import Kind, Setting, Text, Whole, declared, take


class Texts(Kind):
    repeatable, wanted = True, "a list of texts"

    def __init__(self, metavar: str) -> None:
        self.metavar = metavar

    def convert(self, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    def accepts(self, value: object) -> bool:
        return isinstance(value, list | tuple) and all(map(Text().accepts, value))


# Settings of an image, for the requests that leave them open.
DEFAULTS = {name: SETTINGS[name] for name in ("base", "distilled", "metadata")}
OWN = {
    "host": Setting(Text("HOST"), SERVER, "Any address but loopback needs $IRIS_API_KEY. [127.0.0.1]"),
    "port": Setting(Whole(0, 65535), SERVER, "0 takes a free one. [8000]"),
    "alias": Setting(Texts("NAME"), SERVER, "Answer to this model name too, or with * to any; repeatable."),
    "allow_origin": Setting(Texts("URL"), SERVER, "Let the web pages of this site call the server; repeatable."),
}


@command(declared(ModelSettings), DEFAULTS, OWN)
def serve(flags: dict[str, Any]) -> int:
    """Serve a model to `iris generate --server`, and to clients of OpenAI's and AUTOMATIC1111's APIs."""
    model = ModelSettings(**take(ModelSettings, flags))
    origins, aliases = list(map(_origin, flags.pop("allow_origin", ()))), flags.pop("alias", ())

    from iris_cli.cli.display import Display
    from iris_cli.hub import assembly
    from iris_cli.server import keep_warm, protocol, serving
    from iris_cli.server.middleware import Access
    from iris_cli.server.served_models import ServedModels

    access = Access(protocol.api_key(), origins)
    with serving.listen(flags.pop("host", "127.0.0.1"), flags.pop("port", 8000), access.key) as listener:
        with Display(DisplayOptions()) as display:
            assembly.choose(model)  # a mistyped name shouldn't cost the model that is warm
            keep_warm.make_room(display)
            server = serving.open_server(ServedModels(model, flags, display, aliases), access, display, display.say)
        print(serving.url_of(listener), flush=True)
        server.run([listener])
    return 0


def _origin(url: str) -> str:
    """A page's address as browsers name its site."""
    found = re.fullmatch(r"([a-z][a-z\d+.-]*://(?:[a-z\d_.-]+|\[[a-f\d:]+\])(?::\d+)?)([/?#].*)?", url.strip().lower())
    if not found:
        raise UsageError(f"--allow-origin must name one site, such as http://localhost:3000, not {url[:80]!r}")
    return found[1].removesuffix(":443" if found[1].startswith("https:") else ":80")
