"""The images of one prompt: one, or `--count` of them."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from iris_cli import files
from iris_cli.errors import IrisError
from iris_cli.images import formats, saving
from iris_cli.jobs.destination import Destination
from iris_cli.jobs.executor import Job
from iris_cli.request import Request, nth_seed


def check_request(request: Request, path: Path | None) -> None:
    """Refuse what can be refused without a model: faulty input files, and what the output's format can't hold."""
    size = 0, 0
    if request.files() or request.upscale:  # Pillow is slow to import
        from iris_cli.images import canvas, pictures

        pictures.check_files(request)
        size = canvas.check(request) if request.keeps_picture or request.upscale else size
    if path:
        formats.check_fits(request, path, size)


def copies(request: Request, first_seed: int, count: int, destination: Destination, overwrite: bool) -> Iterator[Job]:
    for index in range(count):
        seed, named = nth_seed(first_seed, index), destination.file if count == 1 else None
        path = (
            destination.numbered(index + 1, request.prompt)
            if destination.file
            else destination.single(request.prompt, seed)
        )
        yield Job(
            replace(request, seed=seed), named or path, "any" if overwrite else "own" if named else "none", bool(named)
        )


def check_outputs(jobs: Iterator[Job], reads: list[object], count: int) -> None:
    """`reads` are the files that the run reads."""
    read = {files.identity(each) for each in reads if isinstance(each, str | Path)} - {None}
    for job in jobs:
        if job.replaces == "none" or (count > 1 and not read):
            return
        saving.check_replaceable(job.path, reads, job.replaces == "any")
        if count > 1 and files.identity(job.path) in read:
            raise IrisError(
                f"{job.path} is read for every image of this run, so none can replace it; choose another name"
            )
