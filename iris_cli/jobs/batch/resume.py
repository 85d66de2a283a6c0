"""Find the images of a batch that an earlier run finished. There is no state file: the images say what they are.

An image counts for a row if it has the row's settings and model, whatever line the row is on by now. A row without a
seed takes the run's seed plus its position, so its image must also be of this run.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from iris_cli import files
from iris_cli.errors import IrisError
from iris_cli.images import format1, saving
from iris_cli.images.formats import FORMATS
from iris_cli.images.metadata import Record
from iris_cli.jobs.batch.rows import Batch, Entry
from iris_cli.jobs.executor import Executor, Job
from iris_cli.request import map_files, nth_seed, random_seed


@dataclass(eq=False)
class Found:
    path: Path
    key: str
    prompt: str
    seed: int
    run_seed: int = 0  # its seed, less the position that the number in its name stands for
    taken: bool = False


class Wanted(NamedTuple):
    """One image of a row that has candidates."""

    position: int
    keys: tuple[str, ...]
    own_seed: int | None


class Resumption:
    def __init__(self, batch: Batch, executor: Executor, seed: int | None, compared: list[str]) -> None:
        """`seed` is the run's, if the user chose one. `compared` must match too, besides the settings and weights."""
        self.batch, self.executor, self.compared = batch, executor, compared
        self.matches: dict[int, Found] = {}  # by position
        pools: dict[str, list[Found]] = defaultdict(list)
        for path, number in batch.destination.numbered_files():
            if not batch.is_output(path) and (found := self._read(path)):
                found.run_seed = nth_seed(found.seed, 1 - number)
                pools[found.key].append(found)
        prompts = {each[0].prompt for each in pools.values()}

        numbered, named = list[Wanted](), list[tuple[Wanted, list[Found]]]()
        for entry in batch.entries():
            if entry.output is None and entry.request.prompt in prompts:
                numbered += self._wanted(entry)
            elif any(path.exists() for path in entry.outputs()):
                named += [
                    (each, self._at(path, each))
                    for each, path in zip(self._wanted(entry), entry.outputs(), strict=False)
                ]
        named = [(each, found) for each, found in named if found]

        self._match(pools, [each for each in numbered if each.own_seed is not None], None)
        numbered = [each for each in numbered if each.own_seed is None]
        self.seed = _latest_seed(pools, numbered, named) if seed is None else seed
        self._match(pools, numbered, self.seed)
        moved = seed is None or self._is_this_runs(named)
        for each, there in named:
            exact = [one for one in there if one.seed == self._seed_of(each)]
            if exact or (each.own_seed is None and moved):
                self.matches[each.position] = (exact or there)[0]

        self.damaged = {at: found.path for at, found in self.matches.items() if not saving.is_whole(found.path)}
        self.finished = {found.path for at, found in self.matches.items() if at not in self.damaged}

    @property
    def skipped(self) -> int:
        return len(self.matches) - len(self.damaged)

    def jobs(self, overwrite: bool) -> Iterator[Job]:
        """The unfinished images. It raises where one would have to replace a file, and may not."""
        for position, job in enumerate(self.batch.jobs(self.seed, overwrite)):
            if position in self.matches and position not in self.damaged:
                continue
            path = self.damaged.get(position, job.path)
            if path in self.finished:  # it is another row's by now
                yield replace(job, replaces="none")
            elif overwrite or not path.is_file() or not path.stat().st_size:
                yield replace(job, path=path, replaces="any" if overwrite else "own" if path.is_file() else "none")
            elif (record := saving.known_record(path)) and saving.is_whole(path) and not job.named:
                yield job  # an image of other settings keeps its name, and this one takes the next
            else:
                fault = (
                    "isn't the image that the row asks for now"
                    if record and saving.is_whole(path)
                    else "is damaged, or not known to be the row's image"
                )
                raise self.batch.file.fault(job.line or 0, f"{path} {fault}; add --overwrite to remake it")

    def _key(self, record: Record, level: str | None) -> str:
        settings = map_files(record["settings"], lambda entry, _: entry["sha256"])
        settings = {
            name: float(value) if type(value) is int else value
            for name, value in settings.items()
            if name not in ("seed", "base", "distilled")
        }
        made = [record[name] for name in ("fingerprint", *self.compared)]
        return json.dumps([settings, made, level or "all", bool(record.get("migrated"))], sort_keys=True)

    def _read(self, path: Path) -> Found | None:
        if (record := saving.known_record(path)) is None:
            return None
        record, settings = format1.complete(record, self.executor.origin), record["settings"]
        return Found(path, self._key(record, record["metadata"]), settings["prompt"], settings["seed"])

    def _wanted(self, entry: Entry) -> list[Wanted]:
        request, own = entry.request, entry.own_seed
        with suppress(IrisError):  # the row will fail when its turn comes
            record = self.executor.describe(request)
            old = record | {
                "migrated": True,
                "settings": format1.with_old_defaults(record["settings"], request, self.executor.origin),
            }
            keys = self._key(record, request.metadata), self._key(old, request.metadata)
            return [
                Wanted(entry.position + copy, keys, own if own is None else nth_seed(own, copy))
                for copy in range(entry.copies)
            ]
        return []

    def _at(self, path: Path, wanted: Wanted) -> list[Found]:
        """The row's image under its own name and, only if there is one, those that later runs saved beside it."""
        found = (self._read(each) for each in takewhile(Path.exists, files.variants(path)))
        return [each for each in takewhile(lambda each: each and each.key in wanted.keys, found) if each]

    def _seed_of(self, wanted: Wanted) -> int:
        return nth_seed(self.seed, wanted.position) if wanted.own_seed is None else wanted.own_seed

    def _match(self, pools: dict[str, list[Found]], wanted: list[Wanted], run_seed: int | None) -> None:
        """First by the very seed. Then, for rows that have moved within a run, by any of that run's."""
        by_seed, by_key = defaultdict[object, list[Found]](list), defaultdict[object, list[Found]](list)
        for found in (each for pool in pools.values() for each in pool if run_seed in (None, each.run_seed)):
            by_seed[found.key, found.seed].append(found)
            by_key[found.key].append(found)

        def take(each: Wanted, candidates: list[Found]) -> None:
            while candidates and each.position not in self.matches:
                if not (found := candidates.pop()).taken:
                    self.matches[each.position], found.taken = found, True

        for each in wanted:
            for key in each.keys:
                take(each, by_seed[key, self._seed_of(each)])
        for each in wanted if run_seed is not None else ():
            for key in each.keys:
                take(each, by_key[key])

    def _is_this_runs(self, named: list[tuple[Wanted, list[Found]]]) -> bool:
        """Whether named images with seeds that aren't their rows' were made under this -S, when the rows lay elsewhere.

        Their names have no number to tell by. So their seeds must lie just above it, and some image must show that a
        run did begin there. If that is wrong, the run stops rather than skip a row.
        """
        unseeded = [(each, found) for each, found in named if each.own_seed is None]
        moved = [found[0].seed for each, found in unseeded if all(one.seed != self._seed_of(each) for one in found)]
        if not moved:
            return False
        paths = [
            path
            for folder in {self.batch.destination.folder, *(found[0].path.parent for _, found in named)}
            for path in folder.iterdir()
        ]
        if not all(0 <= seed - self.seed < self.batch.total + len(paths) for seed in moved):
            return False
        records = (saving.known_record(path) for path in paths if path.suffix.lower() in FORMATS)
        shown = len(moved) < len(unseeded) or any(found.run_seed == self.seed for found in self.matches.values())
        return shown or any(record and record["settings"]["seed"] == self.seed for record in records)


def _latest_seed(pools: dict[str, list[Found]], numbered: list[Wanted], named: list[tuple[Wanted, list[Found]]]) -> int:
    """That of the run that last made the first row that has an image."""
    for each in numbered:
        if found := [one for key in each.keys for one in pools.get(key, ()) if not one.taken]:
            return max(found, key=lambda one: one.path.stat().st_mtime_ns).run_seed
    seeds = (nth_seed(found[-1].seed, -each.position) for each, found in named if each.own_seed is None)
    return next(seeds, random_seed())
