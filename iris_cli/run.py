"""A run of `iris generate`: check all that can be checked, open the model, and hand over the images to make."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from iris_cli import image_formats, replay
from iris_cli.batch.jobs import Batch, Job, nth_seed
from iris_cli.batch.reader import open_batch
from iris_cli.display import Display
from iris_cli.events import Notice
from iris_cli.loading import open_pipeline
from iris_cli.options import Options
from iris_cli.pictures import check_files
from iris_cli.request import Request, random_seed
from iris_cli.runner import Runner


def run(options: Options) -> int:
    with ExitStack() as stack:
        display = stack.enter_context(Display(quiet=options.quiet, zoom=options.zoom or 1))
        fields, setup, record = options.settings, options.setup, None
        if options.source:
            source = Path(options.source)
            record = image_formats.read_record(source)
            fields, setup = replay.fields(record, source, fields), setup.replaying(record, source)
        chosen = fields.get("seed", -1) >= 0
        seed: int = fields["seed"] if chosen else random_seed()

        batch, destination = None, options.destination
        if options.prompts:
            batch = Batch(stack.enter_context(open_batch(options.prompts)), fields, options.count, destination)
            batch.check(display.error)
        else:
            request = Request(**fields)
            check_files(request)
            if destination.file:
                image_formats.check_fits(request, destination.file)
        destination.prepare()

        pipeline = open_pipeline(setup, display, record)
        if record and (difference := replay.difference(record, source, pipeline.origin)):
            display(Notice("replay", difference))
        if batch is None:
            pipeline.check(request)
            jobs, total = _copies(request, seed, options), options.count
        else:
            if batch.depends_on_model:
                batch.check(display.error, pipeline)
            if options.resume and not chosen and (earlier := batch.earlier_seed(pipeline)) is not None:
                seed = earlier
            jobs, total = batch.jobs(seed), batch.total
        return Runner(options, pipeline, display).run(jobs, total)


def _copies(request: Request, first_seed: int, options: Options) -> Iterable[Job]:
    destination = options.destination
    for index in range(options.count):
        seed = nth_seed(first_seed, index)
        if destination.file is None:
            path = destination.single(request.prompt, seed)
        else:
            path = destination.file if options.count == 1 else destination.numbered(index + 1, request.prompt)
        yield Job(replace(request, seed=seed), path, replaces=path == destination.file)
