"""Carry a callback's exception past the engine's own handlers, which would take it for a fault and try again."""

from collections.abc import Callable
from typing import TypeVar

from iris_cli.events import Callback, Event, ignore

T = TypeVar("T")


class Cancelled(BaseException):
    """It unwinds the work in place of the callback's exception."""


class CallbackGuard:
    def __init__(self) -> None:
        self.raised: list[BaseException] = []

    def wrap(self, on_event: Callback) -> Callback:
        def emit(event: Event) -> None:
            try:
                if not self.raised:
                    return on_event(event)
            except BaseException as error:
                self.raised.append(error)
            raise Cancelled

        return ignore if on_event is ignore else emit

    def run(self, work: Callable[[], T]) -> T:
        """Whatever became of the work, it raises what a wrapped callback raised, in this thread or another."""
        self.raised.clear()
        try:
            result = work()
        except BaseException:
            if not self.raised:
                raise
        if self.raised:
            raise self.raised.pop()
        return result
