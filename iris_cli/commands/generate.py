"""`iris generate`: its flags. iris_cli/run.py does the work."""

from collections.abc import Callable
from typing import Any

import click

from iris_cli.options import Options
from iris_cli.request import BACKENDS, DTYPES, QUANTIZATIONS, RNGS


def option(*names: str, about: str, **options: Any) -> Callable[[Any], Any]:
    """An option whose value is None unless it was given, so that it overrides --from only then."""
    return click.option(*names, help=about, default=None, **options)


def switch(*names: str, about: str, **options: Any) -> Callable[[Any], Any]:
    return option(*names, about=about, is_flag=True, **options)


def choice(*names: str, among: tuple[str, ...], about: str) -> Callable[[Any], Any]:
    return option(*names, about=about, type=click.Choice(among, case_sensitive=False))


@click.command()
@option("-p", "--prompt", metavar="TEXT", about="What to draw.")
@option("-f", "--prompts", metavar="FILE", about="A batch: text, CSV, TSV or JSON Lines. - is standard input.")
@option("-o", "--output", metavar="PATH", about="A .png, .jpg, .webp or .ppm file, or a folder. [a new name here]")
@option(
    "-d",
    "--model",
    "--dir",
    "model",
    metavar="NAME",
    about="A short name, hub id or folder. [$IRIS_MODEL, or klein-4b]",
)
@option("-W", "--width", type=int, about="Pixels, 64 to 4096. [the model's, or the first input's]")
@option("-H", "--height", type=int, about="Likewise.")
@option("-s", "--steps", type=int, about="Denoising steps, 1 to 256. [the model's]")
@option("-S", "--seed", type=int, about="Image k of a run takes this plus k. [-1: random]")
@option("-g", "--guidance", type=float, about="uncond + G * (cond - uncond); 1 is off. [0: the model's]")
@option("--negative-prompt", metavar="TEXT", about="What guidance steers away from.")
@switch("--base", about="Treat the weights as undistilled.")
@option("--count", type=int, about="Images for each prompt. [1]")
@switch("--linear", about="Schedule: even steps.")
@switch("--power", about="Schedule: 1 - (i/n)^A.")
@option("--power-alpha", type=float, metavar="A", about="The power schedule's exponent. [2]")
@switch("--sigmoid", about="Schedule: FLUX.2's, shifted by the size.")
@switch("--flowmatch", about="Schedule: a fixed shift of 3.")
@choice("--rng", among=RNGS, about="iris.c's noise, or torch's as diffusers draws it. [iris]")
@click.option("-i", "--input", metavar="IMAGE", multiple=True, help="A reference to edit or combine; up to 16.")
@option("--init", metavar="IMAGE", about="A picture to start from.")
@option(
    "--strength", type=float, about="The noise level to start at: 0 keeps --init, 1 ignores it. [0.75; 1 with a mask]"
)
@option("--mask", metavar="IMAGE", about="Repaint --init only where this is white.")
@switch("--circular", "--tile", "circular", about="An image that tiles.")
@switch("--circular-x", about="It tiles sideways.")
@switch("--circular-y", about="It tiles up and down.")
@switch("--vae-tiling", about="Encode and decode in tiles, in less memory. [above 2048x2048]")
@option("--vae-tile-size", type=int, metavar="PX", about="A tile has the area of this square. [512]")
@option("--from", "source", metavar="IMAGE", about="Take every setting from an Iris image; other flags override.")
@switch("--resume", about="Skip a batch's finished images.")
@choice("--backend", among=BACKENDS, about="torch is the plain reference. [auto]")
@option("--device", metavar="DEVICE", about="As torch spells it: cpu, cuda, cuda:1. [the best one]")
@choice("--dtype", among=DTYPES, about="The precision of matrix inputs. [auto]")
@choice(
    "--quantize", among=QUANTIZATIONS, about="Faster and smaller, at some cost in quality: fp8 on GPUs, int8 on CPUs."
)
@click.option("-m/-M", "--mmap/--no-mmap", default=True, help="Map the weights, or read them up front. [map]")
@option("-e", "--embeddings", metavar="FILE", about="Raw f32 text embeddings, in place of a prompt.")
@switch("--no-license-info", about="Don't mention a non-commercial licence.")
@switch("-v", "--verbose", about="Print the configuration and each phase's and step's time.")
@switch("-q", "--quiet", about="Print only errors, and each image's line on standard output.")
@switch("--json", about="Make that line a JSON object.")
@switch("--show", about="Show each image in the terminal.")
@switch("--show-steps", about="Show it after every step too.")
@option("--zoom", type=int, metavar="N", about="Magnify what is shown. [1]")
@switch("--allow-large-images", hidden=True, expose_value=False, about="iris.c's; always on here.")
@option("--blas-threads", type=int, hidden=True, about="iris.c's; the number of CPU threads.")
def generate(**flags: Any) -> int:
    """Make images from a prompt, or from a file of them."""
    options = Options.from_flags({name: value for name, value in flags.items() if value not in (None, ())})

    from iris_cli.run import run

    return run(options)
