"""Prompts to token ids, through the model's own tokenizer.json."""

from dataclasses import dataclass
from pathlib import Path

import tokenizers

from iris_cli.errors import IrisError, first_line
from iris_cli.models.loading.config import AGAIN, Config


@dataclass(frozen=True)
class Tokens:
    ids: list[int]  # cut to the limit, and not padded
    count: int  # before the cut, with the chat template's own tokens
    dropped: str  # the prompt's text after the cut


class Tokenizer:
    def __init__(self, path: Path, template: str, limit: int, vocabulary: int) -> None:
        settings = path.with_name("tokenizer_config.json")
        try:
            self.inner = tokenizers.Tokenizer.from_buffer(path.read_bytes())
        except Exception as error:  # the library raises nothing narrower
            raise IrisError(f"can't read {path} ({first_line(error)}); {AGAIN}") from error
        self.inner.no_padding()
        self.inner.no_truncation()
        self.before, self.after = template.split("{}")
        self.path, self.limit, self.vocabulary = path, limit, vocabulary
        pad = "<|endoftext|>"
        if settings.is_file():
            config = Config(settings)
            pad = str(config.get("pad_token.content", config.get("pad_token", pad)))
        if (pad_id := self.inner.token_to_id(pad)) is None:
            raise IrisError(f"{path} lacks the padding token {pad}; {AGAIN}")
        self.pad: int = pad_id

    def encode(self, prompt: str) -> Tokens:
        # One string, as in training: a prompt's leading newline merges with the template's.
        encoding = self.inner.encode(self.before + prompt + self.after, add_special_tokens=False)
        ids = encoding.ids
        if max(self.pad, *ids) >= self.vocabulary:
            raise IrisError(f"{self.path} has more tokens than the text encoder's {self.vocabulary}; {AGAIN}")
        dropped = prompt[encoding.offsets[self.limit][0] - len(self.before) :] if len(ids) > self.limit else ""
        return Tokens(ids[: self.limit], len(ids), dropped)
