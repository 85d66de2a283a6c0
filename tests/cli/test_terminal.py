"""Pictures in the terminal."""

import base64
import io
import os
import re
import shutil
import struct
import sys

import numpy as np
import pytest
from helpers import needs_pty, photo, pixels

from iris_cli.cli.terminal import render


@pytest.fixture
def terminal(monkeypatch):
    for name in (
        "TMUX",
        "KITTY_WINDOW_ID",
        "TERM_PROGRAM",
        "LC_TERMINAL",
        "KONSOLE_VERSION",
        "COLORTERM",
        "WT_SESSION",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.setattr(shutil, "get_terminal_size", lambda *_, **__: os.terminal_size((100, 50)))
    return monkeypatch.setenv


def test_kitty(iris, terminal):
    terminal("TERM", "xterm-kitty")
    done = iris("-p", "a cat", "-s", 3, "--show-steps", "-q", "-o", "x.png")
    pictures = [re.findall(r"\x1b_G([^;]*);([^\x1b]*)\x1b\\", line) for line in done.err.splitlines()]
    assert (done.out, len(pictures)) == ("x.png\n", 3)
    keys, payloads = zip(*pictures[-1], strict=True)
    assert keys == ("a=T,f=100,q=2,m=1", *["m=1"] * (len(keys) - 2), "m=0")
    assert max(map(len, payloads)) == 4096
    assert np.array_equal(pixels(io.BytesIO(base64.b64decode("".join(payloads)))), pixels("x.png"))


def test_kitty_is_told_to_fit_a_wide_picture(terminal):
    terminal("TERM", "xterm-kitty")
    fitted = [",c=100," in render(photo(width, 8), zoom) for width, zoom in ((800, 1), (1024, 1), (512, 2))]
    assert fitted == [False, True, True]


@needs_pty
def test_the_window_is_that_of_standard_error(terminal, monkeypatch):
    import fcntl
    import termios

    terminal("TERM", "xterm-kitty")
    main, window = os.openpty()
    fcntl.ioctl(window, termios.TIOCSWINSZ, struct.pack("4H", 24, 60, 1200, 900))
    with os.fdopen(main), os.fdopen(window, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        assert [",c=60," in render(photo(width, 8), 1) for width in (1200, 1201)] == [False, True]


def test_iterm2_and_zoom(iris, terminal):
    terminal("TERM_PROGRAM", "iTerm.app")
    err = iris("-p", "a cat", "-s", 1, "--show", "--zoom", 2, "-q", "-o", "x.png").err
    payload = re.fullmatch(r"\x1b]1337;File=inline=1;size=\d+:(.*)\a\n", err)[1]
    assert np.array_equal(pixels(io.BytesIO(base64.b64decode(payload)))[::2, ::2], pixels("x.png"))


def test_half_blocks(iris, terminal):
    assert len(re.findall(r"38;5;\d+;48;5;\d+m▀", iris("-p", "a cat", "-s", 1, "--show").err)) == 64 * 32
    terminal("COLORTERM", "truecolor")
    err = iris("-p", "a cat", "-s", 1, "--show", "-o", "x.png").err
    cells = np.array(re.findall(r"38;2;(\d+);(\d+);(\d+);48;2;(\d+);(\d+);(\d+)m▀", err), int).reshape(32, 64, 2, 3)
    assert np.array_equal(cells.transpose(0, 2, 1, 3).reshape(64, 64, 3), pixels("x.png"))
