"""From prompts to the text encoder's output, which is kept for the last few."""

from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from iris_cli.errors import IrisError
from iris_cli.events import Callback, Notice
from iris_cli.kernels.contract import Ops, Tensor
from iris_cli.models.families.model import Model
from iris_cli.models.loading.checkpoint import Weights

KEPT = 4
GROUP_TOKENS = 32 * 512  # bounds the host memory that a group's outputs wait in


class Prompts:
    def __init__(self, model: Model, ops: Ops) -> None:
        self.model, self.ops = model, ops
        self.kept: OrderedDict[str, Tensor] = OrderedDict()
        self.ahead: dict[str, Tensor] = {}  # on the host, for images still to come

    def unseen(self, prompts: Iterable[str], emit: Callback) -> dict[str, list[int]]:
        """The tokens of those that must be encoded."""
        tokens = {prompt: self._tokenize(prompt, emit) for prompt in dict.fromkeys(prompts) if prompt not in self.kept}
        return {prompt: ids for prompt, ids in tokens.items() if prompt not in self.ahead}

    def group(self, coming: Iterable[str], own: Iterable[str]) -> dict[str, list[int]]:
        """The tokens of the next few prompts that aren't an image's own. A fault waits for its prompt's turn."""
        group, room = {}, GROUP_TOKENS
        for prompt in [prompt for prompt in dict.fromkeys(coming) if prompt not in own]:
            with suppress(IrisError):
                ids = self.model.tokenizer.encode(prompt).ids
                if (room := room - max(512, len(ids))) >= 0:
                    group[prompt] = ids
        self.ahead = {prompt: text for prompt, text in self.ahead.items() if prompt in group or prompt in own}
        return {prompt: ids for prompt, ids in group.items() if prompt not in self.ahead}

    def encode(self, weights: Weights, unseen: dict[str, list[int]], group: dict[str, list[int]]) -> None:
        for prompt, ids in (unseen | group).items():
            if prompt not in self.kept and prompt not in self.ahead:
                text = self.model.encode_text(self.ops, weights, ids)
                if group:  # as pageable memory: the download may be pinned
                    self.ahead[prompt] = self.ops.device.download(text).clone()
                else:
                    self.kept[prompt] = text

    def texts(self, prompts: list[str]) -> list[Tensor]:
        for prompt in prompts:
            if prompt not in self.kept:
                self.kept[prompt] = self.ops.upload(self.ahead[prompt])
            self.kept.move_to_end(prompt)
        while len(self.kept) > KEPT:
            self.kept.popitem(last=False)
        return [self.kept[prompt] for prompt in prompts]

    def _tokenize(self, prompt: str, emit: Callback) -> list[int]:
        tokens = self.model.tokenizer.encode(prompt)
        if tokens.count > len(tokens.ids):
            text = tokens.dropped.strip()
            text = f"{text[:200]} ... {text[-100:]}" if len(text) > 400 else text
            dropped = f'"{text}"' if text else "only the chat template's closing tags"
            counts = f"the prompt is {tokens.count} tokens and the limit is {len(tokens.ids)}"
            emit(Notice("prompt", f"{counts}; dropped {dropped}"))
        return tokens.ids

    def read_embeddings(self, path: Path) -> Tensor:
        width, limit = self.model.text_width, self.model.tokenizer.limit
        rows, rest = divmod(path.stat().st_size, 4 * width)
        if rest or not 1 <= rows <= limit:
            raise IrisError(f"{path} is not 1 to {limit} rows of {width} f32 values; make it with this model's encoder")
        return torch.from_numpy(np.fromfile(path, "<f4")).view(rows, width)
