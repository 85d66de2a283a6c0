"""Map the tensors of one safetensors or GGUF file. Quantised matrices stay as they are stored."""

from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from iris_cli.errors import IrisError, first_line
from iris_cli.kernels.weights import Matrix
from iris_cli.models.loading import layout, scaled


class Stored(NamedTuple):
    tensors: dict[str, Matrix]
    metadata: dict[str, Any]


def read(path: Path) -> Stored:
    try:
        if layout.container(path) == "gguf":
            from iris_cli.models.loading import gguf_file

            return Stored(*gguf_file.read(path))
        with safe_open(path, framework="pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            metadata = file.metadata() or {}
        return Stored(scaled.fold(path, tensors, metadata), metadata)
    except (SafetensorError, OSError, RuntimeError, ValueError, LookupError, OverflowError) as error:
        raise IrisError(f"{path} is truncated or damaged ({first_line(error)}); download or copy it again") from error
