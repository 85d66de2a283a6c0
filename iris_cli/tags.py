"""AUTOMATIC1111's `<lora:NAME:SCALE>` in a prompt."""

import re

from iris_cli.errors import UsageError

TAG = re.compile(r"<\s*(lora|lyco|hypernet)\s*:([^<>]+)>", re.IGNORECASE)


class Verbatim(str):
    """A prompt that is drawn as it is, whatever tags it may seem to hold. Those out of an image's record are such."""


def find(prompt: str) -> list[re.Match[str]]:
    return [] if isinstance(prompt, Verbatim) else list(TAG.finditer(prompt))


def loras(prompt: str) -> list[str]:
    """What the prompt's tags ask for, as `--lora` takes it."""
    found = []
    for tag in find(prompt):
        if tag[1].lower() == "hypernet":
            raise UsageError(f"Iris has no hypernetworks; remove {tag[0][:60]!r}")
        parts = [part.strip() for part in tag[2].split(":")]
        if not parts[0] or (len(parts) > 2 and re.fullmatch(r"[-+\d.]+|\w+=.*", parts[-2])):
            raise UsageError(f"Iris can't read the tag {tag[0][:60]!r}; write it as <lora:NAME:SCALE>")
        found.append(":".join(parts))
    return found


def without(prompt: str) -> str:
    """The prompt without its tags, and without the spaces and commas that only set them apart."""
    if not find(prompt):
        return prompt
    pieces = [piece for piece in map(str.strip, TAG.split(prompt)[::3]) if piece.strip(",")] or [""]
    kept = pieces[:1]
    for piece in pieces[1:]:
        twice = kept[-1].endswith(",") and piece[0] == ","
        kept.append(piece[1:] if twice else piece if piece[0] in ",.;" else f" {piece}")
    return Verbatim("".join(kept).strip(", "))
