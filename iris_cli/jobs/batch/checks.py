"""Check all of a run's images before the first is made."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from iris_cli import files, tags
from iris_cli.errors import IrisError, UsageError
from iris_cli.images import formats, saving
from iris_cli.jobs.batch.rows import Batch, Entry, spelling
from iris_cli.jobs.batch.source import UnknownColumnsError
from iris_cli.jobs.executor import MAX_IMAGES, SHOWN_FAULTS, Executor, Job, Place
from iris_cli.model_settings import ModelSettings
from iris_cli.request import PICTURE_SETTINGS, InputFile, Request

if TYPE_CHECKING:
    from iris_cli.images.replay import Replay

SHORT_PROMPT = 1000  # bytes, which no tokenizer turns into more tokens than a model reads
STAND_IN = InputFile("a reference", b"P5 1 1 255 \0")
KINDS = 64  # of request, up to which the model is asked about each kind and not about each row
EXPANDED = 1000  # copies of a row whose wildcards are tried
Report = Callable[[IrisError], None]


class Checks:
    def __init__(self, batch: Batch, seed: int, report: Report) -> None:
        """`report` is told of every fault but the last, which is raised."""
        self.batch, self.seed, self.report = batch, seed, report
        self.replays: dict[tuple[Replay, Request], Entry] = {}  # the earlier images that rows make again
        self.has_templates = False
        self._kinds: set[Request] = set()
        self._readers: dict[object, Place | None] = {}  # each input file, with its only image's place if it has one

    def without_model(self, check_lora: Callable[[str], object]) -> None:
        batch, total, twins = self.batch, 0, dict[tuple[int, int], Place]()
        check_once, lora_once = lru_cache(KINDS)(check_request), lru_cache(KINDS)(check_lora)

        def check_entry(entry: Entry) -> None:
            nonlocal total
            if (total := total + entry.copies) > MAX_IMAGES and (batch.expansion.combinations or entry.place.picture):
                raise _TooManyError(f"the run has over {MAX_IMAGES:,} images; split it, or lower --count")
            path = batch.made_up(entry, batch.request(entry, self.seed), 0) if entry.template else entry.output
            suffix = path.suffix if path else batch.destination.suffix(entry.format)
            self.has_templates |= bool(entry.template)
            for kind in self._kinds_of(entry):
                if len(self._kinds) <= KINDS:
                    self._kinds.add(for_model(kind))
                for name in kind.loras():
                    lora_once(name)
                try:
                    check_once(kind, suffix)
                except IrisError as error:
                    if isinstance(error, UsageError) or not _is_the_pictures_own(entry):
                        raise
            if entry.replay:
                self.replays.setdefault((entry.replay, for_model(_kind(entry.request))), entry)
            if batch.expansion.seed_by_content and entry.own_seed is None:
                other = twins.setdefault((entry.offset, hash(repr(entry.request))), entry.place)
                if other != entry.place:
                    raise UsageError(f"it would be the same image as {other}; give each an id, or use a count")
            for output in entry.outputs():
                if (other := batch.named.setdefault(spelling(output), entry.place)) != entry.place:
                    raise UsageError(f"its output {output.name} is also that of {other}; rename one")
            for found in set(map(_identity, [*entry.request.files(), entry.place.picture])) - {None}:
                self._readers[found] = None if found in self._readers or entry.copies > 1 else entry.place

        self._check_entries(check_entry)
        if not total:
            raise UsageError(f"{batch.source.name} holds no prompts; write one on each line")
        if total > 1 and batch.destination.streams:
            raise UsageError(f"-o - takes one image, and this run has {total:,}; pass a folder")
        batch.total = total

    def with_model(self, executor: Executor) -> None:
        @lru_cache(KINDS)
        def fault(kind: Request) -> IrisError | None:
            try:
                executor.check(kind)
            except IrisError as error:
                return error
            return None

        def check_entry(entry: Entry) -> None:
            for kind in self._kinds_of(entry):
                if error := fault(for_model(kind)):
                    raise error

        if len(self._kinds) > KINDS or any(map(fault, self._kinds)):
            self._check_entries(check_entry)

    def replayed(self, executor: Executor, given: ModelSettings) -> list[str]:
        """Refuse weights that aren't those of the images to make again. It returns the first other differences."""
        describe, found = lru_cache(KINDS)(executor.describe), list[str]()
        for (replay, kind), entry in self.replays.items():
            try:
                found += replay.check_record(describe(kind), given, executor.origin)
            except IrisError as error:
                error.row = entry.place.as_json()
                raise
        found = list(dict.fromkeys(found))
        return found[:SHOWN_FAULTS] + [f"there are {len(found) - SHOWN_FAULTS} more such"] * (len(found) > SHOWN_FAULTS)

    def outputs(self, jobs: Iterable[Job], reads: list[object]) -> None:
        """Refuse to replace a file that is to be kept. `reads` are the run's files besides its rows' own."""
        for job in jobs:
            if job.replaces != "none" and (found := files.identity(job.path)):
                saving.check_replaceable(job.path, [*reads, *job.request.files()], job.replaces == "any")
                shared = self.batch.total > 1 and job.place.line is None and found in map(_identity, reads)
                if shared or self._readers.get(found, job.place) != job.place:
                    error = IrisError(
                        f"{job.path} is read for another image of this run; choose another name", "exists"
                    )
                    raise job.place.fault(error, self.batch.source.name)

    def _kinds_of(self, entry: Entry) -> Iterator[Request]:
        if not self.batch.expansion.wildcards:
            return iter([_kind(entry.request)])
        seeds = map(partial(entry.seed, self.seed), range(min(entry.copies, EXPANDED)))
        return (_kind(self.batch.request(entry, seed)) for seed in seeds)

    def _check_entries(self, check: Callable[[Entry], None]) -> None:
        batch, faults, unknown = self.batch, dict[str, IrisError](), dict[str, Place]()
        try:
            for number, row in enumerate(batch.source.rows(), 1):
                for picture in batch.pictures:
                    place = Place(row.line, None, picture and picture.path)
                    try:
                        place = place._replace(id=(flags := row.flags()).get("id"))
                        for entry in batch.expand(row, number, flags, picture):
                            check(entry)
                    except UnknownColumnsError as error:
                        unknown |= {name: place for name in error.names if name not in unknown and len(unknown) < 100}
                    except _TooManyError:
                        raise
                    except IrisError as error:
                        fault = place._replace(id=error.row.get("id", place.id)).fault(error, batch.source.name)
                        faults.setdefault(f"{row.line} {error}", fault)  # once, if it is every picture's
                        if len(faults) == SHOWN_FAULTS:
                            raise UsageError(f"stopped checking after {SHOWN_FAULTS} faults") from error
        except UsageError as error:
            faults["last"] = error
        if unknown:
            faults["unknown"] = next(iter(unknown.values())).fault(UnknownColumnsError([*unknown]), batch.source.name)
        for fault in list(faults.values())[:-1]:
            self.report(fault)
        if faults:
            raise list(faults.values())[-1]


