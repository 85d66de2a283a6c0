"""The actor. It takes wire requests and returns finished files, so it shares no folder with the driver."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from iris_cli.engine.loading import open_pipeline
from iris_cli.errors import IrisError
from iris_cli.events import Event, Notice
from iris_cli.images import formats
from iris_cli.images.metadata import Origin, Record, describe
from iris_cli.jobs.wire import WireRequest, unpack
from iris_cli.model_settings import ModelSettings
from iris_cli.version import __version__


class Notices(list[Notice]):
    """A callback that keeps them for the driver to show."""

    def __call__(self, event: Event) -> None:
        if isinstance(event, Notice):
            self.append(event)


class Worker:
    """Ray runs several calls at once, so that one image is compressed while the next is drawn.

    An IrisError is returned, not raised: Ray would wrap its one line in a traceback.
    """

    def __init__(self, setup: ModelSettings, folder: Path) -> None:
        with suppress(OSError):  # relative paths in the flags mean what they do to the driver, where they can
            os.chdir(folder)
        os.environ.pop("IRIS_MODEL", None)  # the driver's is in the setup
        self.thread, self.notices = ThreadPoolExecutor(1), Notices()
        self.pipeline = self.thread.submit(open_pipeline, setup, self.notices)

    def ready(self) -> tuple[str, Origin, Notices] | IrisError:
        try:
            return __version__, self.pipeline.result().origin, self.notices
        except IrisError as error:
            return error

    def describe(self, wire_request: WireRequest) -> Record | IrisError:
        try:
            pipeline, request = self.pipeline.result(), unpack(wire_request)
            pipeline.check(request)
            return describe(pipeline.resolve(request), pipeline.origin)
        except IrisError as error:
            return error

    def draw(
        self, wire_request: WireRequest, name: str
    ) -> tuple[Record, dict[str, float], list[float], bytes, Notices] | IrisError:
        notices = Notices()
        try:
            result = self.thread.submit(self.pipeline.result().generate, unpack(wire_request), notices).result()
            file = formats.encode(result.image, result.metadata, Path(name), result.request.metadata)
        except IrisError as error:
            return error
        return result.metadata, result.seconds, result.step_seconds, file, notices
