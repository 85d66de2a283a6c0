"""A request in, an image out."""

import os
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from iris_cli import framing, hub, metadata
from iris_cli.catalog import DEMO, default_model
from iris_cli.errors import IrisError, UsageError
from iris_cli.events import Callback, Notice, Preview, ignore
from iris_cli.kernels.backends import DTYPE_NAMES, open_backend
from iris_cli.kernels.contract import F32, FLAT, Tensor, Wrap
from iris_cli.models import circular, sampler, schedules, tiling
from iris_cli.models.checkpoint import Weights
from iris_cli.models.family import Scene, open_model
from iris_cli.pictures import check_files
from iris_cli.placement import Placement
from iris_cli.request import BACKENDS, DTYPES, QUANTIZATIONS, Request, random_seed
from iris_cli.result import Result
from iris_cli.timeline import Timeline

TILE = 512
WHOLE_PIXELS = 2048 * 2048  # above this the VAE runs in tiles unasked
KEPT_PROMPTS = 4


class Pipeline:
    """One model on one device. Opening it checks the files; the first image loads the weights, which then stay.

    It makes one image at a time: don't share it between threads without a lock.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        backend: str = "auto",
        device: str | None = None,
        dtype: str = "auto",
        quantize: str | None = None,
        mmap: bool = True,
        on_event: Callback = ignore,
    ) -> None:
        for name, value, choices in (("backend", backend, BACKENDS), ("dtype", dtype, DTYPES)):
            if value not in choices:
                raise UsageError(f"the {name} must be one of {', '.join(choices)}")
        if quantize not in (None, *QUANTIZATIONS):
            raise UsageError(f"--quantize must be {' or '.join(QUANTIZATIONS)}")
        self._on_event = on_event
        self._ops = ops = open_backend(backend, device, dtype, lambda text: on_event(Notice("backend", text)), quantize)
        folder, name = hub.locate(default_model() if model is None else model, on_event)
        self._model = open_model(folder)
        self._placement = Placement(self._model, ops, mmap)
        self._prompts: OrderedDict[str, Tensor] = OrderedDict()
        self.origin = metadata.Origin(
            name, self._model.fingerprint, ops.name, ops.device.type, DTYPE_NAMES[ops.dtype], quantize
        )
        metadata.remember_model(self._model.fingerprint, folder)
        if folder == DEMO:
            on_event(Notice("demo", "the demo is a toy that draws only emoji, materials and shapes; see `iris models`"))
        if self._model.license_note:
            on_event(Notice("license", f"{name} {self._model.license_note}"))

    def generate(self, request: Request, on_event: Callback | None = None, *, previews: bool = False) -> Result:
        """Make one image. `on_event` replaces the pipeline's own callback; each preview costs a decode."""
        try:
            with self._ops.active():
                return self._generate(request, Timeline(self._ops, on_event or self._on_event), previews)
        except FloatingPointError:
            remedy = "pass --dtype f32" if self._ops.dtype != F32 else "the model's files or the embeddings are damaged"
            raise IrisError(f"the result is not finite (NaN or infinity), so no image was made; {remedy}") from None
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
                raise IrisError(
                    f"{self._ops.device} ran out of memory; try --vae-tiling, a smaller size or --device cpu"
                ) from None
            raise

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
        if request.inputs and not self._model.reference_pixels(len(request.inputs)):
            raise UsageError(f"{self._model.name} takes no references; use --init in place of -i, or a klein model")
        strength = request.strength
        if request.init is not None and strength is None:
            strength = 0.75 if request.mask is None else 1.0
        seed = random_seed() if request.seed in (None, -1) else request.seed
        return replace(request, steps=request.steps or steps, guidance=guidance, strength=strength, seed=seed)

    def _frame(self, request: Request, emit: Callback) -> tuple[Request, framing.Frame]:
        """The request with nothing left open, and its pictures."""
        request, model = self._settle(request), self._model
        check_files(request)
        limits = framing.Limits(model.size, model.vae.patch, model.reference_pixels(len(request.inputs)))
        frame = framing.frame(request, limits, lambda text: emit(Notice("picture", text)))
        (width, height), tile = frame.size, request.vae_tile_size
        if request.vae_tiling or width * height > WHOLE_PIXELS:
            tile = tile or TILE
        return replace(request, width=width, height=height, vae_tiling=tile is not None, vae_tile_size=tile), frame

    def _generate(self, request: Request, timeline: Timeline, previews: bool) -> Result:
        model, ops = self._model, self._ops
        request, frame = self._frame(request, timeline.emit)
        record = metadata.describe(request, self.origin)
        assert request.guidance is not None and request.steps is not None and request.seed is not None
        given = None if request.embeddings is None else self._read_embeddings(Path(request.embeddings))
        prompts = [request.prompt] * (given is None) + [request.negative_prompt] * (request.guidance != 1)
        unseen = {prompt: self._tokenize(prompt, timeline.emit) for prompt in prompts if prompt not in self._prompts}
        pictures = len(frame.references) + (frame.init is not None)
        needed = (
            ["text"] * bool(unseen)
            + ["encoder"] * bool(pictures)
            + ["references"] * bool(frame.references)
            + ["transformer", "decoder"]
        )
        weights = self._placement.load(needed, timeline)

        texts = ([] if given is None else [ops.upload(given)]) + self._encode_prompts(
            prompts, unseen, weights, timeline
        )
        wrap, tile = Wrap(request.circular_y, request.circular_x), request.vae_tile_size
        clean, references = None, []
        if pictures:
            timeline.phase("encode", pictures * len(weights["encoder"].blocks))
            encoder = timeline.watch(weights["encoder"])
            references = [self._encode(encoder, image, FLAT, tile) for image in frame.references]
            clean = None if frame.init is None else self._encode(encoder, frame.to_canvas(frame.init), wrap, tile)

        timeline.phase("denoise", len(texts) * len(weights["transformer"].blocks), request.steps)
        scene = Scene(frame.canvas[1] // model.vae.patch, frame.canvas[0] // model.vae.patch, wrap, references)
        transformer = timeline.watch(weights["transformer"])
        velocities = [circular.velocity(model, ops, transformer, text, scene) for text in texts]
        terms = list(zip((request.guidance, 1 - request.guidance), velocities, strict=False))
        sigmas = self._sigmas(request, request.steps, scene)
        start = model.noise(ops, request.rng, request.seed, scene.rows, scene.cols)
        latent, keep = self._start(start.flatten(0, 1), clean, sigmas[0], frame)
        for step, estimate in enumerate(sampler.denoise(ops, latent, sigmas, terms, keep), 1):
            if previews and step < request.steps:
                timeline.emit(Preview(step, frame.finish(self._decode(weights["decoder"], estimate(), scene, tile))))
            timeline.step(request.steps)

        timeline.phase("decode", len(weights["decoder"].blocks))
        image = frame.finish(self._decode(timeline.watch(weights["decoder"]), latent, scene, tile))
        return Result(image, request, record, *timeline.finish())

    def _tokenize(self, prompt: str, emit: Callback) -> list[int]:
        tokens = self._model.tokenizer.encode(prompt)
        if tokens.count > len(tokens.ids):
            text = tokens.dropped.strip()
            text = f"{text[:200]} ... {text[-100:]}" if len(text) > 400 else text
            dropped = f'"{text}"' if text else "only the chat template's closing tags"
            emit(
                Notice(
                    "prompt",
                    f"the prompt is {tokens.count} tokens and the limit is {len(tokens.ids)}; dropped {dropped}",
                )
            )
        return tokens.ids

    def _encode_prompts(
        self, prompts: list[str], unseen: dict[str, list[int]], networks: dict[str, Weights], timeline: Timeline
    ) -> list[Tensor]:
        if unseen:
            weights = networks["text"]
            timeline.phase("text", len(unseen) * len(weights.blocks))
            for prompt, ids in unseen.items():
                self._prompts[prompt] = self._model.encode_text(self._ops, timeline.watch(weights), ids)
        for prompt in prompts:
            self._prompts.move_to_end(prompt)
        while len(self._prompts) > KEPT_PROMPTS:
            self._prompts.popitem(last=False)
        return [self._prompts[prompt] for prompt in prompts]

    def _read_embeddings(self, path: Path) -> Tensor:
        width, limit = self._model.text_width, self._model.tokenizer.limit
        rows, rest = divmod(path.stat().st_size, 4 * width)
        if rest or not 1 <= rows <= limit:
            raise IrisError(f"{path} is not 1 to {limit} rows of {width} f32 values; make it with this model's encoder")
        return torch.from_numpy(np.fromfile(path, "<f4")).view(rows, width)

    def _sigmas(self, request: Request, steps: int, scene: Scene) -> list[float]:
        tokens = scene.rows * scene.cols
        if request.schedule is None:
            sigmas = self._model.sigmas(steps, tokens)
        else:
            sigmas = schedules.sigmas(request.schedule, steps, tokens, request.power_alpha)
        return sigmas if request.strength is None else [request.strength * sigma for sigma in sigmas]

    def _start(
        self, noise: Tensor, clean: Tensor | None, sigma: float, frame: framing.Frame
    ) -> tuple[Tensor, sampler.Keep | None]:
        if clean is None:
            return noise, None
        ops, clean = self._ops, clean.flatten(0, 1)
        latent = ops.copy(noise, ops.empty(*noise.shape, dtype=F32))
        ops.add(latent, noise, alpha=sigma - 1)
        ops.add(latent, clean, alpha=1 - sigma)
        if frame.mask is None:
            return latent, None
        # A cell of the latent is free if any of its pixels is. A token holds 2 x 2 cells of each channel.
        vae, mask = self._model.vae, torch.from_numpy(np.array(frame.to_canvas(frame.mask)))[None] / 255
        free = F.pixel_unshuffle(F.max_pool2d(mask, vae.patch // 2), 2).repeat(vae.channels, 1, 1).permute(1, 2, 0)
        return latent, sampler.Keep(ops.upload(1 - free.flatten(0, 1), F32), clean, noise)

    def _encode(self, encoder: Weights, image: Image.Image, wrap: Wrap, tile: int | None) -> Tensor:
        ops, vae = self._placement.vae_ops, self._model.vae
        x = ops.upload(torch.from_numpy(np.array(image)) / 127.5 - 1)
        return vae.to_latent(ops, encoder, tiling.run(ops, vae, encoder, x, wrap, tile))

    def _decode(self, decoder: Weights, latent: Tensor, scene: Scene, tile: int | None) -> Image.Image:
        ops, vae = self._placement.vae_ops, self._model.vae
        x = vae.from_latent(ops, decoder, latent.view(scene.rows, scene.cols, -1))
        pixels = ops.pixels(tiling.run(ops, vae, decoder, x, scene.wrap, tile))
        image = Image.new("RGB", (pixels.shape[1], pixels.shape[0]), None)
        image.frombytes(pixels.data, "raw", "RGBX")
        return image
