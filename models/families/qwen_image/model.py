"""Qwen-Image and its Edit: double-stream blocks over text, image and references, each with a modulation of its own.

Those modulations are a third of the weights, and depend on the noise level alone. So they are a stage apart, which
passes over the device once for a whole schedule.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from iris_cli.kernels.contract import F32, Operand, Ops, Tensor, Weight
from iris_cli.models import headroom
from iris_cli.models.families.double_stream import attention_table, head_norm_table
from iris_cli.models.families.family import Recipe
from iris_cli.models.families.model import Model
from iris_cli.models.families.qwen_image import EDIT_MODEL, EDIT_NOTE, EDIT_PIPELINE, MARK_OF_2511, edit_release
from iris_cli.models.families.qwen_image.forward import EPS, LAST_MLP_SCALE, Forward
from iris_cli.models.families.sources import Sources
from iris_cli.models.families.stages import Stage, Workload
from iris_cli.models.loading import layout
from iris_cli.models.loading.checkpoint import Layer, Table, Weights
from iris_cli.models.loading.lora import LoraSet
from iris_cli.models.positions import axis_table, grid_table, timestep_embedding
from iris_cli.models.sampling import noise
from iris_cli.models.sampling.passes import Conditioning, Pass, Predict
from iris_cli.models.text import templates
from iris_cli.models.text.qwen import LAST, Qwen
from iris_cli.models.text.tower import Seen
from iris_cli.models.vae.wan import WanVae

PICTURE = "Picture {n}: <|vision_start|><|image_pad|><|vision_end|>"
THETA, TIME_SIZE = 10000, 256
EDIT_STEPS = 40
MOST_LEVELS = 257  # one for each step, and the references'
KEPT_BYTES = 1 << 30  # of the modulations of the last schedules, on the host
NO_REFERENCES = (
    f"Qwen-Image takes no references; use --init in place of -i, or -d {EDIT_MODEL} "
    "(with --transformer, for a file of Edit 2511 that isn't named so)"
)


def stem_table(d: int, channels: int, text: int) -> Table:
    return {"image_in": {"img_in": (d, channels)}, "text_in": {"txt_in": (d, text)}, "out": {"proj_out": (channels, d)}}


def block_table(d: int) -> Table:
    return {
        **attention_table(d),
        "text.mlp_in": {"txt_mlp.net.0.proj": (4 * d, d)},
        "text.mlp_out": {"txt_mlp.net.2": (d, 4 * d)},
        "image.mlp_in": {"img_mlp.net.0.proj": (4 * d, d)},
        "image.mlp_out": {"img_mlp.net.2": (d, 4 * d)},
    }


def time_table(d: int) -> Table:
    return {
        "time_in": {"time_text_embed.timestep_embedder.linear_1": (d, TIME_SIZE)},
        "time_out": {"time_text_embed.timestep_embedder.linear_2": (d, d)},
        "last_modulation": {"norm_out.linear": (2 * d, d)},
    }


class QwenImage(Model):
    rescales_guidance = True
    reference_multiple, view_pixels = 32, 384 * 384
    quantized_in_files = ("*.img_mod.1", "*.txt_mod.1")  # they are a third of its weights

    def __init__(self, sources: Sources) -> None:
        super().__init__(sources)
        checkpoint = self.parts["transformer"]
        config = checkpoint.config
        config.require(patch_size=2, guidance_embeds=False, use_additional_t_cond=False, use_layer3d_rope=False)
        named_edit = sources.name == EDIT_MODEL and not sources.local
        # From 2511 on, references are at noise level 0. Those of 2509 are at the image's.
        self.clean_references = bool(config.get("zero_cond_t", named_edit and checkpoint.path.is_file()))
        self.marks = (MARK_OF_2511,) if self.clean_references else ()
        self.edits = (
            self.clean_references
            or named_edit
            or sources.config(layout.INDEXES[0]).get("_class_name") == EDIT_PIPELINE
            or ("transformer" in sources.replaced and edit_release(checkpoint.path) is not None)
        )
        self.header_notes = {EDIT_NOTE: "2511" if self.clean_references else "2509"} if self.edits else {}
        self.text = Qwen(self.parts["text_encoder"], "qwen2_5_vl", [LAST], final_norm=True, tower=self.edits)
        self.vae = WanVae(self.parts["vae"])
        self.heads, head = config.size("num_attention_heads"), config.size("attention_head_dim")
        self.width = d = self.heads * head
        self.axes = config.axes("axes_dims_rope", 3, head)
        channels, text = config.size("in_channels"), config.size("joint_attention_dim")
        self.check_fit(text, channels)

        names = [f"transformer_blocks.{i}." for i in range(config.size("num_layers"))]
        self.transformer = Weights(
            checkpoint.layer(stem_table(d, channels, text), bias=True)
            | checkpoint.layer({"text_norm": {"txt_norm": (text,)}}),
            [
                checkpoint.layer(block_table(d), name, bias=True) | checkpoint.layer(head_norm_table(head), name)
                for name in names
            ],
        )
        table = {"modulation": {"txt_mod.1": (6 * d, d), "img_mod.1": (6 * d, d)}}
        self.modulation = Weights(
            checkpoint.layer(time_table(d), bias=True), [checkpoint.layer(table, name, bias=True) for name in names]
        )
        checkpoint.finish()
        self.template = templates.EDIT if self.edits else templates.DESCRIBE
        self.open_tokenizer(self.template.text, PICTURE if self.edits else "")
        self.read_schedule()
        self.size = 1024 if self.edits else 1328
        self.no_references = self.text.no_tower if self.edits else NO_REFERENCES
        self.modulation_loras = ""
        self.computed: dict[object, Tensor] = {}  # by schedule, the latest last

    def recipe(self, distilled: bool) -> Recipe:
        own = super().recipe(distilled)
        return own._replace(steps=EDIT_STEPS) if self.edits and not distilled else own

    def use_loras(self, loras: LoraSet) -> None:
        super().use_loras(loras)
        self.modulation_loras = loras.key([self.modulation.stem, *self.modulation.blocks])

    def stages(self, ops: Ops, load: Workload) -> dict[str, Stage]:
        *before, (_, transformer), decoder = super().stages(ops, load).items()
        ops, d = transformer.ops, self.width
        vectors = 4 * 12 * d * len(self.modulation.blocks) * load.passes * 2
        work = vectors + self.transformer_work(ops, load.text_tokens + sum(load.views) + load.tokens, load.passes)
        level_work = 8 * 12 * d * MOST_LEVELS
        modulation = Stage("modulation", [self.modulation], "image", ops, lambda _: level_work, transient=True)
        return dict(
            [*before, ("modulation", modulation), ("transformer", replace(transformer, work=lambda _: work)), decoder]
        )

    def noise(self, ops: Ops, rng: str, seed: int, rows: int, cols: int) -> Tensor:
        return noise.draw_patches(ops, rng, seed, rows, cols, self.vae.token_width)

    def tokens(self, prompt: str, pictures: Sequence[int] = ()) -> list[int]:
        return super().tokens(prompt or " ", pictures)  # its maker's negative prompt is a space

    def encode_text(self, ops: Ops, weights: Weights, ids: Sequence[int]) -> Tensor:
        return self.text.encode(ops, weights, ids)[self.template.dropped :]

    def encode_edit(self, ops: Ops, weights: Weights, ids: Sequence[int], seen: Sequence[Seen]) -> Tensor:
        pictures = list(zip(self.tokenizer.slots(ids), seen, strict=True))
        return self.text.encode(ops, weights, ids, pictures=pictures)[self.template.dropped :]

    def modulations(self, ops: Ops, enter: Callable[[str], Weights], levels: Sequence[float]) -> Mapping[float, Tensor]:
        """Only whole schedules are reused: a matmul may round a row otherwise among other rows."""
        levels = (*levels, 0.0) if self.clean_references else tuple(levels)
        key = levels, ops.dtype, self.modulation_loras
        table = self.computed.pop(key, None)
        if table is None:
            table = self._modulate(ops, enter("modulation"), levels)
        while self.computed and sum(each.nbytes for each in (table, *self.computed.values())) > KEPT_BYTES:
            del self.computed[next(iter(self.computed))]
        self.computed[key] = table
        return dict(zip(levels, table.split(1), strict=True))

    def _modulate(self, ops: Ops, weights: Weights, levels: Sequence[float]) -> Tensor:
        """A row for each level: the `Stream` vectors of each block's text and image, then the last scale and shift."""
        d, stem = self.width, weights.stem
        time: Operand = ops.upload(torch.cat([timestep_embedding(1000 * level, TIME_SIZE) for level in levels]))
        for name in ("time_in", "time_out"):
            time = ops.activated_linear("silu", time, stem[name], ops.empty(len(levels), d))

        def through(weight: Weight) -> Tensor:
            return ops.device.download(ops.linear(time, weight, ops.empty(len(levels), weight.rows, dtype=F32)))

        table = torch.empty(len(levels), (12 * len(weights.blocks) + 2) * d)
        blocks = table[:, : -2 * d].unflatten(1, (-1, 2, 6, d))
        for index, w in enumerate(weights.blocks):
            blocks[:, index] = through(w["modulation"]).view(-1, 2, 6, d)
        table[:, -2 * d :] = through(stem["last_modulation"])
        if (small := headroom.scale(ops)) != 1:  # see `Rows` in forward.py
            blocks[..., 0, :] *= small
            blocks[..., 1, :] = (1 + blocks[..., 1, :]) * small - 1
            blocks[:, -1, :, 5] /= LAST_MLP_SCALE
        return table

    def predictor(self, ops: Ops, stem: Layer, conditioning: Conditioning) -> Predict:
        text, grids = conditioning.text, conditioning.grids(centred=True)
        start = max(len(axis) for grid in grids for axis in grid) // 2  # the text goes on along the diagonal
        tables = [torch.cat([axis_table(range(start, start + len(text)), size, THETA) for size in self.axes], 1)]
        tables += [grid_table(((i,), *grid), self.axes, THETA, conditioning.wrap) for i, grid in enumerate(grids)]
        rope = ops.upload(torch.cat(tables), F32)

        wide = ops.copy(text, ops.empty(*text.shape, dtype=F32))
        h = ops.norm(wide, ops.empty(*text.shape), EPS, center=False, weight=stem["text_norm"].data)
        embedded = ops.linear(h, stem["text_in"], ops.empty(len(text), self.width, dtype=F32))
        references = [reference.flatten(0, 1) for reference in conditioning.references]
        clean = ops.upload(conditioning.modulations[0.0], F32) if references and self.clean_references else None

        def predict(latent: Tensor, sigma: float, target: float) -> Pass:
            forward = Forward(ops, rope, self.width, self.heads, embedded, conditioning.modulations[sigma])
            forward.embed(None, [latent, *references], stem["image_in"])
            return forward.run(stem, len(latent), clean)

        return predict
