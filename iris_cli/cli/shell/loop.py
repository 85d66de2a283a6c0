"""Read the shell's lines, from a terminal or a pipe, and outlive whatever goes wrong with one."""

import io
import signal
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter, WordCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory

from iris_cli.cache import cache_folder
from iris_cli.cli.display import Display
from iris_cli.cli.options import DisplayOptions
from iris_cli.cli.shell.language import COMMANDS, Command, parse
from iris_cli.cli.shell.session import Session
from iris_cli.engine.loading import open_pipeline
from iris_cli.errors import IrisError, UsageError, first_line
from iris_cli.events import Notice
from iris_cli.jobs.destination import Destination
from iris_cli.jobs.executor import LocalExecutor
from iris_cli.model_settings import ModelSettings
from iris_cli.request import Request


@contextmanager
def listening(session: Session) -> Iterator[None]:
    """Ctrl-C cancels an image at its next event, between blocks, where it leaves the pipeline in order."""

    def interrupt(*_: object) -> None:
        if session.interrupted:  # a second one doesn't wait
            raise KeyboardInterrupt
        session.interrupted = True

    session.interrupted, before = False, signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


class Completions(Completer):
    """Commands, and the paths that two of them take."""

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        command, space, path = document.text_before_cursor.lstrip().partition(" ")
        if command.lower() in ("!load", "!save") and space:
            return PathCompleter(expanduser=True).get_completions(Document(path.lstrip()), complete_event)
        names = WordCompleter([] if space else [f"!{name}" for name in COMMANDS], ignore_case=True, WORD=True)
        return names.get_completions(document, complete_event)


def run(model: ModelSettings, defaults: dict[str, Any], output: str | None, overwrite: bool, verbose: bool) -> int:
    Request(**defaults)
    destination, typed = Destination(output), sys.stdin.isatty()
    display = Display(DisplayOptions(verbose=verbose, show=sys.stderr.isatty(), zoom=1))
    if destination.file:
        raise UsageError("the shell's -o is a folder for all its images; end the name in /")
    if output:
        destination.prepare()
    with display:
        executor = LocalExecutor(open_pipeline(model, display))
    destination = destination if output else Destination(tempfile.mkdtemp(prefix="iris-") + "/")
    session, failed = Session(executor, display, destination, defaults, overwrite), False
    display.begin(executor.origin)
    display.say(f"{executor.origin.model} on {executor.origin.device}; images go to {destination.folder}")
    if typed:
        display.say("Type a prompt, or !help.")
    for text in _typed_lines(display) if typed else _piped_lines():
        try:
            if (line := parse(text)) == Command("quit"):
                break
            if line:
                with listening(session) if typed else nullcontext(), display:
                    session.do(line)
        except KeyboardInterrupt:
            if not typed:
                raise
            display.say("cancelled")
        except (IrisError, OSError) as error:
            display.error(first_line(error) if isinstance(error, OSError) else str(error))
            failed = True
    return int(failed and not typed)


def _piped_lines() -> Iterable[str]:
    """Bytes that aren't UTF-8 spoil only their own line."""
    return io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig", "surrogateescape")


def _typed_lines(display: Display) -> Iterator[str]:
    prompt: PromptSession[str] = PromptSession(
        "iris> ", history=_history(display), completer=Completions(), complete_while_typing=False
    )
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):
                yield prompt.prompt()


def _history(display: Display) -> History:
    path = cache_folder() / "shell-history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
    except OSError as error:
        display(Notice("shell", f"history won't be kept: can't write {path} ({first_line(error)}); set IRIS_CACHE"))
        return InMemoryHistory()
    return FileHistory(path)
