"""A run of `iris generate`: check all that can be checked, open the model, and hand over the images to make.

Each part is imported where it is first needed: with a warm server, imports are most of what a user waits for.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path

from iris_cli import STARTED
from iris_cli.cli.display import Display
from iris_cli.cli.options import Options
from iris_cli.engine.loading import open_pipeline
from iris_cli.events import Notice
from iris_cli.images import formats, metadata
from iris_cli.jobs.destination import Destination
from iris_cli.jobs.executor import SHOWN_FAULTS, Executor, Job, LocalExecutor
from iris_cli.jobs.runner import Runner
from iris_cli.model_settings import ModelSettings
from iris_cli.request import Request, nth_seed, random_seed


def run(options: Options) -> int:
    with ExitStack() as stack:
        display = stack.enter_context(Display(options.display))
        fields, setup, record = options.written, options.model, None
        if options.source:
            from iris_cli.images import replay

            source = Path(options.source)
            record = formats.read_record(source)
            fields = replay.fields(record, source, fields)
            if options.server:  # the model's files needn't be on this machine
                setup = replace(setup, model=setup.model or record["model"], dtype=setup.dtype or record["dtype"])
            else:
                setup = replay.model_settings(setup, record, source)
        chosen = fields.get("seed", -1) >= 0
        seed: int = fields["seed"] if chosen else random_seed()

        batch, destination = None, Destination(options.output)
        if options.prompts:
            from iris_cli.jobs.batch.reader import open_batch
            from iris_cli.jobs.batch.rows import Batch, is_finished

            batch = Batch(stack.enter_context(open_batch(options.prompts)), fields, options.count, destination)
            batch.check(display.error)
        else:
            request = Request(**fields)
            if request.inputs or request.init is not None or request.embeddings is not None:
                from iris_cli.images.pictures import check_files

                check_files(request)
            if destination.file:
                formats.check_fits(request, destination.file)
        destination.prepare()

        total = options.count if batch is None else batch.total
        executor = stack.enter_context(_open(options, setup, total, display, record))
        origin = executor.origin
        if record and (difference := replay.difference(record, source, origin)):
            display(Notice("replay", difference))
        if record and not setup.quantize and record["quantize"] != origin.quantize:
            display(Notice("replay", f"the server's --quantize isn't that of {source}, so the image will differ"))
        if batch is None:
            jobs = _copies(request, seed, options.count, destination)
            if total > 1:  # one image is refused as quickly by making it
                executor.check(request)
        else:
            if batch.depends_on_model:
                batch.check(display.error, executor)
            if options.resume and not chosen and (earlier := batch.earlier_seed(executor)) is not None:
                seed = earlier
            jobs = (job for job in batch.jobs(seed) if not (options.resume and is_finished(job, executor)))
        if options.display.verbose:
            precision = origin.dtype + (f" with {origin.quantize}" if origin.quantize else "")
            display.say(f"model {origin.model}, backend {origin.backend}, device {origin.device}, {precision}")
        runner = Runner(executor, display, options.display.show_steps)
        runner.run(jobs, total, STARTED)
        if batch:
            _summarize(runner, total, display)
        return 1 if runner.failed_lines else 0


def _summarize(runner: Runner, total: int, display: Display) -> None:
    failed, skipped = len(runner.failed_lines), total - runner.made - len(runner.failed_lines)
    summary = f"made {runner.made} of {total} images" + f"; {skipped} were finished already" * bool(skipped)
    if not failed:
        return display.say(summary)
    lines = [str(line) for line in sorted(set(runner.failed_lines))]
    where = ", ".join(lines[:SHOWN_FAULTS]) + " and more" * (len(lines) > SHOWN_FAULTS)
    display.error(f"{summary}; {failed} failed (line {where}); mend those and add --resume")


def _open(
    options: Options, setup: ModelSettings, total: int, display: Display, record: metadata.Record | None
) -> AbstractContextManager[Executor]:
    if options.server:
        from iris_cli.server.client import Client

        return nullcontext(Client(options.server, setup, display))
    if options.shared_out:
        from iris_cli.cluster.starting import open_cluster

        return open_cluster(options.ray, setup, total, display)
    return nullcontext(LocalExecutor(open_pipeline(setup, display, record)))


def _copies(request: Request, first_seed: int, count: int, destination: Destination) -> Iterable[Job]:
    for index in range(count):
        seed = nth_seed(first_seed, index)
        if destination.file is None:
            path = destination.single(request.prompt, seed)
        else:
            path = destination.file if count == 1 else destination.numbered(index + 1, request.prompt)
        yield Job(replace(request, seed=seed), path, replaces=path == destination.file)
