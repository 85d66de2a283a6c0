"""Train the demo model with diffusers' and transformers' own classes, and save it in the hub's layout.

    apt-get install fonts-noto-color-emoji unicode-data
    python scripts/train_demo.py iris_cli/demo            # about 7 minutes on an H100
    python scripts/train_demo.py /tmp/toy --toy           # a few subjects, on any CPU

Each stage runs for a fixed time, so a run gives weights of the same quality, not the same bits.
"""

import argparse
import random
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from demo_data import SIDE, Canvas, Subject, emoji, procedural
from demo_optimizer import Loss, train
from random_model import Sizes, build, make_tokenizer
from torch import Tensor

DEMO: Sizes = {
    "transformer": {"num_attention_heads": 2, "num_layers": 1, "num_single_layers": 6},
    "text_encoder": {
        "hidden_size": 64,
        "intermediate_size": 48,
        "num_hidden_layers": 28,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 32,
    },
    "vae": {"block_out_channels": (32, 64, 96, 96), "layers_per_block": 1, "norm_num_groups": 8, "sample_size": SIDE},
}
SHARE = {"emoji": 0.58, "material": 0.34, "shape": 0.08}
# Of klein's 512 text rows, training sees the first HEAD and one from each of SAMPLED equal runs of the padding after
# them, whose attention logits are raised by the log of the run's length. That is a sixth of the work.
HEAD, SAMPLED, RUN = 24, 8, 61
TAPS = (9, 18, 27)


