"""What a command line asks of a whole run, checked before anything slow is imported."""

import os
from dataclasses import dataclass, fields, replace
from typing import Any

from iris_cli.engine.loading import ModelSettings
from iris_cli.errors import UsageError
from iris_cli.jobs.destination import Destination
from iris_cli.request import MAX_COUNT, RANGES, Request, check_range, fields_from_flags


def with_named_model(setup: ModelSettings) -> ModelSettings:
    """With $IRIS_MODEL spelt out, for a process that has another environment."""
    return replace(setup, model=os.environ.get("IRIS_MODEL") or None) if setup.model is None else setup


@dataclass(frozen=True)
class Options:
    settings: dict[str, Any]  # the request's fields that were given
    destination: Destination
    setup: ModelSettings
    prompts: str | None = None
    source: str | None = None
    resume: bool = False
    count: int = 1
    verbose: bool = False
    quiet: bool = False
    json: bool = False
    show: bool = False
    show_steps: bool = False
    zoom: int | None = None
    server: str | None = None
    ray: str | None = None

    @classmethod
    def from_flags(cls, flags: dict[str, Any]) -> "Options":
        own = {field.name: flags.pop(field.name) for field in fields(cls) if field.name in flags}
        destination, setup = Destination(flags.pop("output", None)), ModelSettings.take(flags)
        if "ray" not in own and "," not in (setup.device or ""):
            own.setdefault("server", os.environ.get("IRIS_SERVER"))
        return cls(fields_from_flags(flags), destination, setup, **own)

    @property
    def shared_out(self) -> bool:
        return self.ray is not None or "," in (self.setup.device or "")

    def __post_init__(self) -> None:
        described = "prompt" in self.settings or "embeddings" in self.settings
        for wrong, message in (
            (not (described or self.prompts or self.source), 'nothing to draw; pass -p "a prompt", or -f FILE'),
            (described and self.prompts, "-f takes the place of a prompt; leave out one of the two"),
            (self.resume and not self.prompts, "--resume continues a batch; add -f FILE"),
            (self.verbose and self.quiet, "-v and -q contradict each other; keep one"),
            (self.zoom is not None and not (self.show or self.show_steps), "--zoom needs --show or --show-steps"),
            (self.server and self.shared_out, "--server takes the place of --ray or a list of devices; keep one"),
            (self.show_steps and self.shared_out, "--show-steps can't follow several devices at once; use --show"),
            (self.ray == "", "--ray needs a cluster's address; pass HOST:PORT, or auto"),
            (
                self.ray and self.setup.device not in (None, "cuda", "cpu"),
                "--ray takes all of a cluster's devices of one kind; pass --device cuda or cpu, or leave it out",
            ),
            (
                self.shared_out and self.setup.device and not all(map(str.strip, self.setup.device.split(","))),
                "--device has an empty entry; write the list as cuda:0,cuda:1",
            ),
        ):
            if wrong:
                raise UsageError(message)
        check_range("count", self.count, 1, MAX_COUNT)
        if self.zoom is not None:
            check_range("zoom", self.zoom, 1, 16)
        for name in RANGES.keys() & self.settings.keys():
            check_range(name, self.settings[name], *RANGES[name])
        if not (self.prompts or self.source):  # else rows or an image supply the rest
            Request(**self.settings)
