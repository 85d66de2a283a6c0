"""Match images with rows whose seeds go by their positions, though the rows may have moved since.

An image counts for a row if it has the row's settings and model, whatever line the row is on by now. A row without a
seed takes the run's seed plus its position, so its image must also be of this run.
"""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from iris_cli.errors import IrisError
from iris_cli.images import saving
from iris_cli.images.formats import FORMATS
from iris_cli.jobs.batch.found import Finder, Found
from iris_cli.jobs.batch.rows import Batch, Entry
from iris_cli.request import nth_seed, random_seed


class Wanted(NamedTuple):
    """One image of a row that has candidates."""

    position: int
    keys: tuple[str, ...]
    own_seed: int | None


class MovedRows:
    def __init__(self, batch: Batch, finder: Finder, seed: int | None) -> None:
        """`seed` is the run's, if the user chose one."""
        self.batch, self.finder = batch, finder
        self.matches: dict[int, Found] = {}  # by position
        pools: dict[str, list[Found]] = defaultdict(list)
        for path, number in batch.destination.numbered_files():
            if not batch.is_output(path) and (found := finder.read(path)):
                found.run_seed = nth_seed(found.seed, 1 - number)
                pools[found.key].append(found)
        prompts = {each[0].prompt for each in pools.values()}

        numbered, named = list[Wanted](), list[tuple[Wanted, list[Found]]]()
        for entry in batch.entries():
            if entry.output is None and entry.request.text in prompts:
                numbered += self._wanted(entry)
            elif any(path.exists() for path in entry.outputs()):
                named += [
                    (each, finder.at(path, each.keys))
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

    def _wanted(self, entry: Entry) -> list[Wanted]:
        request, own = entry.request, entry.own_seed
        with suppress(IrisError):  # the row will fail when its turn comes
            keys = self.finder.keys(
                request, entry.output or Path("image" + self.batch.destination.suffix(entry.format))
            )
            return [
                Wanted(entry.position + copy, keys, own if own is None else nth_seed(own, copy))
                for copy in range(entry.copies)
            ]
        return []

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
