"""Saved defaults: the config file, presets and `iris config`."""

import json
import os
import tomllib
from pathlib import Path

import click
import numpy as np
import pytest
from helpers import pixels
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from iris_cli import IrisError
from iris_cli.cli import config, config_file
from iris_cli.cli import iris as group
from iris_cli.cli.commands.config import _toml
from iris_cli.cli.config import Config, Flags
from iris_cli.cli.config_file import ConfigFile
from iris_cli.cli.flags import all_settings
from iris_cli.images.formats import read_record
from iris_cli.settings import Switch

with click.Context(group):
    SETTINGS = all_settings()


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Write the user's own file."""
    path = tmp_path / "home" / "config.toml"
    monkeypatch.delenv("IRIS_CONFIG")
    monkeypatch.setattr(config, "default_path", lambda: path)

    def write(text):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


def flags_of(line, name="generate"):
    """What the command's function would be given."""
    with group.commands[name].make_context(name, line.split()) as context:
        typed = {key: value for key, value in context.params.items() if value is not None}
        return Flags(typed, Config(typed, lambda: SETTINGS), context.params)


def test_a_flag_beats_a_variable_a_preset_and_the_file(saved, monkeypatch):
    saved("model = 'a'\nsteps = 1\nseed = 1\n[preset.Fast-One]\nmodel = 'b'\nsteps = 2")
    assert flags_of("") == {"model": "a", "steps": 1, "seed": 1}
    assert flags_of("--preset fast_one") == {"model": "b", "steps": 2, "seed": 1}
    monkeypatch.setenv("IRIS_MODEL", "c")
    assert flags_of("--preset fast_one") == {"steps": 2, "seed": 1}
    assert flags_of("--preset fast_one -d d -s 4") == {"model": "d", "steps": 4, "seed": 1}


def test_one_file_is_read_and_never_the_current_folders(saved, monkeypatch):
    for name, text in (("config.toml", "seed = 2"), ("iris.toml", "width = 64")):
        Path(name).write_text(text)
    assert flags_of("") == {}
    saved("steps = 1")
    assert [flags_of(""), flags_of("--config config.toml"), flags_of("--no-config")] == [{"steps": 1}, {"seed": 2}, {}]
    monkeypatch.setenv("IRIS_CONFIG", "iris.toml")
    assert [flags_of(""), flags_of("--config config.toml"), flags_of("--no-config")] == [{"width": 64}, {"seed": 2}, {}]


def test_the_users_file_is_in_their_config_folder():
    assert config.default_path().parts[-2:] == ("iris", "config.toml") and config.default_path().is_absolute()


@pytest.mark.parametrize(
    ("text", "line", "left"),
    [
        ("steps = 9\nlinear = true", "--sigmas 1,0.5", ""),
        ("power-alpha = 3", "--linear", ""),
        ("power-alpha = 3", "--no-power", ""),
        ("sigmoid = true\nbase = true", "--flowmatch --distilled", ""),
        ("circular = true", "--no-circular-x", "circular"),
        ("circular-x = true", "--no-circular", ""),
        ("verbose = true\nprompt = 'a'", "-q -f rows.csv", ""),
        ("model = 'a'\nvae = 'v'\nlora = 'l'\nsteps = 2", "-d b", "steps"),
        ("model = 'a'\nvae = 'v'", "-d a", "vae"),
        ("vae = 'v'", "-d b", "vae"),
        ("sweep = 'steps=1,2'\ncount = 1\nresume = true", "-s 3", "count"),
        ("sweep = 'steps=1,2'\nresume = true", "-g 3", "resume sweep"),
        ("json = true\nsheet = 's.png'\nkeep-warm = '1m'", "-o - --ray auto", ""),
        ("strength = 0.5\nmask-blur = 4\nupscale-strength = 0.2\nzoom = 2\nresume = true", "", ""),
        ("strength = 0.5\nmask-blur = 4\nwidth = 512", "--init a.png", "strength"),
        ("[preset.wide]\nwidth = 512", "--init a.png --preset wide", "width"),
        ("strength = 0.5\nupscale-strength = 0.2", "--init a.png --upscale 2", "upscale_strength"),
        ("server = 'url'\ndevice = 'cpu'", "", "server"),
        ("server = 'url'\ndevice = 'cpu'", "--server=", "device"),
        ("server = 'url'", "--device cuda:0,cuda:1", ""),
    ],
)
def test_a_saved_default_gives_way_where_it_would_contradict(saved, text, line, left):
    saved(text)
    flags = flags_of(line)
    assert [name for name in flags if name not in flags.typed] == left.split()


