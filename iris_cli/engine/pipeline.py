"""A request in, an image out."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from PIL import Image

from iris_cli.engine.defaults import settle
from iris_cli.engine.generation import Generation
from iris_cli.engine.memory_plan import GIB
from iris_cli.engine.placement import Placement
from iris_cli.engine.prompts import Prompts
from iris_cli.engine.timeline import Timeline
from iris_cli.errors import FatalError, IrisError, UsageError
from iris_cli.events import Callback, Notice, ignore
from iris_cli.hub import assembly
from iris_cli.hub.catalog import DEMO
from iris_cli.images import format1, inputs, locations, metadata, saving
from iris_cli.images.canvas import Canvas, Limits, make_canvas, output_size
from iris_cli.images.pictures import check_files
from iris_cli.kernels.backends import DTYPE_NAMES, open_backend
from iris_cli.kernels.contract import F32
from iris_cli.kernels.runtime.device import is_out_of_memory
from iris_cli.model_settings import ModelSettings, Name
from iris_cli.models.families.model import open_model
from iris_cli.models.families.stages import Workload
from iris_cli.models.loading.storage import digest
from iris_cli.request import InputFile, Request
from iris_cli.result import Result

TILE = 512
WHOLE_PIXELS = 2048 * 2048  # above this the VAE runs in tiles, whatever the memory
TEXT_ROWS = 512  # plans allow for a multiple of this, so that most prompts share one


class Pipeline:
    """One model on one device. Opening it checks the files; the first image loads the weights, which stay if they fit.

    It makes one image at a time: don't share it between threads without a lock.
    """

    origin: metadata.Origin

    def __init__(self, model: Name | None = None, *, on_event: Callback = ignore, **options: Any) -> None:
        """The options are the fields of `ModelSettings`."""
        settings, self._on_event = ModelSettings(model, **options), on_event
        choice, limit = assembly.choose(settings), settings.max_memory
        self._ops = open_backend(
            settings.backend or "auto",
            settings.device,
            settings.dtype or "auto",
            lambda text: on_event(Notice("backend", text)),
            settings.quantize,
            on_fallback=lambda text: on_event(Notice("fallback", text)),
        )
        sources = assembly.assemble(choice, on_event)
        self._model = opened = open_model(sources)
        self._placement = Placement(opened, self._ops, settings.mmap, None if limit is None else int(limit * GIB))
        self._prompts = Prompts(opened, self._ops)
        self._coming: list[Request] = []
        self.set_loras(settings.lora)
        if not sources.named and opened.variant.distilled is not None and opened.variant.reason:
            on_event(Notice("model", f"{opened.variant.reason}; --base or --distilled overrides that"))
        if sources.folder == DEMO:
            on_event(Notice("demo", "the demo is a toy that draws only emoji, materials and shapes; see `iris models`"))
        if opened.license_note and not settings.no_license_info:
            on_event(Notice("license", f"{sources.name} {opened.license_note}"))

    def set_loras(self, loras: Sequence[Name]) -> None:
        """Use these LoRAs, each as `PATH[:SCALE]`, from the next image on. The model's own weights stay loaded."""
        model, ops, sources = self._model, self._ops, self._model.sources
        laid = model.read_loras([assembly.parse_lora(os.fspath(each)) for each in loras])
        self._placement.set_loras(laid)
        self._prompts.key_by(laid.fingerprint)
        files = [metadata.file_entry(part, path, model.fingerprints[part]) for part, path in sources.replaced.items()]
        files += [metadata.file_entry("lora", each.path, each.fingerprint, scale=each.scale) for each in laid.files]
        self.origin = metadata.Origin(
            model=sources.name,
            local=sources.local,
            fingerprint=digest(*model.fingerprints.values(), laid.fingerprint),
            parts=model.fingerprints | {"lora": laid.fingerprint},
            backend=ops.name,
            route=ops.route,
            device=ops.device.type,
            dtype=DTYPE_NAMES[ops.dtype],
            quantize=ops.quantize,
            files=files,
            format1=format1.describe(model, laid.files),
        )
        if sources.folder:
            locations.remember("models", self.origin.fingerprint, sources.folder)

    def generate(self, request: Request, on_event: Callback | None = None, *, previews: bool = False) -> Result:
        """Make one image. `on_event` replaces the pipeline's own callback; each preview costs a decode."""
        self._check_weights()
        try:
            with self._ops.device.active():
                return self._generate(request, Timeline(self._ops, on_event or self._on_event), previews)
        except FloatingPointError:
            tried_f32 = self._ops.without_f16().dtype == F32
            remedy = "the model's files or the embeddings are damaged" if tried_f32 else "pass --dtype f32"
            raise IrisError(f"the result is not finite (NaN or infinity), so no image was made; {remedy}") from None
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                remedy = "pass a smaller size or fewer references, or close other programs"
                raise IrisError(f"{self._ops.device} ran out of memory on every plan; {remedy}") from None
            raise
        finally:
            self._check_weights()

    def anticipate(self, requests: Iterable[Request]) -> None:
        """Name the requests that follow the next one. Where memory is short, their prompts are encoded with its own."""
        self._coming = list(requests)

    def resolve(self, request: Request) -> Request:
        """The request as `generate` would run it, with nothing left open."""
        request = settle(self._model, request)
        check_files(request)
        return _sized(request, output_size(request, self._limits(request)))

    def check(self, request: Request) -> None:
        """Raise if this model can't do what the request asks. It reads no file."""
        for prompt in _prompts_of(settle(self._model, request)):
            self._model.tokenizer.encode(prompt)

    def _check_weights(self) -> None:
        for file in (*self._model.mapped_files(), *(each.stored.file for each in self._placement.loras.files)):
            if file.has_changed():
                raise FatalError(
                    f"{file.path.name} was written to while it was loaded; start Iris again to load it anew"
                )

    def _limits(self, request: Request) -> Limits:
        return Limits(self._model.size, self._model.vae.patch, self._model.reference_pixels(len(request.inputs)))

    def _generate(self, request: Request, timeline: Timeline, previews: bool) -> Result:
        coming, self._coming = self._coming, []
        request = settle(self._model, request)
        check_files(request)
        loaded = inputs.load(request)  # once, so that the record's hashes are those of what is drawn from
        canvas = make_canvas(loaded, self._limits(request), lambda text: timeline.emit(Notice("picture", text)))
        loaded = _sized(loaded, canvas.size)
        image = canvas.unchanged() if request.strength == 0 else self._draw(loaded, canvas, coming, timeline, previews)
        record = metadata.describe(loaded, self.origin)
        return Result(image, _sized(request, canvas.size), record, *timeline.finish(), saving.save_result)

    def _draw(
        self, request: Request, canvas: Canvas, coming: list[Request], timeline: Timeline, previews: bool
    ) -> Image.Image:
        prompts, own = self._prompts, _prompts_of(request)
        given = [prompts.read_embeddings(request.embeddings)] if isinstance(request.embeddings, InputFile) else []
        unseen = prompts.unseen(own)

        known = (prompts.kept.get(prompt, prompts.ahead.get(prompt, ())) for prompt in own)
        pixels, areas = math.prod(canvas.padded_size), [math.prod(image.size) for image in canvas.references]
        workload = Workload(
            text_tokens=TEXT_ROWS * math.ceil(max(map(len, (*given, *unseen.values(), *known))) / TEXT_ROWS),
            tokens=(pixels + sum(areas)) // self._model.vae.patch**2,
            pixels=pixels,
            encoded_pixels=max([*areas, pixels * (canvas.init is not None)]),
            references=bool(areas),
            passes=len(own) + len(given),
            tile=request.vae_tile_size,
            previews=previews,
        )
        skipped = ["text"] * (not unseen) + ["encoder"] * (not workload.encoded_pixels)
        self._placement.begin(workload, skipped, request.steps or 0, timeline)

        generation = Generation(self._placement, request, canvas, timeline)
        if unseen:
            generation.encode_prompts(prompts, own, unseen, self._prompts_ahead(coming))
        references, clean = generation.encode_pictures()
        latent = generation.denoise(
            lambda: [*map(prompts.upload, given), *prompts.texts(own)], references, clean, previews
        )
        return canvas.finish(generation.decode(latent))

    def _prompts_ahead(self, coming: Iterable[Request]) -> Iterator[str]:
        for request in coming:
            with suppress(UsageError):  # it is raised when that request's turn comes
                yield from _prompts_of(settle(self._model, request))


def _sized(request: Request, size: tuple[int, int]) -> Request:
    tile = request.vae_tile_size
    if request.vae_tiling or math.prod(size) > WHOLE_PIXELS:
        tile = tile or TILE
    return replace(request, width=size[0], height=size[1], vae_tiling=tile is not None, vae_tile_size=tile)


def _prompts_of(request: Request) -> list[str]:
    return [request.prompt] * (request.embeddings is None) + [request.negative_prompt] * (request.guidance != 1)
