"""Where the shell's images go: `-o`, `!format` and `!name`."""

from datetime import date
from pathlib import Path

from iris_cli.images.formats import FORMATS
from iris_cli.jobs.destination import Destination
from iris_cli.jobs.executor import Executor
from iris_cli.jobs.names import Template
from iris_cli.request import Request


def checked_name(name: str, destination: Destination) -> str:
    destination.inside(Template(name).fill(lambda _: "0") + destination.suffix())
    return name


def path_of(request: Request, number: int, executor: Executor, destination: Destination, name: str | None) -> Path:
    if name is None:
        return destination.numbered(number, request.text)
    record, picture = executor.describe(request), request.init or next(iter(request.inputs), None)
    files = record.get("files", ())
    transformers = (Path(each["name"]).stem for each in files if each["part"] == "transformer")
    values = record["settings"] | {
        "index": number,
        "date": date.today().isoformat(),
        "model": next(transformers, record["model"].rpartition("/")[2]),
        "lora": [f"{each['name']}:{each['scale']:g}" for each in files if each["part"] == "lora"],
        "input": picture and Path(str(picture)).stem,
        **{each: getattr(request, each) for each in ("embeddings", "inputs", "init", "mask")},
    }
    filled = Template(name).fill(values.get)
    return destination.inside(filled if name.lower().endswith(tuple(FORMATS)) else filled + destination.suffix())
