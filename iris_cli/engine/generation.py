"""The phases of one image on the device. Where memory runs out, a phase goes on from where it was, in less."""

import gc
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from iris_cli.engine.placement import Placement
from iris_cli.engine.prompts import Prompts
from iris_cli.engine.timeline import Timeline
from iris_cli.events import Notice, Preview
from iris_cli.images.canvas import Frame
from iris_cli.kernels.backends.reference import TorchOps
from iris_cli.kernels.contract import F32, FLAT, Ops, Tensor, Wrap
from iris_cli.kernels.runtime.device import is_out_of_memory
from iris_cli.models.families.model import Conditioning
from iris_cli.models.loading.checkpoint import Layer, Weights
from iris_cli.models.sampling import circular, samplers, schedules
from iris_cli.models.vae import tiling
from iris_cli.request import Request

T = TypeVar("T")
HOST_TILE = 512


class Generation:
    def __init__(self, placement: Placement, request: Request, frame: Frame, timeline: Timeline) -> None:
        """The request leaves nothing open."""
        self.placement, self.request, self.frame, self.timeline = placement, request, frame, timeline
        self.model, self.ops = placement.model, placement.ops
        self.wrap = Wrap(request.circular_y, request.circular_x)
        self.rows, self.cols = (side // self.model.vae.patch for side in frame.canvas[::-1])

    def _persist(self, work: Callable[[], T]) -> T:
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            gc.collect()  # the failed attempt's tensors
            if not self.placement.shrink(self.timeline):
                raise MemoryError
            self.timeline.emit(Notice("memory", f"{self.ops.device} ran out of memory; going on with a smaller plan"))
            self.timeline.again()

    def _enter(self, phase: str) -> Weights:
        return self.timeline.watch(self.placement.enter(phase, self.timeline))

    def read(self, prompts: Prompts, own: list[str], unseen: dict[str, list[int]], coming: Iterable[str]) -> None:
        """Encode the image's own prompts, and the coming ones too if the text encoder can't stay on the device."""
        group = prompts.group(coming, own) if self.placement.streams_text() else {}
        self.timeline.phase("text", len(unseen | group) * len(self.model.text.weights.blocks))
        self._persist(lambda: prompts.encode(self._enter("group" if group else "text"), unseen, group))

    def encode(self) -> tuple[list[Tensor], Tensor | None]:
        """The latents of the references, and of the picture to start from."""
        ops, vae, frame = self.placement.vae_ops, self.model.vae, self.frame

        def latent(image: Image.Image, wrap: Wrap) -> Tensor:
            encoder, tile = self._enter("encoder"), self.placement.plan.tiles["encoder"]
            x = ops.upload(torch.from_numpy(np.array(image)) / 127.5 - 1)
            return vae.to_latent(ops, encoder, tiling.run(ops, vae, encoder, x, wrap, tile))

        def latents() -> tuple[list[Tensor], Tensor | None]:
            references = [latent(image, FLAT) for image in frame.references]
            return references, None if frame.init is None else latent(frame.to_canvas(frame.init), self.wrap)

        if not (pictures := len(frame.references) + (frame.init is not None)):
            return [], None
        self.timeline.phase("encode", pictures * len(vae.encoder.blocks))
        return self._persist(latents)

    def denoise(
        self, texts: Callable[[], list[Tensor]], references: list[Tensor], clean: Tensor | None, previews: bool
    ) -> Tensor:
        model, ops, request, timeline = self.model, self.ops, self.request, self.timeline
        guidance, steps, seed = request.guidance, request.steps, request.seed
        assert guidance is not None and steps is not None and seed is not None
        timeline.phase("denoise", (1 + (guidance != 1)) * len(self.placement.networks["transformer"].blocks), steps)
        conditioning, sigmas = Conditioning(self.rows, self.cols, self.wrap, references), self._sigmas(steps)
        reached, keep = self._persist(lambda: self._start(seed, clean, sigmas[0]))

        def remaining_steps() -> None:
            transformer = self._enter("transformer")
            velocities = [circular.velocity(model, ops, transformer, text, conditioning) for text in texts()]
            terms = list(zip((guidance, 1 - guidance), velocities, strict=False))
            latent = ops.copy(reached, ops.empty(*reached.shape, dtype=F32))
            for estimate in samplers.denoise(ops, latent, sigmas[timeline.steps :], terms, keep):
                if previews and timeline.steps + 1 < steps:
                    decoder = self.placement.enter("decoder", timeline, beside=True)
                    timeline.emit(Preview(timeline.steps + 1, self._picture(decoder, estimate())))
                ops.copy(latent, reached)
                timeline.step(steps)

        self._persist(remaining_steps)
        return reached

    def _sigmas(self, steps: int) -> list[float]:
        request, tokens = self.request, self.rows * self.cols
        if request.schedule is None:
            sigmas = self.model.sigmas(steps, tokens, request.base)
        else:
            sigmas = schedules.sigmas(request.schedule, steps, tokens, request.power_alpha)
        return sigmas if request.strength is None else [request.strength * sigma for sigma in sigmas]

    def _start(self, seed: int, clean: Tensor | None, sigma: float) -> tuple[Tensor, samplers.Keep | None]:
        ops, vae, frame = self.ops, self.model.vae, self.frame
        noise = self.model.noise(ops, self.request.rng, seed, self.rows, self.cols).flatten(0, 1)
        if clean is None:
            return noise, None
        clean = clean.flatten(0, 1)
        latent = ops.copy(noise, ops.empty(*noise.shape, dtype=F32))
        ops.add(latent, noise, alpha=sigma - 1)
        ops.add(latent, clean, alpha=1 - sigma)
        if frame.mask is None:
            return latent, None
        # A cell of the latent is free if any of its pixels is. A token holds 2 x 2 cells of each channel.
        mask = torch.from_numpy(np.array(frame.to_canvas(frame.mask)))[None] / 255
        free = F.pixel_unshuffle(F.max_pool2d(mask, vae.patch // 2), 2).repeat(vae.channels, 1, 1).permute(1, 2, 0)
        return latent, samplers.Keep(ops.upload(1 - free.flatten(0, 1), F32), clean, noise)

    def decode(self, latent: Tensor) -> Image.Image:
        decoder = self.model.vae.decoder
        self.timeline.phase("decode", len(decoder.blocks))
        try:
            return self._persist(lambda: self._picture(self._enter("decoder"), latent))
        except MemoryError:
            if self.placement.on_host:
                raise
        self.timeline.emit(Notice("memory", f"{self.ops.device} has no memory left, so the CPU decodes this image"))
        host = TorchOps(torch.device("cpu"), F32)

        def placed(layer: Layer) -> Layer:
            return {name: host.place(weight) for name, weight in layer.items()}

        weights = Weights(placed(decoder.stem), [placed(block) for block in decoder.blocks])
        return self._picture(weights, self.ops.device.download(latent), host)

    def _picture(self, decoder: Weights, latent: Tensor, host: Ops | None = None) -> Image.Image:
        ops, vae = host or self.placement.vae_ops, self.model.vae
        tile = HOST_TILE if host else self.placement.plan.tiles["decoder"]
        x = vae.from_latent(ops, decoder, latent.view(self.rows, self.cols, -1))
        pixels = ops.pixels(tiling.run(ops, vae, decoder, x, self.wrap, tile))
        image = Image.new("RGB", (pixels.shape[1], pixels.shape[0]), None)
        image.frombytes(pixels.data, "raw", "RGBX")
        return self.frame.finish(image)
