"""From an image's record back to its request, its model and its command line.

The record is untrusted. It names no output, an input counts only if its digest matches, and it can start a download
only of a model in our own catalogue.
"""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from iris_cli.errors import IrisError, UsageError
from iris_cli.hub import repos
from iris_cli.hub.catalog import short_name
from iris_cli.images import format1, formats, inputs, locations
from iris_cli.images.metadata import Origin, Record
from iris_cli.model_settings import PARTS, ModelSettings
from iris_cli.models.loading.layout import index_file
from iris_cli.request import SETTINGS, SIDE, map_files, override, unlike_defaults
from iris_cli.settings import flag
from iris_cli.text import command_line, is_quotable
from iris_cli.version import __version__


class Replay:
    def __init__(self, image: Path) -> None:
        self.image, self.record = image, formats.read_record(image)
        self._found: dict[str, Path | None] = {}

    def fields(self, *layers: Mapping[str, Any]) -> dict[str, Any]:
        """The image's settings, with each layer of written settings on top."""
        recorded, changes = self.record["settings"], dict[str, Any]()
        fields = dict(recorded)
        for layer in layers:
            fields, changes = override(fields, layer), override(changes, layer)
        if any(
            changes.get(name) and not recorded[name] for name in ("base", "distilled")
        ):  # it asks for their defaults
            fields = {
                name: value
                for name, value in fields.items()
                if name in changes or name not in ("steps", "guidance", "shift")
            }
        fields |= self._size(changes, fields)
        return map_files({name: value for name, value in fields.items() if name not in changes}, self._input) | changes

    def _size(self, changes: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, int | None]:
        """The sides that the changes leave open. They keep the image's shape, or a new `--init` picture's."""
        recorded, sides = self.record["settings"], ("width", "height")
        if "init" in changes and inputs.entry(changes["init"])["sha256"] != (recorded["init"] or {}).get("sha256"):
            from iris_cli.images.pictures import read_original

            width, height = read_original(changes["init"]).size
            if fields.get("mask") or abs(width / height * recorded["height"] - recorded["width"]) > 1:
                return {side: changes.get(side) for side in sides}
        for given, other in (sides, sides[::-1]):
            if given in changes and other not in changes and changes[given] != recorded[given]:
                if not SIDE.accepts(side := round(recorded[other] * changes[given] / recorded[given])):
                    raise UsageError(f"in the shape of {self.image} the {other} would be {side}; pass both -W and -H")
                return {other: side}
        return {}

    def find_input(self, entry: Record) -> Path | None:
        if entry["sha256"] not in self._found:
            self._found[entry["sha256"]] = inputs.find(entry, self.image)
        return self._found[entry["sha256"]]

    def _input(self, entry: Record, option: str) -> Path:
        if path := self.find_input(entry):
            return path
        what = entry.get("name") or f"a file of {entry['size']} bytes"
        raise IrisError(f"{self.image} was made with {what}, which isn't here or has changed; pass it with {option}")

    def model_settings(self, given: ModelSettings) -> ModelSettings:
        """With the image's own model, LoRAs and precision, where the flags name none. -d replaces all parts."""
        record, found = self.record, dict[str, Any]()
        if not (model := given.model or self.find_model()):
            raise IrisError(
                f"{self.image} was made with the model {record['model']}, which Iris can't find here; pass it with -d"
            )
        for entry in record.get("files", ()):
            if (part := entry["part"]) not in _named(given):
                if (path := self.find_file(entry)) is None:
                    raise IrisError(
                        f"{self.image} was made with {entry['name']}, which isn't here; pass it with {flag(part)}"
                    )
                found[part] = (*found.get(part, ()), _argument(entry, path)) if part == "lora" else str(path)
        return replace(
            given,
            model=model,
            dtype=given.dtype or record["dtype"],
            quantize=given.quantize or record["quantize"],
            **found,
        )

    def find_model(self) -> str | None:
        """A folder's name never leads to the hub, though it be that of a known model."""
        name, local = self.record["model"], self.record["local"]
        if not local and (short_name(name) or (repos.HUB_ID.fullmatch(name) and repos.cached(name))):
            return str(name)
        folders = (path for path in self._places(self.record["fingerprint"], name) if index_file(path).is_file())
        return next((str(path.absolute()) for path in folders), None)

    def find_file(self, entry: Record) -> Path | None:
        return next(iter(self._places(entry["fingerprint"], entry["name"])), None)

    def _places(self, fingerprint: str, name: str) -> list[Path]:
        """Where such weights were last seen, and that name here and beside the image. Those of that name come first."""
        near = [Path(name), self.image.parent / name] if Path(name).name == name != ".." and name else []
        found = locations.recall("models", fingerprint) + [path for path in near if os.path.exists(path)]  # noqa: PTH110
        return sorted(found, key=lambda path: path.name != name)

    def check(self, origin: Origin, given: ModelSettings) -> list[str]:
        """Refuse weights that aren't the image's, unless the user named them. It returns any other differences."""
        self.record = record = format1.complete(self.record, origin)
        image, named = self.image, _named(given)
        if record["fingerprint"] != origin.fingerprint:
            others = [
                part for part, own in record["parts"].items() if own != origin.parts.get(part) and part not in named
            ]
            if others or not named:
                filed = [part for part in others if part in (entry["part"] for entry in record.get("files", ()))]
                what = "LoRAs" if others == ["lora"] else "weights"
                raise IrisError(
                    f"the {what} that Iris finds aren't those that made {image}; "
                    f"name the right ones with {flag(filed[0]) if filed else '-d'}, or these to use them all the same"
                )
            return [f"these aren't the weights that made {image}, so the image will differ"]
        found = format1.differences(record, image)
        if not given.quantize and record["quantize"] != origin.quantize:
            found.append(f"the server's --quantize isn't that of {image}, so the image will differ")
        if (record["backend"], record["device"]) != (origin.backend, origin.device):
            found.append(
                f"{image} was made by the {record['backend']} backend on {record['device']}, so rounding will differ"
            )
        elif record["route"] and record["route"] != origin.route:
            found.append(f"{image} was made by kernels that {record['route']} built, so rounding may differ")
        elif record["iris"] != __version__:
            found.append(f"{image} was made by Iris {record['iris']} and this is {__version__}, so rounding may differ")
        return found

    def shown_settings(self) -> dict[str, Any]:
        """With each input file's path, or a stand-in for one that isn't here."""
        return map_files(
            self.record["settings"], lambda entry, _: str(self.find_input(entry) or entry.get("name") or "FILE")
        )

    def file_flags(self) -> list[tuple[str, str]]:
        return [
            (each["part"], _argument(each, self.find_file(each) or each["name"]))
            for each in self.record.get("files", ())
        ]

    def command(self) -> str:
        """The command that makes the image again. What no quotes can carry, it leaves to the image's own record."""
        record, settings = self.record, self.shown_settings()
        words = ["iris", "generate", "-d", self.find_model() or "./" * record["local"] + record["model"]]
        words += [word for part, value in self.file_flags() for word in (flag(part), value)]
        if not settings["embeddings"]:
            words += ["-p", settings["prompt"]]
        if not all(SIDE.accepts(settings[side]) for side in ("width", "height")):  # it is the picture's own size
            settings |= {"width": None, "height": None}
        for name, value in unlike_defaults(settings | {"prompt": ""}).items():
            option = SETTINGS[name].flag(name)
            for each in value if SETTINGS[name].kind.repeatable else [value]:
                text = ",".join(map(str, each)) if isinstance(each, list) else str(each)
                words += [flag(each)] if name == "schedule" else [option] if each is True else [option, text]
        words += ["--backend", record["backend"], "--dtype", record["dtype"]]
        words += ["--quantize", record["quantize"]] if record["quantize"] else []
        return command_line(words if is_quotable(words) else ["iris", "generate", "--from", str(self.image)])


def _named(given: ModelSettings) -> list[str]:
    return [part for part in (*PARTS, "lora") if getattr(given, part) or (given.model and part != "lora")]


def _argument(entry: Record, name: object) -> str:
    return f"{name}:{entry['scale']}" if entry["part"] == "lora" else str(name)
