"""Open the pipeline that a command line describes. Importing this module doesn't import torch."""

import sys
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from iris_cli.events import Callback, Event, Notice
from iris_cli.models.loading.layout import PARTS
from iris_cli.request import MEMORY, check_range

if TYPE_CHECKING:
    from iris_cli.engine.pipeline import Pipeline
    from iris_cli.images.metadata import Record


@dataclass(frozen=True)
class ModelSettings:
    """The flags that hold for a whole pipeline. None leaves the choice to Iris."""

    model: str | None = None
    backend: str | None = None
    device: str | None = None
    dtype: str | None = None
    quantize: str | None = None
    mmap: bool = True
    lora: tuple[str, ...] = ()
    transformer: str | None = None
    text_encoder: str | None = None
    vae: str | None = None
    tokenizer: str | None = None
    max_memory: float | None = None
    no_license_info: bool = False
    blas_threads: int = 0

    def __post_init__(self) -> None:
        check_range("blas_threads", self.blas_threads, 0, 1024)
        if self.max_memory is not None:
            check_range("max_memory", self.max_memory, *MEMORY)

    @classmethod
    def take(cls, flags: dict[str, Any]) -> "ModelSettings":
        """Remove these flags from the others."""
        return cls(**{field.name: flags.pop(field.name) for field in fields(cls) if field.name in flags})

    @property
    def parts(self) -> dict[str, Any]:
        return {part: getattr(self, part) for part in PARTS}

    def replaying(self, record: "Record", image: Path) -> "ModelSettings":
        """With an image's own model, LoRAs and precision, where the flags name none. -d replaces all parts."""
        from iris_cli.images import replay

        parts = [part for part in ("lora", *(() if self.model else PARTS)) if not getattr(self, part)]
        return replace(
            self,
            model=self.model or str(replay.model(record, image)),
            dtype=self.dtype or record["dtype"],
            quantize=self.quantize or record["quantize"],
            **replay.model_files(record, image, parts),
        )


def open_pipeline(setup: ModelSettings, on_event: Callback, record: "Record | None" = None) -> "Pipeline":
    """With the record of an image to replay, it takes that image's device if it can."""
    from iris_cli.hub import assembly
    from iris_cli.kernels.runtime import cuda_driver

    backend, device = setup.backend, setup.device
    assembly.choose(setup.model, setup.parts, setup.lora)  # a wrong path shouldn't wait for torch
    if "torch" not in sys.modules and backend in (None, "auto", "cuda", "torch") and device in (None, "cuda", "cuda:0"):
        cuda_driver.start_early()

    import torch

    from iris_cli.engine.memory_plan import GIB
    from iris_cli.engine.pipeline import Pipeline
    from iris_cli.kernels.backends import find_device
    from iris_cli.kernels.runtime.device import cap_memory

    def emit(event: Event) -> None:
        if not (setup.no_license_info and isinstance(event, Notice) and event.topic == "license"):
            on_event(event)

    if setup.blas_threads:
        torch.set_num_threads(setup.blas_threads)
    if record and not backend and not device and record["device"] in ("cpu", find_device(None).type):
        backend, device = "torch" if record["backend"] == "torch" else None, record["device"]
    pipeline = Pipeline(
        setup.model,
        backend=backend or "auto",
        device=device,
        dtype=setup.dtype or "auto",
        quantize=setup.quantize,
        mmap=setup.mmap,
        lora=setup.lora,
        max_memory=setup.max_memory,
        on_event=emit,
        **setup.parts,
    )
    if setup.max_memory is not None and pipeline.origin.device == "cuda":
        cap_memory(find_device(device), setup.max_memory * GIB)  # it binds the whole process, so only commands set it
    if pipeline.origin.device != "cpu" and not setup.blas_threads:
        torch.set_num_threads(1)  # the host's tensors are small, and a team of threads stalls behind the saving ones
    return pipeline
