"""A run of `iris generate`: check all that can be checked, open the model, and hand over the images to make.

Each part is imported where it is first needed: with a warm server, imports are most of what a user waits for.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from iris_cli import STARTED
from iris_cli.cli.display import Display
from iris_cli.cli.options import Options
from iris_cli.engine.loading import open_pipeline
from iris_cli.events import Notice
from iris_cli.images.metadata import Record
from iris_cli.jobs.copies import check_outputs, check_request, copies
from iris_cli.jobs.destination import Destination
from iris_cli.jobs.executor import SHOWN_FAULTS, Executor, LocalExecutor
from iris_cli.jobs.runner import Runner
from iris_cli.model_settings import ModelSettings
from iris_cli.request import Request, override, random_seed


def run(options: Options) -> int:
    with ExitStack() as stack:
        display, destination = stack.enter_context(Display(options.display)), Destination(options.output)
        replay, model = None, options.model
        if options.source:
            from iris_cli.images.replay import Replay

            replay = Replay(Path(options.source))

        def fields(row: Mapping[str, Any]) -> dict[str, Any]:
            return replay.fields(options.written, row) if replay else override(options.written, row)

        seed = options.written.get("seed", replay.record["settings"]["seed"] if replay else -1)
        chosen, seed = seed >= 0, seed if seed >= 0 else random_seed()
        batch, reads = None, list[object]((options.source, options.prompts))
        if options.prompts:
            from iris_cli.jobs.batch.reader import open_batch
            from iris_cli.jobs.batch.rows import Batch

            batch = Batch(stack.enter_context(open_batch(options.prompts)), fields, options.count, destination)
            batch.check(display.error)
            if not options.resume and (options.overwrite or batch.total == 1):
                batch.check_outputs(batch.jobs(seed, options.overwrite), reads)
        else:
            check_request(request := Request(**fields({})), destination.file)
            check_outputs(
                copies(request, seed, options.count, destination, options.overwrite),
                reads + request.files(),
                options.count,
            )
        if replay and options.server:  # the model's files needn't be on this machine
            model = replace(
                model, model=model.model or replay.record["model"], dtype=model.dtype or replay.record["dtype"]
            )
        elif replay:
            model = replay.model_settings(model)
        destination.prepare()

        total = batch.total if batch else options.count
        executor = stack.enter_context(_open(options, model, total, display, replay.record if replay else None))
        for difference in replay.check(executor.origin, options.model) if replay else ():
            display(Notice("replay", difference))
        skipped = 0
        if batch is None:
            request = Request(**fields({})) if replay else request  # an old record is complete only now
            if total > 1:  # one image is refused as quickly by making it
                executor.check(request)
            jobs = copies(request, seed, total, destination, options.overwrite)
        else:
            batch.check_with(executor, display.error)
            jobs = batch.jobs(seed, options.overwrite)
            if options.resume:
                from iris_cli.jobs.batch.resume import Resumption

                resumed = Resumption(batch, executor, seed if chosen else None, _compared(options))
                batch.check_outputs(resumed.jobs(options.overwrite), reads)
                jobs, skipped = resumed.jobs(options.overwrite), resumed.skipped

        display.begin(executor.origin)
        runner = Runner(executor, display, options.display.show_steps)
        runner.run(jobs, total - skipped, STARTED)
        if batch:
            _summarize(runner, total, skipped, display)
        return 1 if runner.failed_lines else 0


def _compared(options: Options) -> list[str]:
    """A precision that the user chose makes an image another one. What a machine or a server chose doesn't."""
    model = options.model
    return ["dtype"] * (model.dtype not in (None, "auto")) + ["quantize"] * bool(model.quantize or not options.server)


def _summarize(runner: Runner, total: int, skipped: int, display: Display) -> None:
    summary = f"made {runner.made} of {total} images" + f"; {skipped} were finished already" * bool(skipped)
    if not runner.failed_lines:
        return display.say(summary)
    lines = [str(line) for line in sorted(set(runner.failed_lines))]
    where = ", ".join(lines[:SHOWN_FAULTS]) + " and more" * (len(lines) > SHOWN_FAULTS)
    display.error(f"{summary}; {len(runner.failed_lines)} failed (line {where}); mend those and add --resume")


def _open(
    options: Options, model: ModelSettings, total: int, display: Display, record: Record | None
) -> AbstractContextManager[Executor]:
    if options.server:
        from iris_cli.server.client import Client

        return nullcontext(Client(options.server, model, display))
    if options.shared_out:
        from iris_cli.cluster.starting import open_cluster

        return open_cluster(options.ray, model, total, display)
    return nullcontext(LocalExecutor(open_pipeline(model, display, record)))
