"""A run of `iris generate`: check all that can be checked, open the model, then make and save each image."""

import errno
import json
import sys
import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from iris_cli import STARTED, files, hub, image_formats, replay
from iris_cli.batch.jobs import Batch, Job, is_finished, nth_seed
from iris_cli.batch.reader import open_batch
from iris_cli.catalog import default_model
from iris_cli.destination import make_folder
from iris_cli.display import Display
from iris_cli.errors import IrisError
from iris_cli.events import Notice
from iris_cli.metadata import Record
from iris_cli.options import Options
from iris_cli.pictures import check_files
from iris_cli.request import Request, random_seed

if TYPE_CHECKING:
    from iris_cli.pipeline import Pipeline
    from iris_cli.result import Result


def run(options: Options) -> int:
    with ExitStack() as stack:
        muted = ("license",) if options.no_license_info else ()
        display = stack.enter_context(Display(quiet=options.quiet, muted=muted, zoom=options.zoom or 1))
        fields, model, record = options.settings, options.model, None
        if options.source:
            source = Path(options.source)
            record = image_formats.read_record(source)
            fields, model = replay.fields(record, source, fields), model or str(replay.model(record, source))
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

        pipeline = _open(options, default_model() if model is None else model, record, display)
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


def _open(options: Options, model: str, record: Record | None, display: Display) -> "Pipeline":
    hub.on_disk(model)  # a wrong path shouldn't wait for torch

    import torch

    from iris_cli.kernels.backends import find_device
    from iris_cli.pipeline import Pipeline

    if options.blas_threads:
        torch.set_num_threads(options.blas_threads)
    backend, device, dtype = options.backend, options.device, options.dtype
    if record:
        dtype = dtype or record["dtype"]
        if not backend and not device and record["device"] in ("cpu", find_device(None).type):
            backend, device = "torch" if record["backend"] == "torch" else None, record["device"]
    pipeline = Pipeline(
        model, backend=backend or "auto", device=device, dtype=dtype or "auto", mmap=options.mmap, on_event=display
    )
    if record:
        if record["fingerprint"] != pipeline.origin.fingerprint:
            display(Notice("replay", f"these aren't the weights that made {options.source}, so the image will differ"))
        elif (record["backend"], record["device"]) != (pipeline.origin.backend, pipeline.origin.device):
            made = f"the {record['backend']} backend on {record['device']}"
            display(Notice("replay", f"{options.source} was made by {made}, so rounding will differ"))
    return pipeline


def _copies(request: Request, first_seed: int, options: Options) -> Iterable[Job]:
    destination = options.destination
    for index in range(options.count):
        seed = nth_seed(first_seed, index)
        if destination.file is None:
            path = destination.single(request.prompt, seed)
        else:
            path = destination.file if options.count == 1 else destination.numbered(index + 1, request.prompt)
        yield Job(replace(request, seed=seed), path, replaces=path == destination.file)


class Runner:
    def __init__(self, options: Options, pipeline: "Pipeline", display: Display) -> None:
        self.options, self.pipeline, self.display = options, pipeline, display
        self.since = STARTED  # each image answers for all the time since the last one

    def run(self, jobs: Iterable[Job], total: int) -> int:
        made = skipped = failed = 0
        failed_lines: list[str] = []
        if self.options.verbose:
            origin = self.pipeline.origin
            self.display.say(f"model {origin.model}, backend {origin.backend}, device {origin.device}, {origin.dtype}")
        for job in jobs:
            if self.options.resume and is_finished(job, self.pipeline):
                skipped += 1
                continue
            self.display.images_done(made + failed, total - skipped)
            try:
                self._make(job)
                made += 1
            except IrisError as error:
                if job.line is None or getattr(error.__cause__, "errno", None) == errno.ENOSPC:
                    raise
                self.display.error(f"line {job.line}: {error}")
                failed += 1
                failed_lines += [str(job.line)] * (failed <= 20)
        self.display.images_done(made + failed, total - skipped)

        summary = f"made {made} of {total} images" + (f"; {skipped} were finished already" if skipped else "")
        if failed:
            lines = ", ".join(dict.fromkeys(failed_lines)) + (" and more" if failed > 20 else "")
            self.display.error(f"{summary}; {failed} failed (line {lines}); mend those and add --resume")
        elif self.options.prompts:
            self.display.say(summary)
        return 1 if failed else 0

    def _make(self, job: Job) -> None:
        options, display = self.options, self.display
        seconds = {"start": time.perf_counter() - self.since}
        try:
            result = self.pipeline.generate(job.request, previews=options.show_steps)
        finally:
            display.clear()
        generated, path = time.perf_counter(), job.path
        if job.replaces:
            result.save(path)
        else:
            make_folder(path.parent)
            path = files.write_new(path, image_formats.encode(result.image, result.metadata, path))
        if options.show or options.show_steps:
            display.picture(result.image)
        wall, self.since = time.perf_counter() - self.since, time.perf_counter()
        seconds |= result.seconds | {"save": self.since - generated}

        display.say(f"seed {result.request.seed}, {result.image.width}x{result.image.height}, {wall:.2f} s")
        if options.verbose:
            self._print_times(result, seconds, wall)
        display.write(self._json(result, path, seconds) if options.json else str(path), sys.stdout)

    def _print_times(self, result: "Result", seconds: dict[str, float], wall: float) -> None:
        blank, settings = Request(), result.metadata["settings"]
        chosen = (f"{name} {value!r}" for name, value in settings.items() if value not in ([], getattr(blank, name)))
        self.display.say(", ".join(chosen))
        for name, value in (seconds | {"total": wall}).items():
            self.display.say(f"{name:<12}{1000 * value:10.1f} ms")
            for number, step in enumerate(result.step_seconds if name == "denoise" else (), 1):
                self.display.say(f"  step {number:<5}{1000 * step:10.1f} ms")

    def _json(self, result: "Result", path: Path, seconds: dict[str, float]) -> str:
        line = {
            name: getattr(result.request, name) for name in ("prompt", "seed", "width", "height", "steps", "guidance")
        }
        line |= {name: result.metadata[name] for name in ("model", "backend", "device", "dtype")}
        line["seconds"] = {name: round(value, 6) for name, value in seconds.items()}
        return json.dumps({"path": str(path), **line, "step_seconds": [round(step, 6) for step in result.step_seconds]})
