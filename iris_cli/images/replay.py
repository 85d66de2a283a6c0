"""From an image's settings back to its request, its model and its command line.

The settings are Iris's own record or another tool's, and untrusted. They name no output, and an input counts only if
its digest matches.
"""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from iris_cli import tags
from iris_cli.errors import IrisError, UsageError
from iris_cli.hub.model_paths import ModelPaths
from iris_cli.images import foreign, formats, inputs, metadata
from iris_cli.images.metadata import Origin, Record
from iris_cli.images.origins import ImportedOrigin, RecordedOrigin
from iris_cli.model_settings import ModelSettings
from iris_cli.request import PICTURE_SETTINGS, SETTINGS, SIDE, Request, map_files, override, unlike_defaults
from iris_cli.settings import flag
from iris_cli.text import command_line, is_quotable

SIDES = ("width", "height")
# What led to an image's pixels, and has no part in enlarging them.
DONE = {*PICTURE_SETTINGS, *SIDES, "inputs", "reference_size", "vae_tiling", "vae_tile_size", "upscale_strength"}
Fields = dict[str, Any]


class Replay:
    def __init__(
        self, image: Path, model_folders: Iterable[str | os.PathLike[str]] = (), record: Record | None = None
    ) -> None:
        self.image, self._found, paths = image, dict[str, Path | None](), ModelPaths(model_folders)
        self.origin: RecordedOrigin | ImportedOrigin
        if record or (text := formats.find_record(image)):
            self.origin = RecordedOrigin(image, record or metadata.parse(str(text), image), paths)
        elif imported := foreign.read_settings(image):
            self.origin = ImportedOrigin(image, imported, paths)
        else:
            raise IrisError(
                f"{image} holds no settings that Iris reads; use the file as it was first saved, or pass it as --init",
                "bad_file",
            )

    @property
    def record(self) -> Record | None:
        """None for another tool's image."""
        return self.origin.record

    @property
    def settings(self) -> Fields:
        """Each input file is an entry of a record."""
        origin = self.origin
        return dict(origin.imported.settings if isinstance(origin, ImportedOrigin) else origin.record["settings"])

    @property
    def seed(self) -> int:
        return int(self.settings.get("seed", -1))

    def fields(self, *layers: Mapping[str, Any]) -> Fields:
        """The image's settings, with each layer of written settings on top. An `upscale` enlarges the image itself."""
        fields, changes = self.settings, Fields()
        for layer in layers:
            fields, changes = override(fields, layer), override(changes, layer)
        dropped = set(changes)
        if self.record and any(changes.get(name) and not self.settings[name] for name in ("base", "distilled")):
            dropped |= {"steps", "guidance", "shift"}  # it asks for their defaults
        if changes.get("guidance") == 1:
            dropped.add("negative_prompt")
        if changes.get("upscale") and changes.get("init") is None:
            dropped, changes = dropped | DONE, changes | {"init": self.image}
        else:
            fields |= self._size(changes, fields)
        fields = (
            map_files({name: value for name, value in fields.items() if name not in dropped}, self._input) | changes
        )
        if not (self.record or fields.keys() & {"prompt", "embeddings"}):
            raise UsageError(f"{self.image} holds no prompt that Iris can read; add -p")
        return fields

    def row_fields(self, *layers: Mapping[str, Any]) -> Fields:
        """With the image's LoRAs too, for a model that serves other images as well."""
        fields = self.fields(*layers)
        return fields if fields.get("lora") is not None else fields | {"lora": self.origin.loras()}

    def _size(self, changes: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, int | None]:
        """The sides that the changes leave open. They keep the image's shape, or a new `--init` picture's."""
        recorded = self.settings
        if "width" not in recorded:
            return {}
        if (init := changes.get("init")) and inputs.entry(init)["sha256"] != (recorded.get("init") or {}).get("sha256"):
            from iris_cli.images.pictures import upright_size

            width, height = upright_size(init)
            keeps_size = fields.get("mask") or fields.get("outpaint") or fields.get("strength") == 0
            if keeps_size or abs(width / height * recorded["height"] - recorded["width"]) > 1:
                return dict.fromkeys(SIDES)
        for given, other in (SIDES, SIDES[::-1]):
            if changes.get(given) and other not in changes and changes[given] != recorded[given]:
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
        message = f"{self.image} was made with {what}, which isn't here or has changed; pass it with {option}"
        raise IrisError(message, "not_found")

    def model_settings(self, given: ModelSettings, loras: bool = True) -> ModelSettings:
        """With the image's own model, LoRAs and precision, where the flags name none. -d replaces all parts."""
        if not self.origin.paths.folders:
            self.origin.paths = ModelPaths(given.model_folders)
        return self.origin.model_settings(given, loras)

    def check(self, origin: Origin, given: ModelSettings) -> list[str]:
        """Refuse weights that aren't the image's, unless the user named them. It returns any other differences."""
        self.origin.complete(origin)
        return _allowed(self.origin.differences(origin._asdict(), given), given)

    def check_record(self, made: Record, given: ModelSettings, origin: Origin) -> list[str]:
        """As `check`, for a row that has its own LoRAs. `made` is the record that the row's image would carry."""
        differences = self.origin.row_differences(made, given, origin)
        self.origin.complete(origin)
        return _allowed(differences, given)

    def shown_settings(self) -> Fields:
        """With each input file's path, or a stand-in for one that isn't here."""
        return map_files(self.settings, lambda entry, _: str(self.find_input(entry) or entry.get("name") or "FILE"))

    def as_json(self) -> Record:
        """The record as it is stored. Its settings gain the LoRAs and the files' paths, to be a row of a batch."""
        loras = [value for name, value in self.origin.flags() if name == "lora"]
        if isinstance(origin := self.origin, ImportedOrigin):
            made = {"tool": origin.imported.tool, "model": origin.imported.model, "unused": list(origin.unused())}
            return made | {"settings": self.settings | {"lora": loras}}

        def placed(entry: Record, _: str) -> Record:
            path = self.find_input(entry)
            kept = {name: entry[name] for name in ("name", "sha256", "size") if entry.get(name) is not None}
            return kept | ({"path": str(path.absolute())} if path else {})

        stored: Record = json.loads(formats.stored_record(self.image))
        settings = stored["settings"] | unlike_defaults(map_files(self.settings, placed))
        return stored | {"settings": settings | {"lora": loras}}

    def command(self) -> str:
        """The command that makes the image again. What no quotes can carry, it leaves to the image's own record."""
        settings, words = self.shown_settings(), ["iris", "generate"] + ["--no-config"] * bool(self.record)
        words += [
            word for name, value in self.origin.flags() for word in ("-d" if name == "model" else flag(name), value)
        ]
        prompt = settings.pop("prompt", "PROMPT")
        words += [] if settings.get("embeddings") else ["-p", prompt]
        if not all(SIDE.accepts(settings.get(side)) for side in SIDES):  # it is the picture's own size
            settings |= dict.fromkeys(SIDES)
        for name, value in unlike_defaults(settings).items():
            option = SETTINGS[name].flag(name)
            for each in value if SETTINGS[name].kind.repeatable else [value]:
                text = ",".join(map(str, each)) if isinstance(each, list | tuple) else str(each)
                words += [flag(each)] if name == "schedule" else [option] if each is True else [option, text]
        is_literal = prompt != "-" and not tags.TAG.search(prompt + settings.get("negative_prompt", ""))
        return command_line(
            words if is_literal and is_quotable(words) else ["iris", "generate", "--from", str(self.image)]
        )


def of_origin(made: Record, file: Path, model_folders: Iterable[str | os.PathLike[str]] = ()) -> Replay:
    """For a row that Iris wrote. `made` is a record without its format and settings, and `file` holds the row."""
    request = Request(width=SIDE.low, height=SIDE.low, steps=1, seed=0, guidance=1)
    record = made | {"format": metadata.FORMAT if "parts" in made else 1, "settings": unlike_defaults(request.values())}
    return Replay(file, model_folders, metadata.parse(json.dumps(record), file))


def _allowed(differences: list[str], given: ModelSettings) -> list[str]:
    if differences and given.strict:
        raise IrisError(f"{differences[0]}; leave out --strict to go on", "strict")
    return differences
