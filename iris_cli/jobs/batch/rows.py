"""Turn a batch's rows into images to make, check them all first, and find those that an earlier run finished."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from iris_cli import files
from iris_cli.errors import IrisError, UsageError
from iris_cli.images import formats, metadata
from iris_cli.images.pictures import check_files
from iris_cli.jobs.batch.reader import BatchFile, Row
from iris_cli.jobs.destination import Destination, format_of
from iris_cli.jobs.executor import SHOWN_FAULTS, Executor, Job
from iris_cli.request import Request, map_files, nth_seed, override


class Batch:
    def __init__(self, file: BatchFile, fields: Mapping[str, Any], count: int, destination: Destination) -> None:
        self.file, self.count, self.destination = file, count, destination
        self.fields = {name: value for name, value in fields.items() if name != "seed"}
        self.total = 0
        self.depends_on_model = False

    def _read(self, row: Row) -> tuple[Request, int, Path | None]:
        flags = row.flags()
        count, name = flags.pop("count", self.count), flags.pop("output", None)
        fields = map_files(flags, lambda written, _: self.file.folder / written)
        return Request(**override(self.fields, fields)), count, name and self.destination.inside(name)

    def check(self, report: Callable[[str], None], executor: Executor | None = None) -> None:
        """Check every row, and report the first faults by line. With an executor, check what only the model knows."""
        self.total, faults = 0, []
        try:
            for row in self.file.rows():
                try:
                    request, count, path = self._read(row)
                    self.total += count
                    self.depends_on_model |= bool(request.negative_prompt or request.inputs)
                    check_files(request)
                    if named := path or self.destination.file:
                        formats.check_fits(request, named)
                    if executor:
                        executor.check(request)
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
        if not self.total:
            raise UsageError(f"{self.file.name} holds no prompts; write one on each line")

    def jobs(self, seed: int) -> Iterator[Job]:
        done = 0
        for row in self.file.rows():
            request, count, named = self._read(row)
            for copy in range(count):
                path = self.destination.numbered(done + 1, request.prompt)
                if named:
                    path = named if count == 1 else named.with_stem(f"{named.stem}-{copy + 1:05d}")
                if request.seed is None or request.seed < 0:
                    yield Job(replace(request, seed=nth_seed(seed, done)), path, line=row.line, offset=done)
                else:
                    yield Job(replace(request, seed=nth_seed(request.seed, copy)), path, line=row.line)
                done += 1

    def earlier_seed(self, executor: Executor) -> int | None:
        """The seed of the latest run of this batch. The images themselves are the only record of a run."""
        for job in self.jobs(0):
            if job.offset is not None and (seeds := _seeds_on_disk(job, executor)):
                return nth_seed(seeds[-1], -job.offset)
        return None


def is_finished(job: Job, executor: Executor) -> bool:
    if format_of(job.path) == "PPM":  # it has no metadata to compare
        return job.path.exists()
    return job.request.seed in _seeds_on_disk(job, executor)


def _seeds_on_disk(job: Job, executor: Executor) -> list[int]:
    """The seeds, oldest first, of the files under this job's name that have its model and all its other settings."""

    def essence(record: metadata.Record) -> object:
        return record["fingerprint"], map_files(record["settings"], lambda entry, _: entry["sha256"]) | {"seed": 0}

    seeds = []
    for path in sorted(takewhile(Path.exists, files.variants(job.path)), key=lambda path: path.stat().st_mtime):
        with suppress(IrisError):  # someone else's file, or a row that will fail when its turn comes
            record = formats.read_record(path)
            if essence(record) == essence(executor.describe(job.request)):
                seeds.append(record["settings"]["seed"])
    return seeds
