"""`--keep-warm`: a private server in the background, which commands start, find and replace by themselves.

Every command asks whether there is one, so the rest of this package is imported only if there is.
"""

from typing import TYPE_CHECKING

from iris_cli.events import Callback, Notice
from iris_cli.model_settings import ModelSettings
from iris_cli.server.keep_warm import state

if TYPE_CHECKING:
    from iris_cli.images.metadata import Record
    from iris_cli.server.keep_warm.client import WarmClient


def connect(
    settings: ModelSettings, seconds: float | None, on_event: Callback, record: "Record | None" = None
) -> "WarmClient | None":
    """An executor to close after use, or None if the command is to work in its own process.

    Without `seconds`, a process that is warm already keeps its own. `record` is that of an image to replay.
    """
    if seconds == 0 or (seconds is None and not state.exists()):
        return None
    from iris_cli.server.keep_warm.client import WarmClient, Wish

    wish = Wish.of(settings, seconds, record)
    lease = wish.lease(on_event)
    return lease and WarmClient(wish, lease, on_event)


def make_room(on_event: Callback) -> None:
    """End a warm process that no command is using, before this one loads a model to keep."""
    if state.exists():
        from iris_cli.server.keep_warm.client import retire

        with state.locked(on_event):
            if (found := state.read()) and state.process(found) and retire(found):
                on_event(Notice("server", f"stopped the process that kept {found['model']} warm, to free its memory"))


def stop() -> str | None:
    """It returns the name of the model, if one was warm."""
    found = state.read()
    return found["model"] if found and state.end(found) else None


def status() -> str | None:
    if not (found := state.read()) or not (process := state.process(found)):
        return None
    minutes, seconds = divmod(found["seconds"], 60)
    idle = f"{minutes:g}m" * bool(minutes) + f"{seconds:g}s" * bool(seconds)
    return f"{found['model']} on {found['device']}, process {process.pid}; it ends after {idle} idle, or on `iris stop`"
