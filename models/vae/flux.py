"""The FLUX.1 and FLUX.2 autoencoders, between pictures and normalised latents of 2 x 2 patches."""

import torch
import torch.nn.functional as F

from iris_cli.kernels.contract import F32, Ops, Tensor, Weight, Wrap, columns
from iris_cli.models import headroom
from iris_cli.models.loading.checkpoint import Checkpoint, Layer, Table, Weights
from iris_cli.models.vae import tiling

EPS = 1e-6
TILES = (512, 256, 128, 64)  # tried in turn, where it doesn't fit whole
SCORES = 6 * (64 << 20)  # bytes, at most, of the attention's scores and weights


def block(ops: Ops, w: Layer, x: Tensor, wrap: Wrap) -> tiling.BlockPass:
    """The parts that `w` has weights for, in this order."""
    eps = EPS * headroom.scale(ops) ** 2
    if "unmix" in w:
        x = ops.conv2d(x, w["unmix"])
    if "in" in w:
        x = ops.conv2d(x, w["in"], wrap=wrap)
    if "up" in w:
        x = ops.upsample(ops.conv2d(x, Weight(w["up"].parts), wrap=wrap), w["up"].bias)
    if "down" in w:
        x = ops.conv2d(x, w["down"], stride=2, pad=(0, 1), wrap=wrap)
    if "conv1" in w:
        h = ops.conv2d(ops.group_norm(x, (yield x), w["norm1"], eps, silu=True), w["conv1"], wrap=wrap)
        h = ops.group_norm(h, (yield h), w["norm2"], eps, silu=True)
        if "shortcut" in w:
            x = ops.conv2d(x, w["shortcut"])
        x = ops.conv2d(h, w["conv2"], wrap=wrap, residual=x)
    if "qkv" in w:
        h = ops.group_norm(x, (yield x), w["norm"], eps, silu=False).flatten(0, 1)
        h = ops.linear(h, w["qkv"])
        q, k, v = columns(h, [x.shape[2]] * 3)
        y = ops.linear(ops.attention(q, k, v, heads=1), w["attention_out"])
        ops.add(y, x.flatten(0, 1))
        x = y.view(*x.shape)
    if "out" in w:
        x = ops.conv2d(ops.group_norm(x, (yield x), w["norm"], eps, silu=True), w["out"], wrap=wrap)
    if "mix" in w:
        x = ops.conv2d(x, w["mix"])
    return x


def fold_upsampling(weight: Weight) -> Weight:
    """Nearest upsampling and then a 3x3 convolution, as four 2x2 convolutions of the small picture: 4/9 of the work.

    An even output row sees the row above once and its own twice; an odd one its own twice and the row below once.
    """

    def phases(kernel: Tensor, axis: int) -> list[Tensor]:
        first, middle, last = kernel.unbind(axis)
        return [torch.stack([first, middle + last], axis), torch.stack([first + middle, last], axis)]

    kernels = [kernel for rows in phases(weight.data.float(), 2) for kernel in phases(rows, 3)]
    return Weight((torch.cat(kernels),), weight.bias)


def _shrunk(half: Weights) -> Weights:
    """For f16: every convolution but the last writes at `headroom.SCALE`, which the norms don't notice."""

    def changed(name: str, weight: Weight) -> Weight:
        if name not in ("in", "conv1", "conv2", "attention_out", "up", "down", "shortcut"):
            return weight
        parts = weight.parts
        if name not in ("up", "down", "shortcut"):  # whose inputs are at that size already
            parts = tuple((part if isinstance(part, Tensor) else part.float()) * headroom.SCALE for part in parts)
        return Weight(parts, None if weight.bias is None else weight.bias.float() * headroom.SCALE)

    return Weights(half.stem, [{name: changed(name, each) for name, each in layer.items()} for layer in half.blocks])


def _affine(ops: Ops, x: Tensor, weight: Weight) -> Tensor:
    assert weight.bias is not None
    out = ops.copy(weight.bias, ops.empty(*x.shape, dtype=F32))
    ops.add(out, x, weight.data)
    return out