class Trainer:
    def __init__(self, subjects: list[Subject], device: str, toy: bool) -> None:
        self.subjects, self.device, self.toy = subjects, device, toy
        self.phrasings = 4 if toy else 24
        chance = random.Random(0)
        # Subject i owns row i of the prompts. The last row is the empty prompt, for guidance.
        prompts = [s.names[0] if i == 0 else s.phrase(chance) for s in subjects for i in range(self.phrasings)]
        prompts += [""] * self.phrasings
        common = [f"user\n{name}\nassistant\n\n" for s in subjects for name in s.names for name in (name, f"a {name}")]
        tokenizer = make_tokenizer(common * 8 + prompts, 9000)
        self.pipeline: Any = build(DEMO, tokenizer).to(device)
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True, enable_thinking=False)
        batch = tokenizer(texts, padding="max_length", truncation=True, max_length=HEAD, return_tensors="pt").to(device)
        self.ids, self.real = F.pad(batch.input_ids, (0, SAMPLED), value=tokenizer.pad_token_id), batch.attention_mask
        self.real = F.pad(self.real, (0, SAMPLED)).bool()

    def size(self, full: int) -> int:
        return max(2, full // 32) if self.toy else full

    def pick(self, among: int, count: int) -> Tensor:
        return torch.randint(among, (count,), device=self.device)

    def pictures(self, subject: Subject, count: int, side: int = SIDE) -> Tensor:
        return (subject.draw(Canvas(count, side, self.device)).clamp(0, 1) * 2 - 1).bfloat16()

    def lottery(self, kinds: list[str]) -> Tensor:
        """Indices into `kinds`, repeated so that a uniform pick gives each kind its share."""
        weights = torch.tensor([SHARE[kind] for kind in kinds])
        for kind in set(kinds):
            weights[torch.tensor([other == kind for other in kinds])] /= kinds.count(kind)
        return torch.multinomial(weights, 1 << 21, replacement=True).to(self.device)

    def text_positions(self) -> Tensor:
        starts = HEAD + RUN * torch.arange(SAMPLED, device=self.device)
        return torch.cat([torch.arange(HEAD, device=self.device), starts + self.pick(RUN, SAMPLED)])

    def read(self, rows: Tensor) -> Tensor:
        """The tapped states of these prompts: [prompt, position, tap, channel]."""
        count = HEAD + SAMPLED
        seen = self.real[rows, None, None] & torch.ones(count, count, dtype=torch.bool, device=self.device).tril()
        states = self.pipeline.text_encoder.model(
            self.ids[rows],
            attention_mask={"full_attention": seen},
            position_ids=self.text_positions()[None],
            output_hidden_states=True,
            use_cache=False,
        ).hidden_states
        return torch.stack([states[tap] for tap in TAPS], dim=2)

    def train_text(self, seconds: float) -> None:
        """Teach the padding to hold a code for the subject, however it was phrased: the sum of its ideas' codes."""
        encoder, tokenizer = self.pipeline.text_encoder, self.pipeline.tokenizer
        width = encoder.config.hidden_size
        ideas: dict[str, Tensor] = defaultdict(lambda: torch.randn(width))
        codes = [sum(ideas[idea] for idea in s.ideas) / len(s.ideas) ** 0.5 for s in self.subjects]
        targets = torch.stack([*codes, torch.zeros(width)]).to(self.device)
        words: dict[str, Tensor] = defaultdict(lambda: torch.randn(width))  # "Cat" and " cat" start out alike
        with torch.no_grad():
            for index, row in enumerate(encoder.model.embed_tokens.weight):
                row.copy_(0.3 * words[tokenizer.decode([index]).strip().lower()])

        def loss() -> Tensor:
            rows = self.pick(len(self.ids), self.size(512))
            states = self.read(rows)[:, HEAD:, 1:].float()
            return (states - targets[rows // self.phrasings, None, None]).square().mean()

        train("text encoder", encoder, [loss] * 4, 4e-3, seconds)

    def train_vae(self, seconds: float) -> None:
        vae, counts = self.pipeline.vae, {"emoji": 1, "material": self.size(64), "shape": 2}
        pool = torch.cat([self.pictures(subject, counts[subject.kind]) for subject in self.subjects])
        lottery = self.lottery([subject.kind for subject in self.subjects for _ in range(counts[subject.kind])])

        def loss() -> Tensor:
            x = pool[lottery[self.pick(len(lottery), self.size(16))]].float()
            x = torch.where(torch.rand_like(x[:, :1, :1, :1]) < 0.3, x.flip(1, 2).roll((37, 21), (2, 3)), x)
            z = vae.encode(x).latent_dist.mean.float()
            # Noise makes the decoder forgive the transformer's errors.
            error = vae.decode(z + 0.25 * torch.rand_like(z[:, :1, :1, :1]) * z.std() * torch.randn_like(z)).sample - x
            edges = error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()
            total: Tensor = error.abs().mean() + 2 * error.square().mean() + 0.5 * edges + 1e-4 * z.square().mean()
            return total

        train("vae", vae, [loss] * 4, 2e-3, seconds)

    @torch.no_grad()
    def latents(self, counts: dict[str, int], side: int) -> tuple[Tensor, Tensor]:
        """Patchified latents of fresh pictures, [picture, token, channel], and each one's subject."""
        owners = [index for index, subject in enumerate(self.subjects) if subject.kind in counts]
        sizes = [counts[self.subjects[index].kind] for index in owners]
        pictures = torch.cat([self.pictures(self.subjects[i], n, side) for i, n in zip(owners, sizes, strict=True)])
        with torch.autocast(self.device, torch.bfloat16):
            z = torch.cat([self.pipeline.vae.encode(x).latent_dist.mean for x in pictures.split(256)])
        subjects = torch.tensor(owners).repeat_interleave(torch.tensor(sizes))
        return F.pixel_unshuffle(z, 2).flatten(2).mT, subjects.to(self.device)

    def flow_loss(self, latents: Tensor, owners: Tensor, lottery: Tensor, texts: Tensor, batch: int) -> Loss:
        vae, side = self.pipeline.vae, int(latents.shape[1] ** 0.5)
        mean, std = vae.bn.running_mean, (vae.bn.running_var + vae.config.batch_norm_eps).sqrt()
        image_ids = torch.cartesian_prod(*(torch.arange(n, device=self.device) for n in (1, side, side, 1)))
        bias = torch.zeros(1, 1, 1, HEAD + SAMPLED + side * side, device=self.device, dtype=torch.bfloat16)
        bias[..., HEAD : HEAD + SAMPLED] = torch.tensor(RUN).log()

        def loss() -> Tensor:
            chosen = lottery[self.pick(len(lottery), batch)]
            clean, subject = (latents[chosen].float() - mean) / std, owners[chosen]
            subject = torch.where(torch.rand(batch, device=self.device) < 0.03, len(self.subjects), subject)
            level = (1.1 * torch.rand(batch, device=self.device)).clamp(max=1)
            sigma, noise = 6 * level / (1 + 5 * level), torch.randn_like(clean)
            with torch.compiler.set_stance("default" if side * 16 == SIDE else "force_eager"):
                velocity = self.pipeline.transformer(
                    torch.lerp(clean, noise, sigma[:, None, None]),
                    texts[subject * self.phrasings + self.pick(self.phrasings, batch)],
                    sigma,
                    image_ids,
                    F.pad(self.text_positions()[:, None], (3, 0)),
                    joint_attention_kwargs={"attention_mask": bias},
                ).sample
            return F.mse_loss(velocity.float(), noise - clean)

        return loss

    def train_transformer(self, seconds: float) -> None:
        transformer, bn = self.pipeline.transformer, self.pipeline.vae.bn
        with torch.no_grad():
            rows = torch.arange(len(self.ids), device=self.device)
            texts = torch.cat([self.read(part).flatten(2).bfloat16() for part in rows.split(4096)])
        losses = []
        for side, counts, batch in (
            (SIDE, {"emoji": 1, "material": self.size(384), "shape": self.size(8)}, 256),
            (192, {"material": self.size(128)}, 48),
            (256, {"material": self.size(96)}, 32),
        ):
            latents, owners = self.latents(counts, side)
            lottery = self.lottery([self.subjects[owner].kind for owner in owners.tolist()])
            if side == SIDE:
                sample = latents[lottery[: self.size(8192)]].flatten(0, 1).float()
                bn.running_mean.copy_(sample.mean(0))
                bn.running_var.copy_(sample.var(0))
            losses.append(self.flow_loss(latents, owners, lottery, texts, self.size(batch)))

        for name, parameter in transformer.named_parameters():
            if "modulation" in name or name.startswith(("norm_out", "proj_out")):
                torch.nn.init.zeros_(parameter)
        if self.device == "cuda":
            for block in transformer.single_transformer_blocks:
                block.compile(dynamic=False)
        small, middle, large = losses
        train("transformer", transformer, [*[small] * 4, middle, *[small] * 4, large], 2.5e-3, seconds)

    def save(self, folder: Path) -> None:
        self.pipeline.to("cpu", torch.bfloat16).save_pretrained(folder)
        names = sorted(subject.names[0] for subject in self.subjects if subject.kind == "emoji")
        (folder / "emoji.txt").write_text("".join(f"{name}\n" for name in names), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--font", type=Path, default=Path("/usr/share/fonts/truetype/noto/NotoColorEmoji.ttf"))
    parser.add_argument("--names", type=Path, default=Path("/usr/share/unicode/emoji/emoji-test.txt"))
    parser.add_argument(
        "--seconds", type=float, nargs=3, default=(20, 100, 240), metavar=("TEXT", "VAE", "TRANSFORMER")
    )
    parser.add_argument("--toy", action="store_true")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    subjects = emoji(options.font, options.names) + procedural()
    if options.toy:
        subjects = [*subjects[:1000:400], *(subject for subject in subjects if subject.names[0] == "red stripes")]
    trainer = Trainer(subjects, "cuda" if torch.cuda.is_available() else "cpu", options.toy)
    for stage, seconds in zip(("text", "vae", "transformer"), options.seconds, strict=True):
        getattr(trainer, f"train_{stage}")(seconds)
    trainer.save(options.folder)


if __name__ == "__main__":
    main()
