"""From a command line to its batch: where the rows come from, and what lies under and over each."""

import json
import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from iris_cli.cli.options import Options
from iris_cli.jobs.batch.rows import Batch, Expansion
from iris_cli.jobs.batch.source import CommandLine, Flags, RowSource
from iris_cli.jobs.destination import Destination
from iris_cli.jobs.names import without_paths
from iris_cli.request import override, random_seed

if TYPE_CHECKING:
    from iris_cli.images.replay import Replay
    from iris_cli.jobs.sweeps import Sweep


class Plan:
    def __init__(self, options: Options, stack: ExitStack) -> None:
        """It imports only what the options need. The stack keeps a batch file open."""
        self.options, self.sweeps = options, list["Sweep"]()
        self._replay_of: Callable[[Path], Replay] = cache(self._open_replay)
        self._origin_of: Callable[[str], Replay] = lru_cache(256)(self._open_origin)
        self.replay = self._replay_of(Path(options.source)) if options.source else None
        by_content = options.seed_by == "content"
        seed = options.written({}).get("seed", self.replay.seed if self.replay else 0 if by_content else -1)
        self.chosen_seed: int | None = seed if seed >= 0 else None
        self.seed: int = seed if seed >= 0 else random_seed()

        source: RowSource = CommandLine()
        pictures, combinations, wildcards = [], [], None
        if options.sweep:
            from iris_cli.jobs import sweeps

            self.sweeps = sweeps.read_sweeps(options.sweep)
            combinations = sweeps.combinations(self.sweeps)
        if options.each:
            from iris_cli.jobs.each import find_pictures

            pictures = find_pictures(options.each, [*filter(None, (options.sheet, options.preview))])
        if options.wildcards is not None:
            from iris_cli.jobs.wildcards import Wildcards

            wildcards = Wildcards(options.wildcards)
        if options.prompts:
            from iris_cli.jobs.batch.reader import open_batch

            source = stack.enter_context(open_batch(options.prompts, options.skip_columns))
        expansion = Expansion(options.count, pictures, combinations, wildcards, by_content, options.name)
        self.batch = Batch(source, self._settings, Destination(options.output, options.format), expansion)

    def _settings(self, row: Flags, swept: Flags, picture: Path | None) -> tuple[Flags, "Replay | None"]:
        options, row, role = self.options, dict(row), picture and (self.options.each_as or "input")
        made = row.pop("made", None)  # Iris wrote the row, so no saved default applies to it
        if role == "init":
            row["init"] = picture
        elif role == "input":
            row["inputs"] = [picture, *row.get("inputs", options.written({}).get("inputs", ()))]
        layers = options.written(row | swept | {"source": made is not None}), row, swept
        own = {"seed": (row | swept).get("seed")}  # the command line's is the run's
        if picture and role == "from":
            fields = (replay := self._replay_of(picture)).row_fields(*layers, self._named_loras(row | swept))
            return fields | (own if own["seed"] is not None or "seed" in layers[0] else {}), replay
        fields = self.replay.fields(*layers) if self.replay else override(override(*layers[:2]), swept)
        origin = self._origin_of(json.dumps(made)) if made else None
        if origin and fields.get("lora"):
            fields["lora"] = [_where_last_seen(name, origin) for name in fields["lora"]]
        return fields | own, origin

    def _named_loras(self, row: Flags) -> Flags:
        """--lora takes the place of each picture's own."""
        return {"lora": self.options.model.lora} if self.options.model.lora and "lora" not in row else {}

    def _open_replay(self, image: Path) -> "Replay":
        from iris_cli.images.replay import Replay

        return Replay(image, self.options.model.model_folders)

    def _open_origin(self, made: str) -> "Replay":
        from iris_cli.images.replay import of_origin

        return of_origin(json.loads(made), Path(self.options.prompts or ""), self.options.model.model_folders)


def _where_last_seen(lora: str, origin: "Replay") -> str:
    """A row's LoRA that is no path here, such as one that a model path found, by the fingerprint that the row has."""
    name, _, scale = lora.rpartition(":") if re.search(r":[-+.\de]+$", lora) else (lora, "", "1")
    for part, value in () if os.path.isfile(name) else origin.origin.flags():  # noqa: PTH113
        path = value.rpartition(":")[0]
        if part == "lora" and without_paths(path).casefold() == without_paths(name).casefold():
            return f"{path}:{scale}"
    return lora
