"""What a command line asks of a whole run, checked before anything slow is imported."""

import os
from dataclasses import dataclass
from typing import Any

from iris_cli.errors import UsageError
from iris_cli.jobs.destination import Destination
from iris_cli.jobs.executor import COUNT
from iris_cli.model_settings import ModelSettings
from iris_cli.request import IMAGE, OUTPUT, Request, override
from iris_cli.settings import File, Switch, Text, Whole, setting, take

BATCHES, SERVER, DISPLAY = "Batches", "Server", "Display"


@dataclass(frozen=True)
class DisplayOptions:
    verbose: bool = setting(
        False, Switch(), DISPLAY, "Also print the settings, and the time of each phase.", "-v", "--verbose"
    )
    quiet: bool = setting(
        False, Switch(), DISPLAY, "Print only errors, and notices that bear on the picture.", "-q", "--quiet"
    )
    json: bool = setting(False, Switch(), DISPLAY, "Print a JSON object for each image, in place of its path.")
    show: bool = setting(False, Switch(), DISPLAY, "Show each image in the terminal.")
    show_steps: bool = setting(False, Switch(), DISPLAY, "Show it after every step too.")
    zoom: int | None = setting(None, Whole(1, 16), DISPLAY, "Magnify what is shown, {} times. [1]")


@dataclass(frozen=True)
class Options:
    written: dict[str, Any]  # the settings of an image that were given
    model: ModelSettings
    display: DisplayOptions
    source: str | None = setting(
        None, File("IMAGE"), IMAGE, "Take the settings of an Iris image; flags override them.", "--from"
    )
    output: str | None = setting(
        None, File("PATH"), OUTPUT, "A .png, .jpg, .webp or .ppm file, or a folder. [a new name here]", "-o", "--output"
    )
    overwrite: bool = setting(
        False, Switch(), OUTPUT, "Replace whatever file is there; with --resume, only unfinished ones."
    )
    prompts: str | None = setting(
        None,
        File(),
        BATCHES,
        "A batch of prompts: text, CSV, TSV or JSON Lines. - is standard input.",
        "-f",
        "--prompts",
    )
    count: int = setting(1, COUNT.kind, BATCHES, COUNT.help)
    resume: bool = setting(False, Switch(), BATCHES, "Skip the batch's finished images.")
    server: str | None = setting(
        None, Text("URL"), SERVER, "Run on a warm `iris serve`; empty runs here. [$IRIS_SERVER]"
    )
    ray: str | None = setting(None, Text("ADDRESS"), SERVER, "Share out the images over a Ray cluster.")
    allow_large_images: bool = setting(False, Switch(), None, "iris.c's; always on here.")

    @classmethod
    def from_flags(cls, flags: dict[str, Any]) -> "Options":
        own, model = take(cls, flags), ModelSettings(**take(ModelSettings, flags))
        display = DisplayOptions(**take(DisplayOptions, flags))
        if "ray" not in own and "," not in (model.device or ""):
            own.setdefault("server", os.environ.get("IRIS_SERVER"))
        return cls(override({}, flags), model, display, **own)

    @property
    def shared_out(self) -> bool:
        return self.ray is not None or "," in (self.model.device or "")

    def __post_init__(self) -> None:
        described, display, device = self.written.keys() & {"prompt", "embeddings"}, self.display, self.model.device
        for wrong, message in (
            (not (described or self.prompts or self.source), 'nothing to draw; pass -p "a prompt", or -f FILE'),
            (described and self.prompts, "-f takes the place of a prompt; leave out one of the two"),
            (self.resume and not self.prompts, "--resume continues a batch; add -f FILE"),
            (display.verbose and display.quiet, "-v and -q contradict each other; keep one"),
            (display.zoom and not (display.show or display.show_steps), "--zoom needs --show or --show-steps"),
            (self.server and self.shared_out, "--server takes the place of --ray or a list of devices; keep one"),
            (display.show_steps and self.shared_out, "--show-steps can't follow several devices at once; use --show"),
            (self.ray == "", "--ray needs a cluster's address; pass HOST:PORT, or auto"),
            (
                self.ray and device not in (None, "cuda", "cpu"),
                "--ray takes all of a cluster's devices of one kind; pass --device cuda or cpu, or leave it out",
            ),
            (
                self.shared_out and device and not all(map(str.strip, device.split(","))),
                "--device has an empty entry; write the list as cuda:0,cuda:1",
            ),
        ):
            if wrong:
                raise UsageError(message)
        Destination(self.output)
        if not (self.prompts or self.source):  # else rows or an image supply the rest
            Request(**self.written)
