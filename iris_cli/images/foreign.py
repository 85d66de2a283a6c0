"""Find the settings that another tool wrote in an image."""

import re
from pathlib import Path
from typing import NamedTuple

from iris_cli.images import a1111, comfy
from iris_cli.images.imported import Imported
from iris_cli.images.opening import opened
from iris_cli.images.texts import read_texts
from iris_cli.request import Picture

PARAMETERS = ("parameters", "exif:usercomment", "sdcpp:parameters", "comment")  # where each tool and format keeps it


class PictureInfo(NamedTuple):
    text: str  # AUTOMATIC1111's `parameters`, or ""
    items: dict[str, str]  # the file's other texts
    fields: dict[str, str]  # that text, split as AUTOMATIC1111 splits it


def describe_picture(source: Picture) -> PictureInfo:
    texts = read_texts(source)
    keys = {key.lower(): key for key in texts}
    found = [keys[name] for name in PARAMETERS if name in keys]
    key = next((key for key in found if "Steps: " in texts[key]), next(iter(found), ""))
    text = texts.pop(key, "").removeprefix("parameters\0")  # stable-diffusion.cpp's JPEG comment
    fields = a1111.split(text) if text else {}
    for name, value in list(fields.items()):
        if name in ("Size", "Hires resize") and (size := re.fullmatch(r"(\d+)x(\d+)", value)):
            fields |= {f"{name}-1": size[1], f"{name}-2": size[2]}
            del fields[name]
    return PictureInfo(text, texts, fields)


def read_settings(image: Path) -> Imported | None:
    text, texts, _ = describe_picture(image)
    with opened(image) as picture:
        size = picture.size
    # ComfyUI's WebP has its graph in EXIF, and Civitai's images have it in place of the text.
    graphs = (texts.get("prompt", ""), texts.get("exif:Model", "").removeprefix("prompt:"), text)
    graph = next(filter(None, (comfy.read(each, image.name, size) for each in graphs)), None)
    if graph and "prompt" in graph.settings:
        return graph
    return a1111.read(text) or graph or _iris_c(texts, size)


def _iris_c(texts: dict[str, str], size: tuple[int, int]) -> Imported | None:
    """It writes only the seed, under its old name before it was called iris.c."""
    found = Imported("iris.c", {"rng": "iris"})
    if not found.take("seed", texts.get("iris:seed", texts.get("flux:seed"))):
        return None
    found.take_size(*size)
    return found
