"""What a callback is told while an image is made. Raising from the callback cancels the image."""

import base64
import io
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class Phase:
    """A phase begins: load, text, encode, denoise or decode."""

    name: str
    steps: int = 1


@dataclass(frozen=True)
class Step:
    """Denoising step `index`, counted from 1, is done."""

    index: int
    total: int


@dataclass(frozen=True)
class Block:
    """Block `index` of this phase or step, counted from 1, is done."""

    index: int
    total: int


@dataclass(frozen=True)
class Preview:
    """The picture as it is expected to end, after step `step`."""

    step: int
    image: "Image"


@dataclass(frozen=True)
class Download:
    """Bytes fetched from the hub so far."""

    done: int
    total: int


@dataclass(frozen=True)
class Notice:
    """A line for the user.

    Its topic is one of `PICTURE_TOPICS`, or backend, cluster, demo, download, license, memory, plan, server or shell.
    """

    topic: str
    text: str

    @property
    def bears_on_picture(self) -> bool:
        return self.topic in PICTURE_TOPICS


PICTURE_TOPICS = ("fallback", "model", "output", "picture", "replay")
Event = Phase | Step | Block | Preview | Download | Notice
Callback = Callable[[Event], None]


def ignore(event: Event) -> None:
    """The callback of a caller that gave none."""


def as_json(event: Event) -> dict[str, Any]:
    """Its line in the stream of the server and of `--events`."""
    if not isinstance(event, Preview):
        return {"event": type(event).__name__.lower(), **asdict(event)}
    event.image.save(png := io.BytesIO(), "PNG", compress_level=1)
    return {"event": "preview", "step": event.step, "data": base64.b64encode(png.getvalue()).decode()}
