"""`--events`: a run as lines of JSON on standard output, in the form of the server's stream."""

import json
import threading
from collections.abc import Mapping
from contextlib import suppress

import click

from iris_cli.cli.closed_pipe import ending_at_a_closed_pipe
from iris_cli.errors import IrisError, code_of
from iris_cli.events import Event, Preview, as_json
from iris_cli.jobs.executor import Job
from iris_cli.jobs.runner import Saved

_lock = threading.Lock()  # files are reported from another thread


def write(line: Mapping[str, object]) -> None:
    with _lock, ending_at_a_closed_pipe():  # here, or a server's client would take it for a lost connection
        print(json.dumps(line), flush=True)


def tell(job: Job | None, news: Event | Saved | IrisError) -> None:
    row = job.place.as_json() if job else {}
    if isinstance(news, IrisError):
        write({"event": "error", **(row or news.row), "error": {"message": str(news), "code": code_of(news)}})
    elif isinstance(news, Saved):
        times = {"seconds": news.seconds, "step_seconds": news.drawn.step_seconds}
        write({"event": "result", **row, "path": str(news.path), "metadata": news.drawn.record, **times})
    elif isinstance(news, Preview):
        write({"event": "preview", "step": news.step} | row)  # the picture is in --preview's file
    else:
        write(as_json(news) | row)


def skipped(job: Job) -> None:
    write({"event": "skipped", **job.place.as_json(), "path": str(job.path)})


def failed(error: IrisError) -> None:
    """The error that ends the run."""
    with suppress(OSError, click.exceptions.Exit):
        tell(None, error)
