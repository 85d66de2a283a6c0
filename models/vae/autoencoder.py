"""What a family needs of an autoencoder. A latent is [rows, columns, token_width] in f32."""

from typing import Protocol

from iris_cli.kernels.contract import Ops, Tensor, Wrap
from iris_cli.models.loading.checkpoint import Weights


class Autoencoder(Protocol):
    encoder: Weights
    decoder: Weights
    patch: int  # the pixels along one side of a token
    token_width: int

    def weights(self, half: Weights, ops: Ops) -> Weights:
        """`encoder` or `decoder`, as it must be placed for the precision of these ops."""

    def encode(self, ops: Ops, weights: Weights, picture: Tensor, wrap: Wrap, tile: int | None) -> Tensor:
        """The latent of a picture whose values run from -1 to 1."""

    def decode(self, ops: Ops, weights: Weights, latent: Tensor, wrap: Wrap, tile: int | None) -> Tensor: ...

    def latent_mask(self, mask: Tensor) -> Tensor:
        """A host mask of [height, width] in the latent's shape. Each value takes the highest of its pixels."""

    def tiles(self, ops: Ops, pixels: int, largest: int | None) -> list[int | None]:
        """The tile sizes that it can run in, the largest first. None is the whole picture."""

    def work(self, ops: Ops, pixels: int, tile: int | None) -> int:
        """The bytes that either half works in."""
