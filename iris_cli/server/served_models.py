"""The models that a server offers: the one that it was started with, and those in its model paths. One is open."""

import gc
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from starlette.exceptions import HTTPException

from iris_cli.engine.loading import open_pipeline
from iris_cli.errors import IrisError
from iris_cli.events import Callback, Event, Notice, ignore
from iris_cli.hub import assembly
from iris_cli.hub.catalog import short_name
from iris_cli.hub.model_paths import ModelPaths
from iris_cli.images import formats
from iris_cli.images.pictures import check_files
from iris_cli.jobs.wire import WireRequest, unpack
from iris_cli.model_settings import PARTS, ModelSettings
from iris_cli.request import Request
from iris_cli.result import Result
from iris_cli.server.protocol import shown
from iris_cli.version import __version__

LASTING_TOPICS = ("demo", "fallback", "license", "model")  # notices of a load that each client's user should see too


class OpenModel:
    def __init__(
        self, settings: ModelSettings, defaults: Mapping[str, Any], paths: ModelPaths | None, on_event: Callback
    ) -> None:
        """`defaults` are for requests that leave them open. Without `paths`, clients may name any file as a LoRA."""
        self.settings, self.defaults, self.paths = settings, defaults, paths
        self.notices: list[Notice] = []

        def note(event: Event) -> None:
            on_event(event)
            if isinstance(event, Notice) and event.topic in LASTING_TOPICS:
                slow = Notice("fallback", "the server runs on a slower backend than it could; see its log")
                self.notices.append(slow if paths and event.topic == "fallback" else event)  # its cause may name a path

        self.pipeline = open_pipeline(settings, note)
        self.name = self.pipeline.origin.model

    def about(self) -> dict[str, Any]:
        return {
            "iris": __version__,
            "model": self.name,
            "origin": self.pipeline.origin._asdict(),
            "finds_loras": not self.paths or bool(self.paths.folders),
            "notices": list(map(asdict, self.notices)),
            **shown(self.settings),
        }

    def read(self, fields: WireRequest) -> Request:
        """With its LoRAs as paths, and no tag left for the pipeline to follow."""
        request = unpack(fields, self.defaults)
        if not request.loras():
            return request
        own = [os.fspath(each) for each in self.settings.lora] if request.lora is None else []
        return replace(request, prompt=request.text, lora=own + self.find_loras(request.loras()))

    def find_loras(self, names: Sequence[str]) -> list[str]:
        if self.paths is None:
            return list(names)
        if names and not self.paths.folders:
            raise IrisError("this server has no LoRAs to choose from; start it with --model-path", "not_found")
        return ["{}:{}".format(*assembly.parse_lora(name, self.paths, names_only=True)) for name in names]

    def accept(self, fields: WireRequest, kind: str = "png") -> Request:
        """Refuse all that can be refused quickly, before the queue."""
        request = self.read(fields)
        self.pipeline.check(request)
        check_files(request)
        formats.check_fits(request, kind)
        return request

    def generate(
        self,
        request: Request,
        emit: Callback,
        previews: bool | Callable[[], bool] = False,
        coming: Sequence[Request] = (),
    ) -> Result:
        self.pipeline.anticipate(coming)
        return self.pipeline.generate(request, emit, previews=previews)


class ServedModels:
    def __init__(
        self,
        settings: ModelSettings,
        defaults: Mapping[str, Any],
        on_event: Callback,
        aliases: Sequence[str] = (),
        *,
        private: bool = False,
    ) -> None:
        """A private server's clients are its own user, so they may name files and be told of them."""
        self.settings, self.defaults, self.aliases = settings.with_named_model(), defaults, aliases
        self.paths, self.private = ModelPaths(settings.model_folders), private
        self.open = OpenModel(self.settings, defaults, None if private else self.paths, on_event)
        sources = self.open.pipeline.sources
        self.own_name, self.own_path = sources.name, sources.replaced.get("transformer", sources.folder)
        listed = () if private else self.paths.entries("transformer")
        self.first = next((each.name for each in listed if self._is_first(each.path)), self.own_name)
        self.open.name = self.chosen = self.first  # `chosen` is for the requests that name none

    def names(self) -> list[str]:
        return list(dict.fromkeys([self.first, *(entry.name for entry in self.paths.entries("transformer"))]))

    def find(self, name: object) -> str:
        """The listed name of the model that a request asks for."""
        if name is None or name in self.aliases:
            return self.chosen
        if isinstance(name, str):
            if name in (self.first, self.open.name):
                return name
            if found := self.paths.named(name):
                matches = [entry.name for entry in self.paths.entries("transformer") if entry.path in found]
                if len(matches) == 1 or name in matches:
                    return name if name in matches else matches[0]
            elif self.own_name in (name, short_name(name)):
                return self.first
            elif "*" in self.aliases:
                return self.chosen
        names = self.names()
        offered = ", ".join(names[:8]) + f" and {len(names) - 8} more" * (len(names) > 8)
        raise HTTPException(
            404,
            f"this server runs {offered}, not {str(name)[:80]!r}; "
            "ask for one by its listed name, name no model, or have the server answer to that name with --alias",
        )

    def switch_to(self, name: str) -> OpenModel:
        """If the model can't be opened, the one before it stays. Weights are loaded only with the first image."""
        if name != self.open.name:
            settings, defaults = self.settings, self.defaults
            if name != self.first:  # the flags that describe the first model don't hold for another
                unset: dict[str, Any] = dict.fromkeys(PARTS) | {"lora": ()}
                settings = replace(settings, model=str(self.paths.find(name, "transformer")), **unset)
                defaults = {key: value for key, value in defaults.items() if key not in ("base", "distilled")}
            assembly.assemble(assembly.choose(settings), ignore, download=False)
            opened = OpenModel(settings, defaults, self.paths, ignore)
            opened.name = name
            self.open = opened
            gc.collect()  # the old model's memory must be free before the new one's is planned
        return self.open

    @contextmanager
    def hiding_paths(self) -> Iterator[None]:
        """Errors name a file of the model paths only from there on."""
        try:
            yield
        except IrisError as error:
            for folder in () if self.private else self.paths.folders:
                error.args = (error.args[0].replace(f"{folder}{os.sep}", ""),)
            raise

    def _is_first(self, path: os.PathLike[str]) -> bool:
        return self.own_path is not None and self.own_path.samefile(path)
