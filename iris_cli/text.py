"""Keep users' text as text, in terminals and in file names."""

import re
import sys
import unicodedata

# Control characters, line separators, direction overrides and lone surrogates.
UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line that can't command a terminal."""
    return UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def slug(text: str) -> str:
    """The text's first words, in any script, as part of a file name that every system accepts."""
    encoding = sys.getfilesystemencoding()
    start = unicodedata.normalize("NFC", text[:200]).lower().encode(encoding, "replace").decode(encoding)
    words = "".join(char if unicodedata.category(char)[0] in "LNM" else " " for char in start).split()
    return "-".join(words)[:48].strip("-") or "image"
