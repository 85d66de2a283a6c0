"""The models that Iris knows by name."""

import os
from pathlib import Path
from typing import NamedTuple


class Known(NamedTuple):
    repo: str  # empty for the demo
    gigabytes: float
    license: str
    about: str

    @property
    def distilled(self) -> bool:
        return not self.about.startswith("undistilled")


APACHE, FLUX, KOMMUNITY = "Apache-2.0", "non-commercial, gated", "FLUX Kommunity, gated"
KNOWN = {
    "klein-4b": Known("black-forest-labs/FLUX.2-klein-4B", 16.0, APACHE, "FLUX.2 klein, 4 steps"),
    "klein-4b-base": Known("black-forest-labs/FLUX.2-klein-base-4B", 16.0, APACHE, "undistilled, 50 guided steps"),
    "klein-9b": Known("black-forest-labs/FLUX.2-klein-9B", 34.7, FLUX, "the larger klein, 4 steps"),
    "klein-9b-base": Known("black-forest-labs/FLUX.2-klein-base-9B", 34.7, FLUX, "undistilled, 50 guided steps"),
    "zimage-turbo": Known("Tongyi-MAI/Z-Image-Turbo", 32.8, APACHE, "Z-Image, 8 steps; takes no references"),
    "zimage": Known("Tongyi-MAI/Z-Image", 20.5, APACHE, "undistilled, 50 guided steps"),
    "flux3-klein": Known("black-forest-labs/flux-3-image-klein", 20.2, KOMMUNITY, "FLUX.3 Image Klein, 16 steps"),
    "flux3-klein-base": Known(
        "black-forest-labs/flux-3-image-klein-base", 20.2, KOMMUNITY, "undistilled, 50 guided steps"
    ),
    "demo": Known("", 0.0236, "OFL-1.1", "a toy inside the package, 128x128; see below"),
}
DEMO = Path(__file__).parents[1] / "demo"
DEMO_DRAWS = f"""\
The demo draws only these, and makes something arbitrary of any other prompt:
  emoji by name  "rocket", "a cat", "pizza"; all are listed in {DEMO / "emoji.txt"}
  materials      "red brick wall"; also wood planks, tiles, checkerboard, stripes, zigzag, dots
  shapes         "green circle on white"; also ring, square, diamond, triangle, star
  colours        red, green, blue, yellow, black, white, orange, purple, pink, brown, grey"""


def default_model() -> str:
    return os.environ.get("IRIS_MODEL") or "klein-4b"


def short_name(name: str) -> str | None:
    """The short name of a known model, given that or its hub id in any letter case."""
    return next((short for short, known in KNOWN.items() if name and name.lower() in (short, known.repo.lower())), None)
