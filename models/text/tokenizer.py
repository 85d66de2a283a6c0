"""Prompts to token ids, through the model's own tokenizer.json."""

import re
import zlib
from pathlib import Path

import tokenizers

from iris_cli.errors import IrisError, UsageError, first_line
from iris_cli.models.loading.config import AGAIN, Config
from iris_cli.models.loading.storage import digest


class Tokenizer:
    def __init__(self, path: Path, template: str, limit: int, vocabulary: int) -> None:
        settings = path.with_name("tokenizer_config.json")
        try:
            self.inner = tokenizers.Tokenizer.from_buffer(data := path.read_bytes())
        except Exception as error:  # the library raises nothing narrower
            raise IrisError(f"can't read {path} ({first_line(error)}); {AGAIN}", "bad_file") from error
        self.inner.no_padding()
        self.inner.no_truncation()
        self.before, self.after = template.split("{}")
        self.name, self.limit, self.vocabulary = path.name, limit, vocabulary
        pad = "<|endoftext|>"
        if settings.is_file():
            config = Config(settings)
            pad = str(config.get("pad_token.content", config.get("pad_token", pad)))
        for token in (pad, *re.findall("<[^>]+>", template)):
            if self.inner.token_to_id(token) is None:
                raise IrisError(f"{path} lacks the token {token}; use this model's own tokenizer", "bad_file")
        self.pad: int = self.inner.encode(pad, add_special_tokens=False).ids[0]
        self.fingerprint = digest(zlib.crc32(data), len(data), pad)

    def encode(self, prompt: str) -> list[int]:
        # One string, as in training: a prompt's leading newline merges with the template's.
        ids: list[int] = self.inner.encode(self.before + prompt + self.after, add_special_tokens=False).ids
        if max(self.pad, *ids) >= self.vocabulary:
            remedy = "use this model's own tokenizer"
            raise IrisError(
                f"{self.name} has more tokens than the text encoder's {self.vocabulary}; {remedy}", "bad_file"
            )
        if len(ids) > self.limit:
            raise UsageError(f"the prompt is {len(ids)} tokens and this model's limit is {self.limit}; shorten it")
        return ids
