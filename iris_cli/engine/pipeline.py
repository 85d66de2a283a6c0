"""A request in, an image out."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from iris_cli.engine.generation import Generation
from iris_cli.engine.memory_plan import GIB, Needs
from iris_cli.engine.placement import Placement
from iris_cli.engine.prompts import Prompts
from iris_cli.engine.timeline import Timeline
from iris_cli.errors import IrisError, UsageError
from iris_cli.events import Callback, Notice, ignore
from iris_cli.hub import assembly
from iris_cli.hub.catalog import DEMO
from iris_cli.images import canvas, metadata
from iris_cli.images.pictures import check_files
from iris_cli.kernels.backends import DTYPE_NAMES, open_backend
from iris_cli.kernels.contract import F32
from iris_cli.kernels.runtime.device import is_out_of_memory
from iris_cli.model_settings import ModelSettings, Name
from iris_cli.models.families.model import open_model
from iris_cli.request import Request, random_seed
from iris_cli.result import Result

TILE = 512
WHOLE_PIXELS = 2048 * 2048  # above this the VAE runs in tiles, whatever the memory
TEXT_ROWS = 512  # plans allow for a multiple of this, so that most prompts share one


class Pipeline:
    """One model on one device. Opening it checks the files; the first image loads the weights, which stay if they fit.

    It makes one image at a time: don't share it between threads without a lock.
    """

    def __init__(self, model: Name | None = None, *, on_event: Callback = ignore, **options: Any) -> None:
        """The options are the fields of `ModelSettings`."""
        settings, self._on_event = ModelSettings(model, **options), on_event
        choice, quantize, max_memory = assembly.choose(settings), settings.quantize, settings.max_memory
        backend, dtype = settings.backend or "auto", settings.dtype or "auto"
        self._ops = ops = open_backend(
            backend, settings.device, dtype, lambda text: on_event(Notice("backend", text)), quantize
        )
        sources, name = assembly.assemble(choice, on_event)
        self._model = opened = open_model(sources)
        self._placement = Placement(opened, ops, settings.mmap, None if max_memory is None else int(max_memory * GIB))
        self._prompts = Prompts(opened, ops)
        self._coming: list[Request] = []
        files = metadata.note_files(sources, opened.digests)
        self.origin = metadata.Origin(
            name, opened.fingerprint, ops.name, ops.device.type, DTYPE_NAMES[ops.dtype], quantize, files
        )
        if sources.folder:
            metadata.remember_model(opened.fingerprint, sources.folder)
        if sources.folder == DEMO:
            on_event(Notice("demo", "the demo is a toy that draws only emoji, materials and shapes; see `iris models`"))
        if self._model.license_note and not settings.no_license_info:
            on_event(Notice("license", f"{name} {self._model.license_note}"))

    def generate(self, request: Request, on_event: Callback | None = None, *, previews: bool = False) -> Result:
        """Make one image. `on_event` replaces the pipeline's own callback; each preview costs a decode."""
        try:
            with self._ops.device.active():
                return self._generate(request, Timeline(self._ops, on_event or self._on_event), previews)
        except FloatingPointError:
            remedy = "pass --dtype f32" if self._ops.dtype != F32 else "the model's files or the embeddings are damaged"
            raise IrisError(f"the result is not finite (NaN or infinity), so no image was made; {remedy}") from None
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                remedy = "pass a smaller size or fewer references, or close other programs"
                raise IrisError(f"{self._ops.device} ran out of memory on every plan; {remedy}") from None
            raise

    def anticipate(self, requests: Iterable[Request]) -> None:
        """Name the requests that follow the next one. Where memory is short, their prompts are encoded with its own."""
        self._coming = list(requests)

    def resolve(self, request: Request) -> Request:
        """The request as `generate` would run it, with nothing left open."""
        return self._frame(request, ignore)[0]

    def check(self, request: Request) -> None:
        """Raise if this model can't do what the request asks. It reads no file."""
        self._settle(request)

    def _settle(self, request: Request) -> Request:
        """The request with the model's choices filled in, apart from the size and tiling, which need its pictures."""
        steps, guidance = self._model.defaults(self._model.distilled and not request.base)
        guidance = float(request.guidance or guidance)
        if request.negative_prompt and guidance == 1:
            raise UsageError("a negative prompt has no effect at guidance 1; leave it out, or add --guidance 2 or so")
        if request.inputs and self._model.no_references:
            raise UsageError(self._model.no_references)
        strength = request.strength
        if request.init is not None and strength is None:
            strength = 0.75 if request.mask is None else 1.0
        seed = random_seed() if request.seed in (None, -1) else request.seed
        return replace(request, steps=request.steps or steps, guidance=guidance, strength=strength, seed=seed)

    def _frame(self, request: Request, emit: Callback) -> tuple[Request, canvas.Frame]:
        """The request with nothing left open, and its pictures."""
        request, model = self._settle(request), self._model
        check_files(request)
        limits = canvas.Limits(model.size, model.vae.patch, model.reference_pixels(len(request.inputs)))
        frame = canvas.frame(request, limits, lambda text: emit(Notice("picture", text)))
        (width, height), tile = frame.size, request.vae_tile_size
        if request.vae_tiling or width * height > WHOLE_PIXELS:
            tile = tile or TILE
        return replace(request, width=width, height=height, vae_tiling=tile is not None, vae_tile_size=tile), frame

    def _generate(self, request: Request, timeline: Timeline, previews: bool) -> Result:
        coming, self._coming = self._coming, []
        request, frame = self._frame(request, timeline.emit)
        record, prompts = metadata.describe(request, self.origin), self._prompts
        given = [] if request.embeddings is None else [prompts.read_embeddings(Path(request.embeddings))]
        own = _prompts_of(request)
        unseen = prompts.unseen(own, timeline.emit)

        known = (prompts.kept.get(prompt, prompts.ahead.get(prompt, ())) for prompt in own)
        rows = TEXT_ROWS * math.ceil(max(len(text) for text in (*given, *unseen.values(), *known)) / TEXT_ROWS)
        pixels, areas = math.prod(frame.canvas), [math.prod(image.size) for image in frame.references]
        encoded = max([*areas, pixels * (frame.init is not None)])
        tokens = (pixels + sum(areas)) // self._model.vae.patch**2
        needs = Needs(rows, tokens, pixels, encoded, bool(areas), request.vae_tile_size, previews)
        phases = ["text"] * bool(unseen) + ["encoder"] * bool(encoded) + ["transformer", "decoder"]
        self._placement.begin(needs, phases, (request.steps or 0) * (len(own) + len(given)), timeline)

        generation = Generation(self._placement, request, frame, timeline)
        if unseen:
            generation.read(prompts, own, unseen, self._prompts_ahead(coming))
        references, clean = generation.encode()
        latent = generation.denoise(
            lambda: [*map(self._ops.upload, given), *prompts.texts(own)], references, clean, previews
        )
        return Result(generation.decode(latent), request, record, *timeline.finish())

    def _prompts_ahead(self, coming: Iterable[Request]) -> Iterator[str]:
        for request in coming:
            with suppress(UsageError):  # it is raised when that request's turn comes
                yield from _prompts_of(self._settle(request))


def _prompts_of(request: Request) -> list[str]:
    return [request.prompt] * (request.embeddings is None) + [request.negative_prompt] * (request.guidance != 1)
