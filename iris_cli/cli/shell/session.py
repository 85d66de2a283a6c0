"""What the shell remembers between lines, and what each line does."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from iris_cli import files
from iris_cli.cli.display import Display
from iris_cli.cli.options import Options
from iris_cli.cli.shell.language import HELP, Command, Draw
from iris_cli.errors import UsageError
from iris_cli.images import formats
from iris_cli.images.pictures import read_picture
from iris_cli.jobs.destination import Destination
from iris_cli.jobs.executor import Executor, Job, nth_seed
from iris_cli.jobs.runner import Runner
from iris_cli.request import SCHEDULES, Request, random_seed

THE_MODELS = "the model's"


class Session:
    def __init__(self, options: Options, executor: Executor, display: Display) -> None:
        self.options, self.executor, self.display = options, executor, display
        self.request = Request()  # the settings in force
        self.images: list[Path] = []  # $1, $2 and so on
        self.loaded: set[Path] = set()

    def do(self, line: Draw | Command) -> None:
        if isinstance(line, Draw):
            self._draw(line)
        elif line.name == "help":
            self.display.write(HELP)
        elif line.name == "save":
            self._save(line.value)
        elif line.name == "load":
            self._load(Path(line.value))
        else:
            self.display.say(self._set(*line))

    def _image(self, number: int | None) -> Path:
        if not self.images:
            raise UsageError("there is no image yet; type a prompt, or !load a picture")
        if number is not None and not 1 <= number <= len(self.images):
            raise UsageError(f"there is no image ${number}; they run from $1 to ${len(self.images)}")
        return self.images[(number or 0) - 1]

    def _add(self, path: Path) -> None:
        self.images.append(path)
        self.display.say(f"that is ${len(self.images)}")

    def _draw(self, line: Draw) -> None:
        request = replace(self.request, prompt=line.prompt, inputs=[self._image(each) for each in line.references])
        if line.size or line.references:
            width, height = line.size or (None, None)
            request = replace(request, width=width, height=height)
        seed, first = random_seed() if request.seed is None else request.seed, len(self.images) + 1
        jobs = (
            Job(
                replace(request, seed=nth_seed(seed, copy)),
                self.options.destination.numbered(first + copy, line.prompt),
            )
            for copy in range(line.copies)
        )
        Runner(self.options, self.executor, self.display, self._add).run(jobs, line.copies, time.perf_counter())

    def _load(self, source: Path) -> None:
        """A copy is kept, so that its number means this picture whatever becomes of the file."""
        image, name = read_picture(source), self.options.destination.numbered(len(self.images) + 1, source.stem)
        path = files.write_new(name.with_suffix(source.suffix), source.read_bytes())
        self.loaded.add(path)
        if self.options.show:
            self.display.picture(image)
        self.display.say(f"loaded {source}, {image.width}x{image.height}")
        self._add(path)

    def _save(self, where: str | None) -> None:
        if (source := self._image(None)) in self.loaded:
            raise UsageError("the latest image is one that you loaded; edit it first, with $ PROMPT")
        record, destination = formats.read_record(source), Destination(where)
        destination.prepare()
        path = destination.file or destination.single(record["settings"]["prompt"], record["settings"]["seed"])
        data = formats.encode(read_picture(source), record, path)
        if destination.file:
            files.write_over(path, data)
        else:
            path = files.write_new(path, data)
        self.display.say(f"saved {path}")

    def _set(self, name: str, value: Any) -> str:
        """Change a setting, unless there is no value to give it, and say what it is now."""
        request = self.request
        if name in ("show", "show-steps"):
            field = name.replace("-", "_")
            changed: dict[str, Any] = {field: not getattr(self.options, field)}
            self.options = replace(self.options, **changed)
            return f"{name}: {'on' if changed[field] else 'off'}"
        if name == "zoom":
            self.display.zoom = value or self.display.zoom
            return f"zoom: {self.display.zoom}"
        if name in SCHEDULES:
            schedule = None if request.schedule == name and value is None else name
            self.request = replace(request, schedule=schedule, power_alpha=value)
            return f"schedule: {schedule or THE_MODELS}" + (f", A = {value:g}" if value else "")
        if value is not None:
            unset = -1 if name == "seed" else 0
            changed = {"width": value[0], "height": value[1]} if name == "size" else {name: value}
            self.request = request = replace(request, **({name: None} if value == unset else changed))
        if name == "seed":
            return f"seed: {'random' if request.seed is None else request.seed}"
        used = self.executor.describe(request)["settings"]
        now = "{width}x{height}".format(**used) if name == "size" else f"{used[name]:g}"
        return f"{name}: {now}" + f" ({THE_MODELS})" * (getattr(request, name.replace("size", "width")) is None)
