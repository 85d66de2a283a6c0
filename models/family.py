"""What the pipeline knows of a model, whatever its family."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from iris_cli.kernels.contract import Ops, Tensor, Wrap
from iris_cli.models import layout, schedules
from iris_cli.models.checkpoint import Checkpoint, Weights
from iris_cli.models.config import Config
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

    tokenizer: Tokenizer
    text: Qwen3
    vae: Vae
    transformer: Weights
    text_width: int
    distilled: bool
    non_commercial: str | None = None  # the name of such a licence

    def __init__(self, folder: Path) -> None:
        self.index = Config(folder / layout.INDEX)
        self.parts = {part: Checkpoint(folder / part) for part in layout.STEMS}
        self.fingerprint = hashlib.sha256(b"".join(part.fingerprint() for part in self.parts.values())).hexdigest()[:16]
        self.shift: float | None = None  # None is FLUX.2's, which depends on the size
        if (path := folder / "scheduler/scheduler_config.json").is_file():
            config = Config(path)
            config.require(invert_sigmas=False, shift_terminal=None, stochastic_sampling=False)
            config.require(use_beta_sigmas=False, use_exponential_sigmas=False, use_karras_sigmas=False)
            config.require(time_shift_type="exponential", num_train_timesteps=1000)
            self.shift = None if config.get("use_dynamic_shifting") else config.number("shift", 1.0)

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
