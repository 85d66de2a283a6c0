"""Pictures as terminal escape sequences."""

import base64
import io
import os
import shutil
import struct
import sys
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import Image

KITTY_CHUNK = 4096  # the protocol's limit on one sequence's payload
MAX_SIDE = 4096
NARROW_CELL = 8  # pixels, where the terminal doesn't say


class Window(NamedTuple):
    columns: int
    lines: int
    pixels: int  # across


def render(image: Image.Image, zoom: int) -> str:
    env = os.environ
    program, term = env.get("TERM_PROGRAM", "").lower(), env.get("TERM", "")
    if "TMUX" in env or term.startswith(("screen", "tmux")):  # they inherit the variables below, but drop pictures
        return _half_blocks(image, zoom)
    if "KITTY_WINDOW_ID" in env or "kitty" in term or "ghostty" in term + program:
        return _kitty(image, zoom)
    if program in ("iterm.app", "wezterm") or env.get("LC_TERMINAL") == "iTerm2" or "KONSOLE_VERSION" in env:
        png = _png(image, zoom)
        return f"\x1b]1337;File=inline=1;size={len(png)}:{base64.b64encode(png).decode()}\a"
    return _half_blocks(image, zoom)


def _window() -> Window:
    """Pictures go to standard error, which is still the terminal when the output is piped."""
    with suppress(OSError, ValueError):
        columns, lines = os.get_terminal_size(sys.stderr.fileno())
        pixels = 0
        if sys.platform != "win32":
            import fcntl
            import termios

            pixels = struct.unpack("4H", fcntl.ioctl(sys.stderr, termios.TIOCGWINSZ, bytes(8)))[2]
        if columns and lines:
            return Window(columns, lines, pixels or columns * NARROW_CELL)
    columns, lines = shutil.get_terminal_size()
    return Window(columns, lines, columns * NARROW_CELL)


def _kitty(image: Image.Image, zoom: int) -> str:
    """Kitty cuts off what is wider than its window, unless it is told how many columns to fill."""
    window, data = _window(), base64.b64encode(_png(image, zoom)).decode()
    first = "a=T,f=100,q=2," + f"c={window.columns}," * (image.width * _limited(zoom, image) > window.pixels)
    starts = range(0, len(data), KITTY_CHUNK)
    return "".join(
        f"\x1b_G{'' if at else first}m={int(at != starts[-1])};{data[at : at + KITTY_CHUNK]}\x1b\\" for at in starts
    )


def _limited(zoom: int, image: Image.Image) -> int:
    return max(1, min(zoom, MAX_SIDE // max(image.size)))


def _png(image: Image.Image, zoom: int) -> bytes:
    zoom, buffer = _limited(zoom, image), io.BytesIO()
    image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST).save(
        buffer, "PNG", compress_level=1
    )
    return buffer.getvalue()


def _half_blocks(image: Image.Image, zoom: int) -> str:
    """Each character shows two pixels, one above the other."""
    columns, lines, _ = _window()
    scale = min(columns / image.width, zoom * 2 * max(1, lines - 3) / image.height, zoom)
    size = max(1, int(image.width * scale)), max(2, int(image.height * scale) // 2 * 2)
    pixels = np.asarray(image.resize(size, Image.Resampling.BOX), dtype=int)
    if os.environ.get("COLORTERM") in ("truecolor", "24bit") or "WT_SESSION" in os.environ:  # Windows Terminal
        colours = [["2;{};{};{}".format(*pixel) for pixel in row] for row in pixels]
    else:
        cube = 16 + np.digitize(pixels, (48, 115, 155, 195, 235)) @ (36, 6, 1)  # xterm's 6 x 6 x 6 colours
        colours = [[f"5;{index}" for index in row] for row in cube]
    return "\n".join(
        "".join(f"\x1b[38;{top};48;{bottom}m▀" for top, bottom in zip(*colours[row : row + 2], strict=True)) + "\x1b[0m"
        for row in range(0, len(colours), 2)
    )
