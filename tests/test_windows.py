"""What Windows does differently. These run on every system, with its rules switched on, and need no oracle."""

import errno
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import torch
from helpers import IRIS, JSON, environment, only_windows, spawn
from huggingface_hub.file_download import are_symlinks_supported
from hypothesis import given
from hypothesis import strategies as st
from safetensors import SafetensorError
from safetensors.torch import load, save
from served import Served

from iris_cli import IrisError, Pipeline, Request, files, text
from iris_cli.hub import repos
from iris_cli.model_settings import ModelSettings
from iris_cli.models.loading import storage
from iris_cli.models.loading.mapped_file import MappedFile
from iris_cli.server import keep_warm, serving

QUICK = ("-s", 1, "-W", 64, "-H", 64, "-S", 1, "-q")
CAT = ("-p", "a cat", *QUICK)


@pytest.fixture
def iris(command, monkeypatch):
    monkeypatch.setenv("IRIS_MODEL", "demo")
    for module in (files, text):
        monkeypatch.setattr(module, "WINDOWS", True)
    return command


@contextmanager
def viewed(path):
    """Held open as by a viewer. Other systems are made to refuse as Windows does."""
    replace = Path.replace

    def refuse(source, target):
        if target == path:
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(source, target)

    with path.open("rb"), pytest.MonkeyPatch.context() as patch:
        if sys.platform != "win32":
            patch.setattr(Path, "replace", refuse)
        yield


