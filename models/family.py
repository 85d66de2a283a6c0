"""What the pipeline knows of a model, whatever its family."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from iris_cli.errors import IrisError
from iris_cli.kernels.contract import Ops, Tensor, Wrap
from iris_cli.models import layout, noise, schedules
from iris_cli.models.checkpoint import Checkpoint, Weights
from iris_cli.models.config import AGAIN, Config
from iris_cli.models.qwen3 import Qwen3
from iris_cli.models.sampler import Velocity
from iris_cli.models.tokenizer import Tokenizer
from iris_cli.models.vae import Vae


@dataclass(frozen=True)
class Scene:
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
    """A checked model folder, its weights mapped on the host."""

    name: str  # of the family
    tokenizer: Tokenizer
    text: Qwen3
    vae: Vae
    transformer: Weights
    for_references = Weights({}, [])  # joins the transformer, its blocks first, when there are references
    distilled: bool
    size = 1024  # the side of an image, unless asked otherwise
    shift: float | None  # of the schedule; None is FLUX.2's, which depends on the size
    license_note: str | None = None  # follows the model's name, where the licence restricts its use

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.parts = {part: Checkpoint(folder / part) for part in layout.STEMS}
        self.fingerprint = hashlib.sha256(b"".join(part.fingerprint() for part in self.parts.values())).hexdigest()[:16]

    @property
    def text_width(self) -> int:
        return len(self.text.taps) * self.text.width

    def fit(self, text_width: int, channels: int) -> None:
        """Check that the other two networks give what the transformer takes."""
        for part, fits in (("text_encoder", text_width == self.text_width), ("vae", channels == 4 * self.vae.channels)):
            if not fits:
                raise IrisError(
                    f"{self.folder / part} belongs to another model than the transformer beside it; {AGAIN}"
                )

    def open_tokenizer(self, template: str, limit: int) -> None:
        self.tokenizer = Tokenizer(layout.tokenizer_folder(self.folder), template, limit, len(self.text.embedding))

    def scheduler_shift(self, *, may_vary: bool) -> float | None:
        """The fixed shift in the folder's scheduler config, if it has one."""
        if not (path := self.folder / "scheduler/scheduler_config.json").is_file():
            return None
        config = Config(path)
        config.require(invert_sigmas=False, shift_terminal=None, stochastic_sampling=False)
        config.require(use_beta_sigmas=False, use_exponential_sigmas=False, use_karras_sigmas=False)
        config.require(time_shift_type="exponential", num_train_timesteps=1000)
        if not may_vary:
            config.require(use_dynamic_shifting=False)
        return None if config.get("use_dynamic_shifting") else config.number("shift", 1.0)

    def reference_pixels(self, count: int) -> int:
        """The largest area for each of that many references. It is 0 if the model takes none."""
        return 1024 * 1024

    def noise(self, ops: Ops, rng: str, seed: int, rows: int, cols: int) -> Tensor:
        return noise.draw(ops, rng, seed, rows, cols, 4 * self.vae.channels)

    def sigmas(self, steps: int, tokens: int) -> list[float]:
        return schedules.shifted(steps, self.shift or schedules.flux2_shift(tokens, steps))

    @abstractmethod
    def defaults(self, distilled: bool) -> tuple[int, float]:
        """Steps and guidance."""

    @abstractmethod
    def encode_text(self, ops: Ops, weights: Weights, ids: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def velocity(self, ops: Ops, weights: Weights, text: Tensor, scene: Scene) -> Velocity:
        """The transformer for one text and scene, with all that no step changes computed once."""


def open_model(folder: Path) -> Model:
    model: Model = import_module(f"iris_cli.models.{layout.family(folder)}").load(folder)
    return model
