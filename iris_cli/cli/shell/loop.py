"""Read the shell's lines, from a terminal or a pipe, and outlive whatever goes wrong with one."""

import io
import re
import signal
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter, WordCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory

from iris_cli.cache import cache_folder
from iris_cli.cli.display import Display
from iris_cli.cli.options import DisplayOptions
from iris_cli.cli.shell.language import COMMANDS, SETTINGS, Command, in_commands, parse
from iris_cli.cli.shell.naming import checked_name
from iris_cli.cli.shell.session import Session, in_effect
from iris_cli.engine.loading import open_pipeline
from iris_cli.errors import IrisError, UsageError, first_line
from iris_cli.events import Notice
from iris_cli.hub.model_paths import ModelPaths
from iris_cli.jobs.destination import Destination
from iris_cli.jobs.executor import LocalExecutor
from iris_cli.jobs.wildcards import Wildcards
from iris_cli.model_settings import ModelSettings
from iris_cli.request import Request, override
from iris_cli.server import keep_warm
from iris_cli.settings import Choice, File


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
    """Commands, and the paths, choices and LoRAs that they take."""

    def __init__(self, paths: ModelPaths) -> None:
        self.paths = paths

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        line = document.text_before_cursor.lstrip()
        command, space, argument = line.partition(" ")
        name = command[1:].lower().replace("-", "_") if command.startswith("!") else ""
        kind, words, files = SETTINGS[name].kind if name in SETTINGS else None, list[str](), False
        if tag := re.search(r"<lora:([^<>:]*)$", line, re.IGNORECASE):
            argument, words = tag[1], self._loras()
        elif not space:
            argument, words = command, [f"!{each}" for each in COMMANDS]
        elif name == "lora":
            argument, words, files = argument.rpartition(";")[2], self._loras(), True
        elif isinstance(kind, Choice):
            words = list(kind.names)
        else:
            files = name in ("load", "save") or isinstance(kind, File)
        start = Document(argument.lstrip())
        yield from WordCompleter(words, ignore_case=True, sentence=True).get_completions(start, complete_event)
        if files:
            yield from PathCompleter(expanduser=True).get_completions(start, complete_event)

    def _loras(self) -> list[str]:
        try:
            return [each.name for each in self.paths.entries("lora")]
        except IrisError:  # the line itself will say what is wrong with the folder
            return []


def run(
    model: ModelSettings,
    written: dict[str, Any],
    shown: dict[str, Any],
    output: str | None = None,
    overwrite: bool = False,
    wildcards: str | None = None,
    format: str | None = None,
    name: str | None = None,
) -> int:
    fields = override({}, written)
    Request(**in_effect(fields))
    expander = None if wildcards is None else Wildcards(wildcards)
    destination, typed = Destination(output, format), sys.stdin.isatty()
    display = Display(replace(DisplayOptions(show=sys.stderr.isatty(), zoom=1), **shown))
    name = checked_name(name, destination) if name else None
    if destination.file or destination.streams:
        raise UsageError("the shell's -o is a folder for all its images; end the name in /")
    if output:
        destination.prepare()
    with display:
        keep_warm.make_room(display)
        executor = LocalExecutor(open_pipeline(model, display))
    destination = destination if output else Destination(tempfile.mkdtemp(prefix="iris-") + "/", format)
    session, failed = Session(executor, display, destination, fields, overwrite, expander, name), False
    display.begin(executor.origin)
    display.say(f"{executor.origin.model} on {executor.origin.device}; images go to {destination.folder}")
    if typed:
        display.say("Type a prompt, or help.")
    for text in _typed_lines(display, ModelPaths(model.model_folders)) if typed else _piped_lines():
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
            display.error(first_line(error) if isinstance(error, OSError) else in_commands(str(error)))
            failed = True
    return int(failed and not typed)


def _piped_lines() -> Iterable[str]:
    """Bytes that aren't UTF-8 spoil only their own line."""
    return io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig", "surrogateescape")


def _typed_lines(display: Display, paths: ModelPaths) -> Iterator[str]:
    prompt: PromptSession[str] = PromptSession(
        "iris> ", history=_history(display), completer=Completions(paths), complete_while_typing=False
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
