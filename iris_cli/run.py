"""A run of `iris generate`: check all that can be checked, open the model, and hand over the images to make."""

import sys
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from iris_cli import hub, image_formats, replay
from iris_cli.batch.jobs import Batch, Job, nth_seed
from iris_cli.batch.reader import open_batch
from iris_cli.catalog import default_model
from iris_cli.display import Display
from iris_cli.events import Notice
from iris_cli.kernels.cuda import driver
from iris_cli.metadata import Record
from iris_cli.options import Options
from iris_cli.pictures import check_files
from iris_cli.request import Request, random_seed
from iris_cli.runner import Runner

if TYPE_CHECKING:
    from iris_cli.pipeline import Pipeline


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
    if "torch" not in sys.modules and options.backend != "cpu" and options.device in (None, "cuda", "cuda:0"):
        driver.start_early()

    import torch

    from iris_cli.kernels.backends import find_device
    from iris_cli.pipeline import Pipeline

    if options.blas_threads:
        torch.set_num_threads(options.blas_threads)
    backend, device, dtype, quantize = options.backend, options.device, options.dtype, options.quantize
    if record:
        dtype, quantize = dtype or record["dtype"], quantize or record["quantize"]
        if not backend and not device and record["device"] in ("cpu", find_device(None).type):
            backend, device = "torch" if record["backend"] == "torch" else None, record["device"]
    pipeline = Pipeline(
        model,
        backend=backend or "auto",
        device=device,
        dtype=dtype or "auto",
        quantize=quantize,
        mmap=options.mmap,
        on_event=display,
    )
    if pipeline.origin.device != "cpu" and not options.blas_threads:
        torch.set_num_threads(1)  # the host's tensors are small, and a team of threads stalls behind the saving ones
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