@pytest.fixture
def ctrl_c():
    """Call it from another thread: that is where Windows delivers the signal, so it wakes no waiting call."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    "name", ["NUL.png", "CON", "aux .x.png", "com1/a.png", "what?.png", "a|b.png", "cat.", "dir./a.png", "dir /a.png"]
)
def test_names_that_windows_cannot_keep_are_refused_first(iris, name):
    iris(*CAT, "-d", "nowhere", "-o", name).refused(2, "Windows")
    Path("rows.jsonl").write_text(json.dumps({"prompt": "a", "output": name}))
    iris("-f", "rows.jsonl", "-d", "nowhere").refused(2, "line 1", "Windows")
    assert [path.name for path in Path().iterdir()] == ["rows.jsonl"]


def test_names_that_only_look_reserved(iris):
    for name in ("console.png", "nul-1.png", "../a b/.x.png", "C:/x.png", "//?/C:/x.png", "//host/share/x.png"):
        files.check_name(Path(name))
    with pytest.raises(IrisError, match="no ':'"):
        files.check_name(Path("cat:stream.png"))
    with pytest.raises(IrisError, match="device"):
        Pipeline("demo").generate(Request("a cat", width=64, height=64, steps=1)).save("prn.png")


def test_a_tilde_is_the_home_folder(iris, monkeypatch, tmp_path):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    assert Path(iris(*CAT, "-o", "~/out/").out.strip()) == tmp_path / "out/a-cat-1.png"


def test_an_image_is_not_lost_to_a_viewer(iris):
    iris(*CAT, "-o", path := Path("x.png"))
    old = path.read_bytes()
    with viewed(path):
        done = iris(*CAT, "-S", 2, "-o", path)
        with pytest.raises(IrisError, match="open in another program"):
            files.write_over(path, b"")
    assert (done.status, done.out, path.read_bytes()) == (0, "x-2.png\n", old)
    assert "x.png is open in another program" in done.err
    assert sorted(each.name for each in Path().iterdir()) == ["x-2.png", "x.png"]


def test_a_file_that_is_held_for_a_moment_is_replaced(iris, monkeypatch):
    (path := Path("x.png")).write_text("old")
    (viewer := viewed(path)).__enter__()
    monkeypatch.setattr(files.time, "sleep", lambda pause: pause and viewer.__exit__(None, None, None))
    files.write_over(path, b"new")
    assert path.read_text() == "new"


def test_a_read_only_file_can_be_overwritten(iris):
    (path := Path("x.png")).write_text("old")
    path.chmod(0o444)
    assert iris(*CAT, "-o", path, "--overwrite").out == "x.png\n"
    assert list(Path().iterdir()) == [path]


def test_a_drive_that_numbers_no_files(monkeypatch):
    monkeypatch.setattr(Path, "stat", lambda *_, **__: os.stat_result([0] * 10))
    assert files.identity("a.png") == files.identity("./a.png") != files.identity("b.png")


def test_a_download_without_symlinks_warns_of_nothing(monkeypatch, recwarn, tmp_path):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "symlink", refuse)
    monkeypatch.setattr("iris_cli.hub.downloading.fetch", lambda *_: are_symlinks_supported(tmp_path))
    assert (repos.download("some/model", print, ()), recwarn.list) == (False, [])


def test_a_batch_resumes(iris):
    Path("rows.csv").write_text("prompt,output\r\na café,sub\\one\r\n猫,\r\n", "utf-16", newline="")
    made = iris("-f", "rows.csv", *QUICK, "-o", "out").out.split()
    assert list(map(Path, made)) == [Path("out/sub/one.png"), Path("out/00002-猫.png")]
    Path(made[1]).unlink()
    assert iris("-f", "rows.csv", *QUICK, "-o", "out", "--resume").out.split() == made[1:]


@pytest.mark.parametrize(
    ("words", "line"),
    [
        (
            ["iris", "-p", "it's 5% <a> & b!", "0,1", r"C:\a\b.gguf:0.5"],
            r"""iris -p "it's 5% <a> & b!" "0,1" C:\a\b.gguf:0.5""",
        ),
        ([r"C:\My Files\python.exe", "-x.y", "@a"], r'& "C:\My Files\python.exe" "-x.y" "@a"'),
        (["iris", "$it's.png"], "iris '$it''s.png'"),
    ],
)
def test_commands_are_quoted_for_its_shells(iris, words, line):
    assert text.command_line(words) == line


@pytest.mark.parametrize("prompt", ['a "cat"', "a “cat”", "$5", "`n", "%PATH%", "a\nb", "a b\\", ""])
def test_what_no_quotes_can_carry_is_left_to_the_record(iris, prompt):
    iris("-p", prompt, *QUICK, "-o", "my cat.png")
    assert iris("info", "my cat.png").out.splitlines()[-1] == 'iris generate --from "my cat.png"'


@only_windows
def test_cmd_reads_the_words_back():
    words = ["it's 5% <a> & b! ^ (c) | d;e", "0,1", r"C:\a b\c", "é猫"]
    line = text.command_line(["-c", "import sys; print(ascii(sys.argv[1:]))", *words]).removeprefix("& ")
    done = subprocess.run(f'"{sys.executable}" {line}', shell=True, input=b"", capture_output=True)
    assert done.stdout.decode().strip() == ascii(words)


def test_redirected_output_is_utf_8_whatever_the_code_page():
    env = environment(PYTHONIOENCODING="cp1252", LC_ALL="C.UTF-8")
    done = subprocess.run([*IRIS, "info", "é猫.png"], input=b"", capture_output=True, env=env)
    assert (done.returncode, "é猫.png" in done.stderr.decode()) == (1, True)


def test_the_server_makes_the_same_file(iris):
    with closing(Served(ModelSettings("demo"))) as served:
        assert iris(*CAT, "--server", served.url, "-o", "there.png").status == 0
    assert iris(*CAT, "--server=", "-o", "here.png").status == 0
    assert Path("here.png").read_bytes() == Path("there.png").read_bytes()


@only_windows
def test_a_model_stays_warm_after_its_command(iris):
    assert iris(*CAT, "-o", "here.png").status == 0
    try:
        assert spawn(*CAT, "--keep-warm", "10m", "-o", "first.png", stdin="").returncode == 0
        before = keep_warm.status()
        assert (iris(*CAT, "-o", "later.png").status, keep_warm.status()) == (0, before)
    finally:
        stopped = iris("stop").out
    assert (stopped, keep_warm.status()) == ("stopped demo\n", None)
    assert len({Path(f"{name}.png").read_bytes() for name in ("here", "first", "later")}) == 1


def test_ctrl_c_ends_a_wait_for_the_server(iris, ctrl_c):
    def stay_silent():
        with listener.accept()[0] as connection:
            connection.settimeout(60)
            connection.recv(4096)
            ctrl_c()
            while connection.recv(4096):  # until the client hangs up
                pass

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        silent = thread.submit(stay_silent)
        assert iris(*CAT, "--server", serving.url_of(listener)).status == 130
        silent.result()


def test_ctrl_c_ends_a_servers_load(iris, ctrl_c, monkeypatch):
    def load(*_, **__):
        asleep.wait(60)  # or it might land inside the start of this thread, which Python doesn't survive
        ctrl_c()
        waits.append(ended.wait(60))

    asleep, ended, waits, sleep = threading.Event(), threading.Event(), [], serving.sleep
    monkeypatch.setattr(serving, "sleep", lambda seconds: asleep.set() or sleep(seconds))
    monkeypatch.setattr(Pipeline, "generate", load)
    status = iris("serve", "--port", 0).status
    assert (status, waits) == (130, [])
    ended.set()


@pytest.mark.skipif(sys.platform == "darwin", reason="its maps are copy-on-write")
def test_weights_are_mapped_read_only_which_needs_no_paging_file():
    Path("x.safetensors").write_bytes(save({"a": torch.ones(3)}))
    stored = storage.read(Path("x.safetensors"))
    assert (stored.tensors["a"].tolist(), memoryview(stored.file).readonly) == ([1, 1, 1], True)


def test_a_small_paging_file_is_not_damage(monkeypatch):
    def refuse(_):
        error = OSError(errno.EINVAL, "The paging file is too small for this operation to complete")
        error.winerror = 1455
        raise error

    Path("x.safetensors").write_bytes(save({"a": torch.ones(3)}))
    monkeypatch.setattr(MappedFile, "open", refuse)
    with pytest.raises(IrisError, match=r"can't map .* enlarge the system's paging file"):
        storage.read(Path("x.safetensors"))


NUMBERS = st.lists(st.sampled_from([-4, 0, 1, 2, 4, 8, 12, 16, 2**64]), max_size=3)


@given(st.sampled_from(["dtype", "shape", "data_offsets", "b", "__metadata__"]), NUMBERS | JSON, st.integers(11, 13))
def test_our_check_of_a_header_agrees_with_the_librarys(tmp_path_factory, key, value, size):
    header = {
        "a": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]},
        "b": {"dtype": "F32", "shape": [2], "data_offsets": [4, 12]},
    }
    (header if key in ("b", "__metadata__") else header["b"])[key] = value
    head = json.dumps(header).encode()
    path = tmp_path_factory.mktemp("header") / "x.safetensors"
    path.write_bytes(data := len(head).to_bytes(8, "little") + head + bytes(size))
    try:
        theirs = {name: each.shape for name, each in load(data).items()}
    except SafetensorError:
        with pytest.raises(IrisError):
            storage.read(path)
    else:
        assert {name: each.shape for name, each in storage.read(path).tensors.items()} == theirs