class _TooManyError(UsageError):
    pass


def check_request(request: Request, suffix: str) -> None:
    """Refuse what can be refused without a model: faulty input files, and what the output's format can't hold."""
    size = 0, 0
    if request.files() or request.upscale:  # Pillow is slow to import
        from iris_cli.images import canvas, pictures

        pictures.check_files(request)
        size = canvas.check(request) if request.keeps_picture or request.upscale else size
    formats.check_fits(request, suffix, size)


def _is_the_pictures_own(entry: Entry) -> bool:
    """Whether one of `--each`'s pictures can't be opened. It then fails alone, when its turn comes."""
    from iris_cli.images import pictures

    try:
        pictures.check_files(Request(init=entry.place.picture))
    except IrisError:
        return True
    return False


def _identity(file: object) -> object:
    return files.identity(file) if isinstance(file, str | Path) else None


def _kind(request: Request) -> Request:
    """The request, less all that no check depends on."""
    short = len(request.prompt.encode()) <= SHORT_PROMPT
    lists: dict[str, Any] = {name: tuple(value) for name, value in vars(request).items() if type(value) is list}
    prompt = "".join(tag[0] for tag in tags.find(request.prompt)) if short else request.prompt
    return replace(request, prompt=prompt, seed=None, **lists)


@lru_cache(KINDS)
def for_model(request: Request) -> Request:
    """A model cares how many references there are, and not for any picture. So none is sent to a server twice."""
    unset = {name: getattr(Request, name) for name in PICTURE_SETTINGS}
    return replace(request, inputs=(STAND_IN,) * len(request.inputs), width=None, height=None, **unset)
