"""Standard output that is closed, full, or short of characters."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import IRIS, environment, not_on_windows


def run(*arguments, output):
    return subprocess.run([*IRIS, *arguments], input=b"", stdout=output, stderr=subprocess.PIPE, env=environment())


@pytest.mark.parametrize(
    "arguments",
    ["--help", "stop", pytest.param("-d demo -p cat -s 1 -W 64 -H 64 --count 9999 -q", marks=pytest.mark.slow)],
)
def test_a_closed_pipe_ends_the_command_quietly(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as output:
        done = run(*arguments.split(), output=output)
    assert (done.returncode, done.stderr, len(list(Path().iterdir())) < 9) == (141, b"", True)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/full")
def test_output_that_is_lost_is_a_failure():
    with Path("/dev/full").open("wb") as output:
        done = run("stop", output=output)
    assert (done.returncode, b"No space" in done.stderr) == (1, True)


@not_on_windows("its streams are always UTF-8")
def test_characters_that_the_console_lacks_are_escaped(iris):
    assert iris("-p", "猫", "-s", 1, "-o", "é.png").status == 0
    env = environment(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    done = subprocess.run([*IRIS, "info", "é.png"], capture_output=True, env=env)
    assert (done.returncode, rb"\u732b" in done.stdout) == (0, True)
