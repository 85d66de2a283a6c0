"""What `-o` means: where each image of a run goes."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from iris_cli import files
from iris_cli.errors import IrisError, UsageError, first_line
from iris_cli.images.formats import FORMATS, format_of
from iris_cli.settings import Choice
from iris_cli.text import UNSAFE, slug

SUFFIXES = {"png": ".png", "jpeg": ".jpg", "webp": ".webp", "ppm": ".ppm"}
FORMAT = Choice(*SUFFIXES, aliases={"jpg": "jpeg"})
STANDARD_OUTPUT = "-"


class Destination:
    def __init__(self, output: str | None, format: str | None = None) -> None:
        self.streams = output == STANDARD_OUTPUT
        path = Path(files.expand_home("." if self.streams else output or "."))
        files.check_name(path)
        is_folder = not path.suffix or path.is_dir() or (output or "").endswith(("/", os.sep))
        self.folder = path if is_folder else path.parent
        self.file = None if is_folder else path
        if self.file:
            format_of(self.file)
        self.format = format

    def suffix(self, format: str | None = None) -> str:
        """Of a name that has none. `format` is the image's own."""
        return self.file.suffix if self.file else SUFFIXES[format or self.format or "png"]

    def prepare(self) -> None:
        """Make the folder if one was named, and prove that it takes files."""
        if self.streams:
            return
        if self.file is None:
            make_folder(self.folder)
        elif not self.folder.is_dir():
            message = f"can't write {self.file}: there is no folder {self.folder}; create it, or change -o"
            raise IrisError(message, "write_failed")
        files.check_writable(self.file or self.folder / "image.png")

    def single(self, prompt: str, seed: int) -> Path:
        return self.folder / f"{slug(prompt)}-{seed}{self.suffix()}"

    def numbered(self, number: int, prompt: str, format: str | None = None, label: str = "") -> Path:
        if self.file:
            return self.file.with_stem(f"{self.file.stem}-{number:05d}{label}")
        return self.folder / f"{number:05d}-{slug(prompt)}{label}{self.suffix(format)}"

    def numbered_files(self) -> Iterator[tuple[Path, int]]:
        """The files that `numbered` may have named, each with its number."""
        start = f"{self.file.stem}-" if self.file else ""
        pattern = re.compile(rf"{re.escape(start)}(\d{{5,}})(-.*)?", re.ASCII)
        paths = sorted(path for path in self.folder.glob("*") if path.suffix.lower() in FORMATS)
        return ((path, int(match[1])) for path in paths if (match := pattern.fullmatch(path.stem)))

    def inside(self, name: str, format: str | None = None) -> Path:
        """An image's own output name, which must stay inside the folder."""
        parts = PureWindowsPath(name)  # both kinds of slash, and drives
        if parts.anchor or not parts.name or ".." in parts.parts or UNSAFE.search(name) or ":" in name:
            raise UsageError(f"the output name {name[:80]!r} isn't a plain path inside the output folder; change it")
        try:
            longest = max(len(os.fsencode(part)) for part in parts.parts)
        except UnicodeEncodeError as error:
            raise UsageError(f"{name[:80]!r} can't be a file's name in {error.encoding}; use a UTF-8 locale") from None
        if longest > 200:
            raise UsageError("the output name is over 200 bytes long; shorten it")
        files.check_name(path := self.folder.joinpath(*parts.parts))
        if not Path(os.path.realpath(path.parent)).is_relative_to(os.path.realpath(self.folder)):
            raise UsageError(f"the output name {name!r} leaves the output folder through a link; change it")
        path = path if path.suffix else path.with_suffix(self.suffix(format))
        format_of(path)
        return path


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        message = f"can't make the folder {folder} ({first_line(error)}); choose another with -o"
        raise IrisError(message, "write_failed") from error
