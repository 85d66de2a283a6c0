"""Run the recipes of docs/recipes.md on the demo model, and put their sheets in docs/recipes."""

import os
import re
import shlex
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from iris_cli import Pipeline, Request
from iris_cli.cli import run
from iris_cli.hub.catalog import DEMO

PAGE = Path(__file__).parents[1] / "docs" / "recipes.md"


class Recipe(NamedTuple):
    files: dict[str, str]
    commands: list[list[str]]
    sheet: str | None


def read_recipes() -> dict[str, Recipe]:
    recipes = {}
    for section in PAGE.read_text("utf-8").split("\n## ")[1:]:
        files = dict(re.findall(r"^`([^`]+)`[^\n]*:\n\n```\w+\n(.*?)```", section, re.MULTILINE | re.DOTALL))
        lines = "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL)).splitlines()
        sheet = re.search(r"\]\(recipes/(.+)\)", section)
        recipes[section.splitlines()[0]] = Recipe(files, list(map(shlex.split, lines)), sheet and sheet[1])
    return recipes


def make_inputs() -> None:
    """What the recipes take for granted: photos, a mask and a LoRA."""
    for folder in ("photos", "models/loras"):
        Path(folder).mkdir(parents=True)
    pipeline = Pipeline("demo")
    for name, prompt in (("wall", "red brick wall"), ("floor", "brown wood planks"), ("cloth", "blue dots")):
        pipeline.generate(Request(prompt, seed=3)).save(f"photos/{name}.png")
    (spot := Image.new("L", (128, 128))).paste(255, (48, 48, 80, 80))
    spot.save("spot.png")
    # It weakens the two strongest directions of one layer, which looks like a wash.
    layer = "single_stream_modulation.linear"
    weight = load_file(next((DEMO / "transformer").glob("*.safetensors")))[f"{layer}.weight"].float()
    up, strengths, down = torch.linalg.svd(weight, full_matrices=False)
    factors = {"lora_B": -0.33 * up[:, :2] * strengths[:2], "lora_A": down[:2]}
    tensors = {f"transformer.{layer}.{name}.weight": each.contiguous() for name, each in factors.items()}
    save_file(tensors, "models/loras/ink.safetensors")


def write_files(recipe: Recipe) -> None:
    for name, text in recipe.files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text, "utf-8")


def follow(recipe: Recipe) -> list[int]:
    """The status of each of its commands."""
    write_files(recipe)
    return [run([*words[1:], "--no-config"]) for words in recipe.commands]


if __name__ == "__main__":
    os.environ["IRIS_MODEL"], pictures = "demo", PAGE.absolute().with_suffix("")
    recipes = read_recipes()
    pictures.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        make_inputs()
        for recipe in recipes.values():
            if recipe.sheet:
                assert not any(follow(recipe))
                shutil.copy(recipe.sheet, pictures)
