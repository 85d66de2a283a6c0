"""Find the images of a run that an earlier one finished. There is no state file: the images say what they are."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from iris_cli.errors import UsageError
from iris_cli.images import saving
from iris_cli.jobs.batch.found import Finder
from iris_cli.jobs.batch.moved_rows import MovedRows
from iris_cli.jobs.batch.rows import Batch
from iris_cli.jobs.batch.same_seeds import SameSeeds
from iris_cli.jobs.executor import Job


class Resumption:
    def __init__(self, batch: Batch, finder: Finder, seed: int | None) -> None:
        """`seed` is the run's, if the user chose one."""
        how = batch.expansion
        by_position = not (how.combinations or how.wildcards or how.seed_by_content) and all(
            str(entry.place) and not entry.template for entry in batch.entries()
        )
        found = (MovedRows if by_position else SameSeeds)(batch, finder, seed)
        self.batch, self.seed, self.matches = batch, found.seed, found.matches
        self.damaged = {at: found.path for at, found in self.matches.items() if not saving.is_whole(found.path)}
        self.finished = {found.path for at, found in self.matches.items() if at not in self.damaged}

    @property
    def skipped(self) -> int:
        return len(self.matches) - len(self.damaged)

    def jobs(self, overwrite: bool, on_skip: Callable[[Job], None] | None = None) -> Iterator[Job]:
        """The unfinished images. It raises where one would have to replace a file, and may not."""
        for position, job in enumerate(self.batch.jobs(self.seed, overwrite)):
            if position in self.matches and position not in self.damaged:
                if on_skip:
                    on_skip(replace(job, path=self.matches[position].path))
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
                error = UsageError(f"{path} {fault}; add --overwrite to remake it", "exists")
                raise job.place.fault(error, self.batch.source.name)
