"""`--wildcards`: turn `{a|b}` and `__file__` in a prompt into one of their options, by the image's seed."""

import json
import random
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

from iris_cli.errors import UsageError, first_line
from iris_cli.files import expand_home
from iris_cli.request import MAX_PROMPT, Verbatim

DEFAULT_FOLDER = "wildcards"
MAX_DEPTH = 50
MAX_BYTES = 16 << 20  # of one file
# A name doesn't start inside a word, as it would in <lora:ink__v2__final>.
TOKEN = re.compile(r"\\[{}|_]|\$?\{|\}|(?<!\s)\s+\|\s+|\||(?<![A-Za-z0-9])__(?P<name>[^\s_{}|][^\n{}|]{0,200}?)__")
WEIGHT = re.compile(r"\s*(\d{1,9}(?:\.\d*)?|\.\d+)::")
SEVERAL = re.compile(r"\s*[~@]?\d*-?\d*\$\$")

Template = list["str | Choice"]


class Choice:
    def __init__(self, options: list[Template], weights: list[float] | None = None) -> None:
        self.options, self.thresholds = options, weights and list(accumulate(weights))
        self.size: int = 1 + max(map(_size, options))  # an empty choice takes time too
        self.depth: int = 1 + max(
            (part.depth for each in options for part in each if isinstance(part, Choice)), default=0
        )
        _check_depth(self.depth)


@dataclass
class Braces:
    """What has been read since a `{`."""

    start: int = 0
    options: list[Template] = field(default_factory=lambda: [[]])


class Wildcards:
    def __init__(self, folder: str = "") -> None:
        self.folder = Path(expand_home(folder or DEFAULT_FOLDER))
        if folder and not self.folder.is_dir():
            raise UsageError(f"there is no folder {self.folder} for --wildcards; check the path")
        self._files: dict[Path, Choice] = {}
        self._reading: list[Path] = []
        self._named = lru_cache(None)(self._choice_named)
        self._template = lru_cache(64)(self._read_prompt)

    def check(self, prompt: str) -> None:
        """Refuse a prompt that any seed would fail on."""
        if not isinstance(prompt, Verbatim):
            self._template(prompt)

    def expand(self, prompt: str, seed: int) -> str:
        if isinstance(prompt, Verbatim):
            return prompt
        return "".join(_choose(self._template(prompt), random.Random(seed)))

    def _read_prompt(self, prompt: str) -> Template:
        if _size(template := self._parse(prompt)) > MAX_PROMPT:
            raise UsageError(f"its wildcards can take the prompt past {MAX_PROMPT:,} characters; use fewer of them")
        return template

    def _parse(self, text: str) -> Template:
        stack, done = [Braces()], 0
        for match in TOKEN.finditer(text):
            token, option = match[0], stack[-1].options[-1]
            option.append(text[done : match.start()])
            done = match.end()
            if match["name"]:
                option.append(self._named(match["name"]))
            elif token == "${" or (token == "{" and SEVERAL.match(text, done)):
                raise UsageError(
                    f"Iris has neither variables nor $$ in wildcards, as in {text[match.start() :][:40]!r}; "
                    r"write {a|b}, or \{ for a brace"
                )
            elif token == "{":
                stack.append(Braces(match.start()))
                _check_depth(len(stack) - 1)
            elif token == "}" and len(stack) > 1:
                options = stack.pop().options
                stack[-1].options[-1] += [_weighted(options)] if len(options) > 1 else ["{", *options[0], "}"]
            elif token.strip() == "|" and len(stack) > 1:
                stack[-1].options.append([])
            else:
                option.append(token.removeprefix("\\"))
        stack[-1].options[-1].append(text[done:])
        if unclosed := [each.start for each in stack if len(each.options) > 1]:
            raise UsageError(rf"nothing closes {text[unclosed[0] :][:40]!r}; add a }}, or write \{{ for a brace")
        return [part for each in stack for part in ("{", *each.options[0])][1:]

    def _choice_named(self, name: str) -> Choice:
        """A name is only compared with what the folder lists, in any letter case, so `..` or a drive finds nothing."""
        found = [self.folder]
        for part in re.split(r"[/\\]", _folded(name).removesuffix(".txt").replace("[", "[[]") + ".txt"):
            listed = (path for folder in found if folder.is_dir() for path in sorted(folder.iterdir(), key=str))
            found = [path for path in listed if fnmatchcase(_folded(path.name), part) and path.name[0] != "."]
        if not (found := [path for path in found if path.is_file()]):
            remedy = "check the name" if self.folder.is_dir() else "name the folder with --wildcards DIR"
            raise UsageError(rf"there is no {name}.txt in {self.folder} for __{name}__; {remedy}, or write \_ for a _")
        choices = [self._file(path) for path in found]
        return choices[0] if len(choices) == 1 else Choice([option for each in choices for option in each.options])

    def _file(self, path: Path) -> Choice:
        if path in self._reading:
            circle = " > ".join(each.stem for each in (*self._reading[self._reading.index(path) :], path))
            raise UsageError(f"the wildcard {path.stem} includes itself ({circle}); remove that line")
        if path not in self._files:
            _check_depth(len(self._reading) + 1)
            self._reading.append(path)
            try:
                self._files[path] = Choice(list(self._options(path)))
            finally:
                self._reading.pop()
        return self._files[path]

    def _options(self, path: Path) -> Iterator[Template]:
        lines = [line.strip() for line in re.split(r"\r\n?|\n", self._text(path))]
        if not (numbered := [(number, line) for number, line in enumerate(lines, 1) if line[:1] not in ("", "#")]):
            raise UsageError(f"{path} is empty; write one option on each line")
        for number, line in numbered:
            try:
                yield self._parse(line) if TOKEN.search(line) else [line]
            except UsageError as error:
                if error.__cause__:  # a file that this one includes has said where
                    raise
                raise UsageError(f"{path}, line {number}: {error}") from error

    def _text(self, path: Path) -> str:
        """It ends up in images that people share, so no link may bring in another file's."""
        if not path.resolve().is_relative_to(self.folder.resolve()):
            raise UsageError(f"{path} leaves the wildcards' folder through a link; copy the file there")
        try:
            if path.stat().st_size > MAX_BYTES:
                raise UsageError(f"{path} is over {MAX_BYTES >> 20} MiB; shorten it")
            data = path.read_bytes()
            return data.decode(json.detect_encoding(data)).replace("\ufeff", "")  # UTF-8, or what its mark says
        except UnicodeError:
            raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
        except OSError as error:
            raise UsageError(f"can't read {path} ({first_line(error)}); check its permissions") from None


def _folded(name: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name).lower()


def _weighted(options: list[Template]) -> Choice:
    """An option may start with its weight, as in `{3::a|b}`."""
    weights = []
    for option in options:
        match = WEIGHT.match(start := str(option[0]))
        option[0] = start[match.end() if match else 0 :]
        weights.append(float(match[1]) if match else 1.0)
    if not any(weights):
        raise UsageError("every option of a wildcard has the weight 0; raise one")
    return Choice(options, weights)


def _size(template: Template) -> int:
    """No less than the length of its longest expansion."""
    return sum(len(part) if isinstance(part, str) else part.size for part in template)


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise UsageError(f"wildcards are nested over {MAX_DEPTH} deep; flatten them")


def _choose(template: Template, dice: random.Random) -> Iterator[str]:
    for part in template:
        if isinstance(part, str):
            yield part
        else:
            yield from _choose(dice.choices(part.options, cum_weights=part.thresholds)[0], dice)