def test_each_command_takes_the_keys_that_it_has_flags_for(saved):
    saved("model-path = 'm'\nport = 1\nsteps = 2\nserver = 'url'\ndevice = 'cpu'")
    assert flags_of("", "models") == {"model_path": ("m",)}
    assert flags_of("", "serve") == {"model_path": ("m",), "port": 1, "device": "cpu"}
    assert flags_of("", "shell") == {"model_path": ("m",), "steps": 2, "device": "cpu"}


def test_every_flag_is_a_key_and_every_switch_can_be_undone(saved):
    keys = ConfigFile(saved(""), SETTINGS).keys
    for option in group.commands["generate"].params:
        assert all(keys[each[2:]] == option.name for each in option.opts + option.secondary_opts if each[1] == "-")
        if isinstance(option.setting.kind, Switch) and not option.name.startswith("no_"):
            assert flags_of("--no-" + option.name.replace("_", "-")) == {option.name: False}


def test_a_row_takes_the_defaults_that_suit_it(saved):
    saved("steps = 2\nstrength = 0.5\nmetadata = 'none'\n[preset.p]\nsampler = 'heun'")
    flags, always = flags_of("-f rows.csv -g 2 --preset p"), {"guidance": 2, "sampler": "heun", "metadata": "none"}
    assert flags.for_row({"prompt": "a"}) == always | {"steps": 2}
    assert flags.for_row({"init": "a.png"}) == always | {"steps": 2, "strength": 0.5}
    assert flags.for_row({"source": "a.png", "init": "a.png"}) == always


def test_a_replay_ignores_saved_defaults(iris, saved, monkeypatch):
    first = iris("-p", "a cat", "-s", 1, "--backend", "cpu", "--dtype", "f32", "-o", "first.png").out.strip()
    saved(
        "model = 'nowhere'\nlora = 'gone'\nquantize = 'int8'\nbackend = 'torch'\ncount = 2\n"
        "steps = 2\ncircular = true\noutput = 'picks/'\n[preset.more]\nsteps = 3"
    )
    (again,) = iris("--from", first, "--device", "cpu").out.split()
    assert again.startswith("picks/") and np.array_equal(pixels(again), pixels(first))
    assert flags_of("--each picks --each-as from").keys() == {"each", "each_as", "output", "backend"}
    assert flags_of(f"--from {first} --preset more").keys() == {"source", "output", "steps"}
    monkeypatch.delenv("IRIS_MODEL")
    saved("backend = 'cpu'\nmodel = 'mine'\nsteps = 2")
    assert flags_of(f"--from {first}").keys() == {"source", "backend"}
    assert flags_of("--from another-tools.png").keys() == {"source", "backend", "model"}


def test_saved_defaults_draw_what_their_flags_do(iris, saved):
    saved("steps = 1\nseed = 7\nwidth = 80\ncircular = true\njson = true")
    first = json.loads(iris("-p", "a cat", "--no-circular-y").out)["path"]
    second = iris("-p", "a cat", "--no-config", "-s", 1, "-S", 7, "-W", 80, "--circular-x").out.strip()
    assert first != second and read_record(Path(first)) == read_record(Path(second))


def test_an_error_says_where_its_setting_is_saved(iris, saved):
    path = saved("negative-prompt = 'blurry'")
    iris("-p", "a cat", "-q").refused(2, "no effect at guidance 1", f"negative-prompt is set in {path}")
    assert "is set in" not in iris("-p", "a cat", "--strength", 0.5).err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(saved, encoding, end):
    lines = [
        "# mine",
        "",
        "Negative_Prompt = 'café'",
        "--STEPS =\xa0'4'",
        "tile = 'yes'",
        "no-mmap = true",
        "sigmas = 1",
    ]
    saved(end.join([*lines, "[Preset.a]", "outpaint = [1, 2, 3, 4]", "dir = 4"]).encode(encoding))
    assert flags_of("--preset a --init a") == {
        "negative_prompt": "café",
        "steps": 4,
        "circular": True,
        "mmap": False,
        "sigmas": (1,),
        "outpaint": (1, 2, 3, 4),
        "model": "4",
        "init": "a",
    }


@pytest.mark.parametrize(
    "written",
    [r'"D:\new\textures"', r"'D:\new\textures'", r'"D:\\new\\textures"', r'"C:\Users\me\ComfyUI\" # mine'],
)
def test_windows_paths_keep_their_backslashes(saved, written):
    saved(f"""model-path = [{written}\n]\nprompt = 'a sign, "C:\\dos", in red' # "C:\\""")
    path = written.split()[0][1:-1].replace("\\\\", "\\")
    assert flags_of("") == {"model_path": (path,), "prompt": r'a sign, "C:\dos", in red'}


