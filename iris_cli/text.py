"""Keep users' text as text, in terminals, commands and file names."""

import re
import shlex
import sys
import unicodedata
from collections.abc import Sequence

WINDOWS = sys.platform == "win32"

# Control characters, line separators, direction overrides and lone surrogates.
UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# What cmd or PowerShell would change or drop even between double quotes.
UNQUOTABLE = re.compile(rf'["“”„$`]|%.*%|\\$|^$|{UNSAFE.pattern}')


def printable(text: str) -> str:
    """One line that can't command a terminal."""
    return UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def command_line(words: Sequence[str]) -> str:
    """For bash or zsh. On Windows it is for PowerShell, and for cmd too if `is_quotable` and its program is plain."""
    if not WINDOWS:
        return " ".join(map(_posix_word, words))
    line = " ".join(map(_windows_word, words))
    return line if line.startswith(words[0]) else f"& {line}"  # PowerShell would take it for a string


def is_quotable(words: Sequence[str]) -> bool:
    """Whether every shell of this system reads their `command_line` alike."""
    return not WINDOWS or not any(map(UNQUOTABLE.search, words))


def _posix_word(word: str) -> str:
    if not UNSAFE.search(word):
        return shlex.quote(word)
    escaped = word.replace("\\", "\\\\").replace("'", "\\'")
    return "$'" + UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", escaped) + "'"


def _windows_word(word: str) -> str:
    if re.fullmatch(r"[\w-]+|[\w./\\][\w./\\:-]*", word):
        return word
    if UNQUOTABLE.search(word):
        return "'" + re.sub("['‘’‚‛]", r"\g<0>\g<0>", printable(word)) + "'"
    return f'"{word}"'


def slug(text: str) -> str:
    """The text's first words, in any script, as part of a file name that every system accepts."""
    encoding = sys.getfilesystemencoding()
    start = unicodedata.normalize("NFC", text[:200]).lower().encode(encoding, "replace").decode(encoding)
    words = "".join(char if unicodedata.category(char)[0] in "LNM" else " " for char in start).split()
    return "-".join(words)[:48].strip("-") or "image"


def file_stem(text: str) -> str:
    """The text, as far as every system allows it in a file's name."""
    kept = re.sub(r'[<>:"/\\|?*]+', "-", UNSAFE.sub("-", text[:120]))
    return kept.encode()[:120].decode(errors="ignore").strip(". ") or "-"