class FluxVae:
    block = staticmethod(block)

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, config = checkpoint, checkpoint.config
        config.require(act_fn="silu", in_channels=3, out_channels=3, patch_size=[2, 2])
        self.channels, self.groups = config.size("latent_channels"), config.size("norm_num_groups", 32)
        self.widths, self.depth = config.sizes("block_out_channels"), config.size("layers_per_block")
        self.patch, self.token_width = 2 ** len(self.widths), 4 * self.channels
        key = "decoder_block_out_channels"
        decoder_widths = config.sizes(key) if config.get(key) else self.widths
        if any(width % self.groups for width in self.widths + decoder_widths):
            raise config.fault("norm_num_groups", "a divisor of every width")
        if config.get("_class_name") == "AutoencoderKL":
            config.require(latents_mean=None, latents_std=None)
            shift, scale = config.number("shift_factor"), config.number("scaling_factor")
            mean, std = torch.full((self.token_width,), shift), torch.full((self.token_width,), 1 / scale)
        else:
            mean, variance = (
                checkpoint.tensor(f"bn.running_{n}", (self.token_width,)).float() for n in ("mean", "var")
            )
            std = (variance + config.number("batch_norm_eps", 1e-4)).sqrt()
        self.encoder = Weights({"latent": Weight((1 / std,), -mean / std)}, self._encoder())
        self.decoder = Weights({"latent": Weight((std,), mean)}, self._decoder(decoder_widths))
        self._for_f16: dict[int, Weights] = {}
        checkpoint.finish("bn.num_batches_tracked")

    def weights(self, half: Weights, ops: Ops) -> Weights:
        if headroom.scale(ops) == 1:
            return half
        if id(half) not in self._for_f16:
            self._for_f16[id(half)] = _shrunk(half)
        return self._for_f16[id(half)]

    def encode(self, ops: Ops, weights: Weights, picture: Tensor, wrap: Wrap, tile: int | None) -> Tensor:
        patches = ops.patchify(tiling.run(ops, self, weights, picture, wrap, tile))
        mean = patches.flatten(0, 1)[:, : self.token_width]
        return _affine(ops, mean, weights.stem["latent"]).view(*patches.shape[:2], -1)

    def decode(self, ops: Ops, weights: Weights, latent: Tensor, wrap: Wrap, tile: int | None) -> Tensor:
        x = ops.unpatchify(_affine(ops, latent.flatten(0, 1), weights.stem["latent"]).view(*latent.shape))
        return tiling.run(ops, self, weights, x, wrap, tile)

    def latent_mask(self, mask: Tensor) -> Tensor:
        cells = F.max_pool2d(mask[None], self.patch // 2)  # a token holds 2 x 2 cells of each channel
        return F.pixel_unshuffle(cells, 2).repeat(self.channels, 1, 1).permute(1, 2, 0)

    def tiles(self, ops: Ops, pixels: int, largest: int | None) -> list[int | None]:
        smaller: list[int | None] = [tile for tile in TILES if tile < min(largest or pixels, pixels**0.5)]
        # The largest tensor has twice the first level's channels, and a rim.
        too_large = largest is None and 2.1 * pixels * self.widths[0] * ops.dtype.itemsize > ops.device.largest
        return smaller if too_large and smaller else [largest if pixels else None, *smaller]

    def work(self, ops: Ops, pixels: int, tile: int | None) -> int:
        """The widest block holds about six pictures of the first level's channels."""
        size, cells = ops.dtype.itemsize, pixels // (self.patch // 2) ** 2
        attention = 10 * cells * self.widths[-1] * size + min(SCORES, 6 * cells**2)
        pixel = self.widths[0] * (6 * size + 12 * (not ops.fused))
        if tile is None:
            return max(attention, pixels * pixel)
        strips = min(3 * pixels, 2 * tiling.RESIDENT_TILES * tile**2) * self.widths[0] * size
        return max(attention, strips + min(pixels, 2 * tile**2) * pixel, 32 * pixels)

    def _layer(self, table: Table, prefix: str = "") -> Layer:
        return self.checkpoint.layer(table, prefix, bias=True)

    def _conv(self, ours: str, name: str, inputs: int, outputs: int, size: int = 3) -> Layer:
        return self._layer({ours: {name: (outputs, inputs, size, size)}})

    def _resnet(self, prefix: str, inputs: int, outputs: int) -> Layer:
        table: Table = {
            "norm1": {"norm1": (inputs,)},
            "conv1": {"conv1": (outputs, inputs, 3, 3)},
            "norm2": {"norm2": (outputs,)},
            "conv2": {"conv2": (outputs, outputs, 3, 3)},
        }
        shortcut = self._conv("shortcut", f"{prefix}conv_shortcut", inputs, outputs, 1) if inputs != outputs else {}
        return self._layer(table, prefix) | shortcut

    def _middle(self, half: str, d: int) -> list[Layer]:
        blocks = [self._resnet(f"{half}.mid_block.resnets.{i}.", d, d) for i in range(2)]
        if self.checkpoint.config.get("mid_block_add_attention", True):
            table: Table = {
                "norm": {"group_norm": (d,)},
                "qkv": {"to_q": (d, d), "to_k": (d, d), "to_v": (d, d)},
                "attention_out": {"to_out.0": (d, d)},
            }
            blocks.insert(1, self._layer(table, f"{half}.mid_block.attentions.0."))
        return blocks

    def _last(self, half: str, inputs: int, outputs: int) -> Layer:
        return self._layer(
            {"norm": {"conv_norm_out": (inputs,)}, "out": {"conv_out": (outputs, inputs, 3, 3)}}, f"{half}."
        )

    def _encoder(self) -> list[Layer]:
        d, moments = self.widths[0], 2 * self.channels
        blocks = [self._conv("in", "encoder.conv_in", 3, d)]
        for level, width in enumerate(self.widths):
            if level:
                blocks.append(self._conv("down", f"encoder.down_blocks.{level - 1}.downsamplers.0.conv", d, d))
            for i in range(self.depth):
                blocks.append(self._resnet(f"encoder.down_blocks.{level}.resnets.{i}.", d, width))
                d = width
        blocks += [*self._middle("encoder", d), self._last("encoder", d, moments)]
        if self.checkpoint.config.get("use_quant_conv", True):
            blocks[-1] |= self._conv("mix", "quant_conv", moments, moments, 1)
        return blocks

    def _decoder(self, widths: tuple[int, ...]) -> list[Layer]:
        d = widths[-1]
        blocks = [self._conv("in", "decoder.conv_in", self.channels, d), *self._middle("decoder", d)]
        if self.checkpoint.config.get("use_post_quant_conv", True):
            blocks[0] |= self._conv("unmix", "post_quant_conv", self.channels, self.channels, 1)
        for level, width in enumerate(reversed(widths)):
            # Upsampling joins the next resnet's block, so a tiled run never stores the largest tensor of all.
            up = self._conv("up", f"decoder.up_blocks.{level - 1}.upsamplers.0.conv", d, d) if level else {}
            up = {name: fold_upsampling(weight) for name, weight in up.items()}
            for i in range(self.depth + 1):
                blocks.append(up | self._resnet(f"decoder.up_blocks.{level}.resnets.{i}.", d, width))
                d, up = width, {}
        return [*blocks, self._last("decoder", d, 3)]