def test_a_path_is_beside_the_file_and_an_output_is_here(saved):
    folder = saved("lora = ['ink.safetensors:0.5', 'by-name', '~/a']\nvae = './gone'\noutput = 'out'").parent
    (folder / "ink.safetensors").touch()
    (folder / "out").mkdir()
    loras = (str(folder / "ink.safetensors:0.5"), "by-name", f"{Path.home()}/a")
    assert flags_of("") == {"lora": loras, "vae": str(folder / "gone"), "output": "out"}


def test_a_flag_may_leave_out_its_folder(saved):
    assert [flags_of(line, "shell")["wildcards"] for line in ("--wildcards -v", "--wildcards w")] == ["", "w"]
    saved("wildcards = 'w'\n[preset.off]\nwildcards = false")
    assert [flags_of(line, "shell") for line in ("--wildcards", "--preset off")] == [{"wildcards": "w"}, {}]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("step = 4", "did you mean steps?"),
        ("[preset.a]\nmodelpaths = 'm'", "[preset.a]: there is no setting 'modelpaths'; did you mean model-path?"),
        ("size = '64x64'", "width and height"),
        ("[presets.a]\nsteps = 4", "[preset.NAME]"),
        ("preset = 'a'", "--preset"),
        ("steps = 400", "1 to 256"),
        ("steps = true", "whole number"),
        ("model = ['a', 'b']", "one value"),
        ("model = 2020-01-01", "file's name"),
        ("steps = 1\nSteps = 2", "twice"),
        ("lora = 'a'\nlora = 'b'\n", "as a list"),
        ("linear = true\nsigmoid = true", "keep one"),
        ("from = 'a.png'", "command line"),
        ("steps = 1\nmodel = demo\n", "line 2"),
        ("model = “demo”", "straight quotes"),
        (r'vae = "models\vae"', "single quotes"),
        (r'vae = "models\new"', "single quotes"),
        ("prompt = 'café'".encode("cp1252"), "save it as UTF-8"),
        ("a = " + "[" * 5000, "not TOML"),
        (b"#" * (config_file.MAX_BYTES + 1), "1 MiB"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_faulty_file_is_refused_by_every_command(command, saved, text, words):
    path = saved(text)
    command("models").refused(2, path, words)


def test_what_is_named_must_be_there(command, saved):
    command("models", "--config", "gone.toml").refused(2, "gone.toml")
    command("models", "--preset", "a").refused(2, "write [preset.a] in")
    saved("[preset.b]\n[preset.c]")
    command("models", "--preset", "a").refused(2, "choose from b, c")
    command("models", "--preset", "b", "--no-config").refused(2, "contradict")


def test_iris_config_prints_each_default_and_its_origin(command, saved, monkeypatch):
    assert "doesn't exist" in command("config").out
    path = saved("steps = 1\nseed = 2\nprompt = \"it's\\u001b\"\nmodel-path = 'a'\n[preset.p]\nsteps = 3")
    monkeypatch.setenv("IRIS_MODEL_PATH", f"b{os.pathsep}c")
    text = command("config", "--preset", "p").out
    lines = {" ".join(line.split()) for line in text.splitlines()}
    assert path.as_posix() in text and "\x1b" not in text
    assert {"steps = 3 # preset p", "seed = 2 # config file", "model-path = ['b', 'c'] # $IRIS_MODEL_PATH"} < lines
    assert {"# sampler # built in: euler", "# model # built in: klein-4b", "# port # built in: 8000"} < lines


def test_what_iris_config_prints_is_a_config_file(command, saved):
    path = saved(
        "keep-warm = '1h30m'\noutpaint = 8\nsweep = 'steps=1,2'\nwildcards = true\nno-mmap = true\ninput = 'a'"
    )
    before = ConfigFile(path, SETTINGS).defaults
    assert ConfigFile(saved(command("config").out), SETTINGS).defaults == before and len(before) == 6


VALUES = st.text(max_size=12) | st.text("C:\\\"'#=, \n]", max_size=12)


@given(st.lists(VALUES, max_size=3))
def test_any_text_that_is_printed_reads_back(texts):
    printed = f"a = {_toml(texts)} # {json.dumps(texts)}\nb = {json.dumps(texts, ensure_ascii=False)}".replace(
        "\x7f", ""
    )
    assert tomllib.loads(config_file.STRINGS.sub(config_file._as_meant, printed)) == tomllib.loads(printed)
    assert tomllib.loads(f"a = {_toml(texts)}") == {"a": texts}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(sorted(SETTINGS)), VALUES | st.sampled_from(["nan", "[]", "[[1]]", "{}", "1e99", "9" * 5000]))
def test_any_value_is_read_or_refused(saved, key, value):
    try:
        read = ConfigFile(path := saved(f"{key} = {value}"), SETTINGS).defaults
    except IrisError as error:
        assert str(error).startswith(str(path))
    else:
        assert all(SETTINGS[name].kind.accepts(each) for name, each in read.items())
