"""`iris generate`: its flags. iris_cli/run.py does the work."""

import sys
from typing import Any

import click

from iris_cli.cli.commands.shell import shell
from iris_cli.cli.flags import choice, given, option, setup_flags, switch
from iris_cli.cli.options import Options
from iris_cli.jobs.destination import Destination
from iris_cli.request import RNGS


@click.command()
@option("-p", "--prompt", metavar="TEXT", about="What to draw.")
@option("-f", "--prompts", metavar="FILE", about="A batch: text, CSV, TSV or JSON Lines. - is standard input.")
@option("-o", "--output", metavar="PATH", about="A .png, .jpg, .webp or .ppm file, or a folder. [a new name here]")
@setup_flags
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
@option("-e", "--embeddings", metavar="FILE", about="Raw f32 text embeddings, in place of a prompt.")
@option("--server", metavar="URL", about="Run on a warm `iris serve`; '' runs here. [$IRIS_SERVER]")
@option("--ray", metavar="ADDRESS", about="Share out the images over a Ray cluster.")
@switch("-v", "--verbose", about="Print the configuration and each phase's and step's time.")
@switch("-q", "--quiet", about="Print only errors, and each image's line on standard output.")
@switch("--json", about="Make that line a JSON object.")
@switch("--show", about="Show each image in the terminal.")
@switch("--show-steps", about="Show it after every step too.")
@option("--zoom", type=int, metavar="N", about="Magnify what is shown. [1]")
@switch("--allow-large-images", hidden=True, expose_value=False, about="iris.c's; always on here.")
def generate(**flags: Any) -> int:
    """Make images from a prompt, or from a file of them."""
    flags = given(flags)
    if _means_the_shell(flags):
        status: int = click.get_current_context().invoke(shell, **flags)
        return status
    options = Options.from_flags(flags)

    from iris_cli.cli.run import run

    return run(options)


def _means_the_shell(flags: dict[str, Any]) -> bool:
    """A model and no prompt, at a terminal, as in iris.c."""
    fits = flags.keys() <= {parameter.name for parameter in shell.params} and not Destination(flags.get("output")).file
    return "model" in flags and fits and sys.stdin.isatty() and sys.stdout.isatty()
