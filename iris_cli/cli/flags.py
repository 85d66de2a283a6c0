"""Kinds of flag, and the flags of every command that opens a model."""

from collections.abc import Callable
from typing import Any

import click

from iris_cli.request import BACKENDS, DTYPES, QUANTIZATIONS

Decorator = Callable[[Any], Any]


def option(*names: str, about: str, **options: Any) -> Decorator:
    """An option whose value is None unless it was given, so that it overrides --from only then."""
    return click.option(*names, help=about, default=None, **options)


def switch(*names: str, about: str, **options: Any) -> Decorator:
    return option(*names, about=about, is_flag=True, **options)


def choice(*names: str, among: tuple[str, ...], about: str) -> Decorator:
    return option(*names, about=about, type=click.Choice(among, case_sensitive=False))


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value not in (None, ())}


SETUP = [
    option(
        "-d",
        "--model",
        "--dir",
        "model",
        metavar="NAME",
        about="A short name, hub id, folder or transformer file. [$IRIS_MODEL, or klein-4b]",
    ),
    click.option("--lora", metavar="PATH[:SCALE]", multiple=True, help="A LoRA or LoKr file; repeatable."),
    option("--transformer", metavar="FILE", about="Replace the model's own with a safetensors or GGUF file."),
    option("--text-encoder", metavar="FILE", about="Likewise."),
    option("--vae", metavar="FILE", about="Likewise."),
    option("--tokenizer", metavar="FILE", about="Replace the model's own with a tokenizer.json."),
    choice("--backend", among=BACKENDS, about="torch is the plain reference. [auto]"),
    option("--device", metavar="DEVICE", about="Such as cpu, cuda, cuda:1, mps or vulkan:0. [the best one]"),
    choice("--dtype", among=DTYPES, about="The precision of matrix inputs. [auto]"),
    choice(
        "--quantize",
        among=QUANTIZATIONS,
        about="Faster and smaller, at some cost in quality: fp8 on GPUs, int8 on CPUs.",
    ),
    option("--max-memory", type=float, metavar="GIB", about="The device memory to plan for. [what is free]"),
    click.option("-m/-M", "--mmap/--no-mmap", default=True, help="Map the weights, or read them up front. [map]"),
    switch("--no-license-info", about="Don't mention a non-commercial licence."),
    option("--blas-threads", type=int, hidden=True, about="iris.c's; the number of CPU threads."),
]


def setup_flags(command: Any) -> Any:
    """One flag for each field of `loading.ModelSettings`."""
    for decorate in reversed(SETUP):
        command = decorate(command)
    return command
