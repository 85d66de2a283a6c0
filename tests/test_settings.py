"""Each setting is declared once, and every way to write it follows from that."""

import json
import re

import pytest
from click.shell_completion import ShellComplete
from helpers import JSON
from hypothesis import given
from hypothesis import strategies as st

from iris_cli import IrisError, Request
from iris_cli.cli import iris as group
from iris_cli.cli.shell.language import IN_A_LINE, parse
from iris_cli.images import metadata
from iris_cli.jobs import wire
from iris_cli.jobs.batch import cells
from iris_cli.request import SETTINGS, WRITTEN
from iris_cli.server import openai_fields
from iris_cli.settings import Duration, flag


def test_every_setting_is_everywhere(iris, exact):
    usage, recorded = iris("generate", "--help").out, exact.generate(Request("a", steps=1)).metadata["settings"]
    for name, setting in WRITTEN.items():
        assert (setting.flag(name) in usage) == (setting.flags != () or name == "lora")
        assert cells.setting(flag(name).upper()) == name
        assert name in IN_A_LINE or parse(f"!{name}").name == name.replace("_", "-")
        assert name in openai_fields.NAMES
        assert wire.unpack({name: None}) == Request()
    assert recorded.keys() == {name for name, setting in SETTINGS.items() if setting.recorded}
    assert re.findall(r"^(\w[\w ]+):$", usage, re.MULTILINE)[:5] == ["Image", "Output", "Model", "Sampling", "Editing"]


def test_a_record_takes_the_default_for_a_setting_that_it_lacks(exact):
    record = exact.generate(Request("a", steps=1)).metadata
    lacking = {name: value for name, value in record["settings"].items() if name not in ("sampler", "inputs", "rng")}
    assert metadata.parse(json.dumps(record | {"settings": lacking}), "x.png") == record


@given(st.sampled_from(sorted(WRITTEN)), st.text() | JSON | st.from_regex(r"[\d.,e -]{1,8}", fullmatch=True))
def test_any_value_is_read_or_refused_by_name(name, value):
    setting = WRITTEN[name]
    try:
        assert setting.kind.accepts(setting.read(name, value))
    except IrisError as error:
        assert str(error).startswith(f"{name} must be")


@given(st.integers(0, 99), st.integers(0, 99), st.sampled_from(["{}h{}m", "{} Hours {} min", " {}hr {}m0s"]), st.text())
def test_durations(hours, minutes, form, junk):
    assert Duration().parse(form.format(hours, minutes)) == 3600 * hours + 60 * minutes
    with pytest.raises(ValueError):
        Duration().parse(f"{minutes}x{junk}")


@pytest.mark.parametrize("option", ["-p", "--negative-prompt", "--init", "--from", "-f", "-o", "--text-encoder"])
def test_a_second_text_or_file_is_never_dropped(iris, option):
    iris(option, "a", option, "b").refused(2, "given 2 times")


def test_a_later_number_overrides_an_earlier_one(iris):
    assert json.loads(iris("-p", "a", "-s", 3, "-s", 1, "--json").out)["steps"] == 1


def test_shell_completion():
    def offers(*words):
        return ShellComplete(group, {}, "iris", "_IRIS_COMPLETE").get_completions(list(words[:-1]), words[-1])

    assert [each.value for each in offers("generate", "--sampler", "eu")] == ["euler", "euler-a"]
    assert [each.value for each in offers("generate", "-W", "5", "--overw")] == ["--overwrite"]
    assert [each.type for each in offers("generate", "--init", "")] == ["file"]
