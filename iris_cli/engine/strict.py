"""`--strict`: whatever would change an image's pixels is an error."""

from iris_cli.errors import IrisError
from iris_cli.events import Callback, Event, Notice


def forbidden(fallback: str) -> IrisError:
    return IrisError(f"--strict forbids a fallback ({fallback}); remove its cause, or leave out --strict")


def strictly(on_event: Callback) -> Callback:
    """Each fallback is announced before it is taken, so raising at its notice stops it."""

    def check(event: Event) -> None:
        if isinstance(event, Notice) and event.topic == "fallback":
            raise forbidden(event.text)
        on_event(event)

    return check
