"""Turn a batch's rows into images to make, and check them all first."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from iris_cli import files
from iris_cli.errors import IrisError, UsageError
from iris_cli.images import saving
from iris_cli.jobs.batch.reader import BatchFile, Row
from iris_cli.jobs.copies import check_request
from iris_cli.jobs.destination import Destination
from iris_cli.jobs.executor import SHOWN_FAULTS, Executor, Job
from iris_cli.request import PICTURE_SETTINGS, InputFile, Request, map_files, nth_seed

SHORT_PROMPT = 1000  # bytes, which no tokenizer turns into more tokens than a model reads
STAND_IN = InputFile("a reference", b"P5 1 1 255 \0")
KINDS = 64  # of request, up to which the model is asked about each kind and not about each row


class Entry(NamedTuple):
    """A row that has been read."""

    line: int
    request: Request
    copies: int
    output: Path | None
    position: int  # of its first image in the batch, from 0

    @property
    def own_seed(self) -> int | None:
        return None if self.request.seed == -1 else self.request.seed

    def outputs(self) -> Iterator[Path]:
        if self.output is not None:
            for copy in range(self.copies):
                yield self.output if self.copies == 1 else self.output.with_stem(f"{self.output.stem}-{copy + 1:05d}")


class Batch:
    def __init__(
        self,
        file: BatchFile,
        fields: Callable[[Mapping[str, Any]], dict[str, Any]],
        count: int,
        destination: Destination,
    ) -> None:
        """`fields` lays a row's settings over the command line's."""
        self.file, self.fields, self.count, self.destination = file, fields, count, destination
        self.total = 0
        self._kinds: set[Request] = set()
        self._named: dict[str, int] = {}  # each row's output, with its line
        self._readers: dict[object, int | None] = {}  # each input file, with the line of its only image if it has one

    def _read(self, row: Row, position: int) -> Entry:
        flags = row.flags()
        count, name = flags.pop("count", self.count), flags.pop("output", None)
        fields = self.fields(map_files(flags, lambda written, _: self.file.folder / written))
        fields["seed"] = flags.get("seed")  # the command line's is the run's
        output = self.destination.inside(name) if name else self.destination.file if self.total == 1 else None
        return Entry(row.line, Request(**fields), count, output, position)

    def entries(self) -> Iterator[Entry]:
        position = 0
        for row in self.file.rows():
            yield (entry := self._read(row, position))
            position += entry.copies

    def check(self, report: Callable[[str], None]) -> None:
        """Check all that needs no model."""
        total, check_once = 0, lru_cache(KINDS)(check_request)

        def check_row(entry: Entry) -> None:
            nonlocal total
            total, path, kind = total + entry.copies, entry.output or self.destination.file, _kind(entry.request)
            if len(self._kinds) <= KINDS:
                self._kinds.add(_for_model(kind))
            check_once(kind, path and Path(f"image{path.suffix}"))
            for output in entry.outputs():
                if (other := self._named.setdefault(_spelling(output), entry.line)) != entry.line:
                    raise UsageError(f"its output {output.name} is also that of line {other}; rename one")
            for found in set(map(files.identity, entry.request.files())):
                self._readers[found] = None if found in self._readers or entry.copies > 1 else entry.line

        self._check_rows(check_row, report)
        if not total:
            raise UsageError(f"{self.file.name} holds no prompts; write one on each line")
        self.total = total

    def check_with(self, executor: Executor, report: Callable[[str], None]) -> None:
        """Check what only the model knows."""

        @lru_cache(KINDS)
        def fault(kind: Request) -> IrisError | None:
            try:
                executor.check(kind)
            except IrisError as error:
                return error
            return None

        def check_row(entry: Entry) -> None:
            if error := fault(_for_model(_kind(entry.request))):
                raise error

        if len(self._kinds) > KINDS or any(map(fault, self._kinds)):
            self._check_rows(check_row, report)

    def _check_rows(self, check: Callable[[Entry], None], report: Callable[[str], None]) -> None:
        """Report the first faults by line, and raise the last."""
        faults = []
        try:
            for row in self.file.rows():
                try:
                    check(self._read(row, 0))
                except IrisError as error:
                    faults.append(self.file.fault(row.line, error))
                    if len(faults) == SHOWN_FAULTS:
                        raise UsageError(f"stopped checking {self.file.name} after {SHOWN_FAULTS} faults") from error
        except UsageError as error:
            faults.append(error)
        for fault in faults[:-1]:
            report(str(fault))
        if faults:
            raise faults[-1]

    def jobs(self, seed: int, overwrite: bool = False) -> Iterator[Job]:
        for entry in self.entries():
            outputs, own = entry.outputs(), entry.own_seed
            for copy in range(entry.copies):
                path = next(outputs, None) or self._unclaimed(
                    self.destination.numbered(entry.position + copy + 1, entry.request.prompt)
                )
                request = replace(
                    entry.request, seed=nth_seed(seed, entry.position + copy) if own is None else nth_seed(own, copy)
                )
                yield Job(
                    request,
                    path,
                    "any" if overwrite else "own" if path == self.destination.file else "none",
                    bool(entry.output),
                    entry.line,
                )

    def is_output(self, path: Path) -> bool:
        """Whether some row names it."""
        return bool(self._named) and _spelling(path) in self._named

    def _unclaimed(self, path: Path) -> Path:
        return next(each for each in files.variants(path) if not self.is_output(each))

    def check_outputs(self, jobs: Iterable[Job], reads: list[object]) -> None:
        """Refuse to replace a file that is to be kept. `reads` are the run's files besides its rows' own."""
        for job in jobs:
            if job.replaces != "none" and (found := files.identity(job.path)):
                saving.check_replaceable(job.path, [*reads, *job.request.files()], job.replaces == "any")
                if self._readers.get(found, job.line) != job.line:
                    raise self.file.fault(
                        job.line or 0, f"another image of this run reads {job.path}; choose another output"
                    )


def _kind(request: Request) -> Request:
    """The request, less all that no check depends on."""
    short = len(request.prompt.encode()) <= SHORT_PROMPT
    return replace(
        request,
        prompt="" if short else request.prompt,
        seed=None,
        inputs=tuple(request.inputs),
        sigmas=request.sigmas and tuple(request.sigmas),
    )


def _for_model(request: Request) -> Request:
    """A model cares how many references there are, and not for any picture. So none is sent to a server twice."""
    cleared = {name: getattr(Request, name) for name in (*PICTURE_SETTINGS, "width", "height")}
    return replace(request, inputs=(STAND_IN,) * len(request.inputs), **cleared)


def _spelling(path: Path) -> str:
    """The same for all names that Windows or macOS would take for one file."""
    return unicodedata.normalize("NFC", os.path.realpath(path)).casefold()
