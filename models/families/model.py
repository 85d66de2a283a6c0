"""What the pipeline knows of a model, whatever its family."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from iris_cli.errors import IrisError
from iris_cli.kernels.contract import Ops, Tensor, Wrap
from iris_cli.models.loading import layout, single_file
from iris_cli.models.loading.checkpoint import Checkpoint, Weights, fingerprint
from iris_cli.models.loading.config import Config
from iris_cli.models.loading.lora import LoraFile
from iris_cli.models.sampling import noise, schedules
from iris_cli.models.sampling.samplers import Velocity
from iris_cli.models.text.qwen3 import Qwen3
from iris_cli.models.text.tokenizer import Tokenizer
from iris_cli.models.vae.flux import Vae


@dataclass(frozen=True)
class Conditioning:
    """All that a transformer is told besides the text and the latent."""

    rows: int
    cols: int
    wrap: Wrap
    references: Sequence[Tensor] = ()  # f32 latents, [rows, columns, channels]
    margin: tuple[int, int] = (0, 0)  # rows and columns before the picture proper, which references line up with

    def grids(self) -> list[tuple[range, range]]:
        """The row and column positions of the canvas, and then of each reference."""
        top, left = self.margin
        others = [(range(top, top + each.shape[0]), range(left, left + each.shape[1])) for each in self.references]
        return [(range(self.rows), range(self.cols)), *others]


class Model(ABC):
    """A checked model, its weights mapped on the host."""

    name: str  # of the family
    tokenizer: Tokenizer
    text: Qwen3
    vae: Vae
    transformer: Weights
    width: int  # the transformer's
    for_references = Weights({}, [])  # joins the transformer, its blocks first, when there are references
    distilled: bool
    size = 1024  # the side of an image, unless asked otherwise
    shift: float | None  # of the schedule; None is FLUX.2's, which depends on the size
    license_note: str | None = None  # follows the model's name, where the licence restricts its use
    no_references: str | None = None  # why it takes none

    def __init__(self, sources: layout.Sources) -> None:
        self.sources = sources
        self.parts = {part: Checkpoint(sources, part) for part in layout.STEMS}
        # By file or folder. A LoRA is sampled all over, since it may differ from another in only a few layers.
        digests = [fingerprint(part.tensors) for part in self.parts.values()]
        self.digests = {(part, sources.path(part)): digest for part, digest in zip(self.parts, digests, strict=True)}
        transformer = self.parts["transformer"]
        for path, scale in sources.loras:
            file = LoraFile(path, scale)
            for module, lora in file.loras(transformer.matrices(), single_file.key_map(sources.family)):
                transformer.loras[module].append(lora)
            self.digests["lora", path] = fingerprint(file.tensors, 2 * len(file.tensors))
            digests += [self.digests["lora", path], repr(scale).encode()]
        if "tokenizer" in sources.replaced:
            digests.append(hashlib.sha256(sources.path("tokenizer").read_bytes()).digest())
            self.digests["tokenizer", sources.replaced["tokenizer"]] = digests[-1]
        self.fingerprint = hashlib.sha256(b"".join(digests)).hexdigest()[:16]

    @property
    def text_width(self) -> int:
        return len(self.text.taps) * self.text.width

    def fit(self, text_width: int, channels: int) -> None:
        """Check that the other two networks give what the transformer takes."""
        for part, has, wanted, what in (
            ("text_encoder", self.text.width, text_width / len(self.text.taps), "a text encoder of width"),
            ("vae", self.vae.channels, channels / 4, "a VAE whose latent channels number"),
        ):
            if has != wanted:
                raise IrisError(
                    f"{self.sources.path(part)} belongs to another model than {self.sources.path('transformer')}; "
                    f"use {what} {wanted:g}, not {has}"
                )

    def open_tokenizer(self, template: str, limit: int) -> None:
        self.tokenizer = Tokenizer(self.sources.path("tokenizer"), template, limit, len(self.text.embedding))

    def scheduler_shift(self, *, may_vary: bool) -> float | None:
        """The fixed shift in the folder's scheduler config, if it has one."""
        folder = self.sources.folder
        if folder is None or not (path := folder / "scheduler/scheduler_config.json").is_file():
            return None
        config = Config(path)
        config.require(invert_sigmas=False, shift_terminal=None, stochastic_sampling=False)
        config.require(use_beta_sigmas=False, use_exponential_sigmas=False, use_karras_sigmas=False)
        config.require(time_shift_type="exponential", num_train_timesteps=1000)
        if not may_vary:
            config.require(use_dynamic_shifting=False)
        return None if config.get("use_dynamic_shifting") else config.number("shift", 1.0)

    def reference_pixels(self, count: int) -> int:
        """The largest area for each of that many references."""
        return 1024 * 1024

    def noise(self, ops: Ops, rng: str, seed: int, rows: int, cols: int) -> Tensor:
        return noise.draw(ops, rng, seed, rows, cols, 4 * self.vae.channels)

    def sigmas(self, steps: int, tokens: int, base: bool = False) -> list[float]:
        return schedules.shifted(steps, self.shift or schedules.flux2_shift(tokens, steps))

    @abstractmethod
    def defaults(self, distilled: bool) -> tuple[int, float]:
        """Steps and guidance."""

    @abstractmethod
    def encode_text(self, ops: Ops, weights: Weights, ids: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def velocity(self, ops: Ops, weights: Weights, text: Tensor, conditioning: Conditioning) -> Velocity:
        """The transformer for one text and conditioning, with all that no step changes computed once."""


def open_model(sources: layout.Sources | Path) -> Model:
    if isinstance(sources, Path):
        sources = layout.Sources(layout.family(sources), sources)
    model: Model = import_module(f"iris_cli.models.families.{sources.family}.model").load(sources)
    return model
