"""Match images with jobs by their settings and their very seeds, for runs whose names or prompts tell no position."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import islice
from pathlib import Path

from iris_cli.errors import IrisError
from iris_cli.images.formats import FORMATS
from iris_cli.jobs.batch.found import Finder, Found
from iris_cli.jobs.batch.rows import Batch
from iris_cli.request import nth_seed, random_seed

ASKED = 16  # of the run's first images, about the seed that it began with


class SameSeeds:
    def __init__(self, batch: Batch, finder: Finder, seed: int | None) -> None:
        """`seed` is the run's, if the user chose one."""
        self.batch, self.matches = batch, dict[int, Found]()
        images = [found for path in self._paths() if (found := finder.read(path))]
        self.seed = self._run_seed(images) if seed is None else seed
        alike = defaultdict[tuple[int, str], list[Found]](list)
        for found in images:
            alike[found.seed, found.prompt].append(found)
        for job in batch.jobs(self.seed):
            if not (there := alike.get((job.request.seed or 0, job.request.text))):
                continue
            with suppress(IrisError):  # the job will fail when its turn comes
                keys = finder.keys(job.request, job.path)
                if job.named:
                    fitting = [each for each in finder.at(job.path, keys) if each.seed == job.request.seed]
                else:
                    free = (each for each in there if not each.taken and not batch.is_output(each.path))
                    fitting = [each for each in free if each.key in keys and _words(each.path) == _words(job.path)]
                if fitting:
                    self.matches[job.position] = found = min(fitting, key=lambda each: each.path != job.path)
                    found.taken = True

    def _paths(self) -> list[Path]:
        """The images of every folder that the run's names can lead to."""
        top, depths, folders = self.batch.destination.folder, {0}, set[Path]()
        for entry in self.batch.entries():
            if entry.output:
                folders.add(entry.output.parent)
            elif entry.template:
                depths.add(sum(len(re.findall(r"[/\\]", literal)) for literal, _, _ in entry.template.parts))
        paths = {path for depth in depths for path in top.glob("*/" * depth + "*")}
        paths |= {path for folder in folders for path in folder.glob("*")}
        return sorted(path for path in paths if path.suffix.lower() in FORMATS)

    def _run_seed(self, images: list[Found]) -> int:
        """That of the latest run that made one of the first images under its name, or else the one that fits most."""
        batch, votes = self.batch, Counter[int]()
        firsts = ((entry, copy) for entry in batch.entries() if entry.own_seed is None for copy in range(entry.copies))
        for rank, (entry, copy) in enumerate(islice(firsts, ASKED)):
            named = []
            for found in images:
                if (request := batch.request(entry, found.seed)).text != found.prompt:
                    continue
                votes[seed := nth_seed(found.seed, -entry.offset - copy)] += 2 ** (ASKED - rank)
                if entry.output or (not entry.template and (entry.label or entry.place.line)):
                    path = next(islice(entry.outputs(), copy, None), None)
                    path = path or batch.made_up(entry, request, entry.position + copy)
                    if re.fullmatch(rf"{re.escape(str(path.with_suffix('')))}(-\d{{1,4}})?\.\w+", str(found.path)):
                        named.append((found.path.stat().st_mtime_ns, seed))
            if named:
                return max(named)[1]
        return max(votes, key=lambda seed: (votes[seed], -seed)) if votes else random_seed()


def _words(path: Path) -> str:
    """Its name without the numbers, which follow the date and the order of the rows."""
    return re.sub(r"[\d-]", "", str(path))
