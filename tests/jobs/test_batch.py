import csv
import errno
import io
import json
import shlex
import subprocess
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import IRIS, environment, needs_symlinks, photo, pixels, spawn
from hypothesis import given
from hypothesis import strategies as st

from iris_cli import IrisError, files
from iris_cli.images.formats import read_record
from iris_cli.jobs.batch import cells
from iris_cli.jobs.batch.checks import Checks
from iris_cli.jobs.batch.reader import BatchFile
from iris_cli.jobs.batch.rows import Batch, Expansion
from iris_cli.jobs.destination import Destination
from iris_cli.request import override

pytestmark = pytest.mark.usefixtures("as_a_command")


def rows(name, content):
    data = content if isinstance(content, bytes) else content.encode()
    return [row.flags() for row in BatchFile(name, io.BytesIO(data)).rows()]


def checked(name, content):
    file = BatchFile(name, io.BytesIO(content))
    batch = Batch(file, lambda row, *_: (override({}, row), None), Destination("out"), Expansion())
    Checks(batch, 0, print).without_model(print)
    return batch


def seeds(folder):
    return {path.name: read_record(path)["settings"]["seed"] for path in Path(folder).glob("*.png")}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_text_is_literal(encoding, end):
    prompts = ["it's a \"cat", "a dog -- in oils", "--prompted café", "#1 fan, 猫\u2028too", '{"scene": "x"}']
    prompts += ["mask, gold, tile", "a {red|blue} hat", "[concept art] a fox", '"Hello" on a sign', "seed: a sprout"]
    text = end.join(["# a comment", "", *prompts, "  ", ""])
    assert rows("x.txt", text.encode(encoding)) == [{"prompt": prompt} for prompt in prompts]


def test_a1111_lines():
    line = '--prompt a "red  cat" here --negative_prompt "dog" --steps 3 --cfg_scale 2.5 --seed -1 --tiling true'
    assert rows("x.txt", f"{line} --batch_size 2 --n_iter 3 --sampler_name Euler --restore_faces false") == [
        {"prompt": "a red  cat here", "negative_prompt": "dog", "steps": 3, "guidance": 2.5, "seed": -1}
        | {"circular": True, "count": 6, "sampler": "euler"}
    ]


WANT = [{"prompt": 'a cat, "Tom"', "width": 1024, "guidance": 2.5, "circular_x": True}, {"prompt": "café"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.csv", 'prompt,width,guidance,circular-x\n"a cat, ""Tom""",1024,2.5,true\ncafé,,,\n'),
        (
            "x.CSV",
            "sep=;\r\nMy list;;\r\n;;\r\nPrompt;Width;GUIDANCE;Circular X;\r\n"
            '"a cat, ""Tom""";1.024;2,5;YES;\r\n;;;\r\ncafé',
        ),
        ("x.csv", ',--prompt, width ,guidance,circular_x,# notes\n0, "a cat, ""Tom""", 1024.0, 2.50, 1, hi\n1,café\n'),
        ("x.tsv", 'prompt\twidth\tguidance\tcircular-x\na cat, "Tom"\t1,024\t2.5\tTRUE\ncafé\n'),
        (
            "x.txt",
            'prompt\twidth\tguidance\tcircular-x\r\n"a cat, ""Tom"""\t1024\t2.5\tTRUE\r\ncafé\t\t\t\r\n'.encode(
                "utf-16"
            ),
        ),
        (
            "x.jsonl",
            '{"prompt": "a cat, \\"Tom\\"", "width": 1024, "guidance": 2.5, "circular-x": true}\n\n'
            '{"Prompt": "café", "seed": null}',
        ),
    ],
)
def test_tables_as_people_save_them(name, content):
    assert rows(name, content) == WANT


@pytest.mark.parametrize("separator", ["\t", ",", ";"])
def test_a_cell_may_begin_with_a_quoted_word(separator):
    prompts = ['"O P E N" on a sign', '"Yes" or "No"', 'a 12" record', '"']
    lines = ["prompt|seed", *(f"{prompt}|1" for prompt in prompts[:3]), '"""" |1', '"two\n""lines"" long"|1']
    got = rows("x.tsv", "\r\n".join(lines).replace("|", separator))
    assert got == [{"prompt": prompt, "seed": 1} for prompt in [*prompts, 'two\n"lines" long']]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.tsv", "Prompt\tCategory\tChallenge\tNote\na\tAbstract\tBasic\t\nb\tAnimals\tBasic\tsmall\n"),
        ("x.jsonl", '{"Category": "x", "Challenge": [{"n": 1}], "prompt": "a"}\n{"Note": [], "prompt": "b"}\n'),
    ],
)
def test_one_error_lists_every_unknown_column(iris, name, content):
    Path(name).write_text(content)
    iris("-f", name).refused(2, "'Category', 'Challenge', 'Note'", "--skip-columns", "Category,Challenge,Note")
    iris("-f", name, "--skip-columns", "category").refused(2, "Challenge,Note")
    done = iris("-f", name, "--skip-columns", "category, CHALLENGE", "--skip-columns", "Note", "--dry-run", "--json")
    assert [json.loads(line)["prompt"] for line in done.out.splitlines()] == ["a", "b"]


def test_a_size_is_a_width_and_a_height():
    assert rows("x.csv", "prompt,Size\na,1024 X 768\n") == [{"prompt": "a", "width": 1024, "height": 768}]
    for content, message in (("prompt,size\na,large", "1024x768"), ("prompt,size,width\na,64x64,128", "twice")):
        with pytest.raises(IrisError, match=message):
            rows("x.csv", content)


def test_a_tilde_is_the_home_folder_in_every_path(iris, monkeypatch, tmp_path):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home := tmp_path / "home"))
    home.mkdir()
    photo(64, 64).save(home / "in.png")
    (home / "rows.csv").write_text("prompt,init,output\na,~/in.png,~draft\n")
    assert iris("-f", "~/rows.csv", "-s", 1, "-o", "~/out", "--sheet=~/sheet.png").status == 0
    assert (
        iris("--from", "~/out/~draft.png", "--each", "~/in.png", "--each-as", "init", "--output=~/again.png").status
        == 0
    )
    assert {path.name for path in home.iterdir()} == {"in.png", "rows.csv", "out", "sheet.png", "again.png"}
    assert list(Path().iterdir()) == [Path("home")]


@pytest.mark.parametrize(("cause", "everywhere"), [(errno.EROFS, False), (errno.EDQUOT, False), (errno.EACCES, True)])
def test_a_write_error_that_would_repeat_ends_the_batch(iris, monkeypatch, cause, everywhere):
    def fsync(_):
        if everywhere:
            monkeypatch.setattr(files, "check_writable", lambda path: files.write_over(path, b""))
        raise OSError(cause, "it fails")

    Path("rows.txt").write_text("a\n" * 30)
    monkeypatch.setattr(files.os, "fsync", fsync)
    iris("-f", "rows.txt", "-s", 1, "-q").refused(1, "can't write", "it fails")


def test_a_lone_column_keeps_its_commas():
    assert rows("x.csv", 'prompt\na cat, sitting\n"a dog; running"\n') == [
        {"prompt": "a cat, sitting"},
        {"prompt": "a dog; running"},
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.txt", b"a cat\ncaf\xe9\n", "line 2: this is not UTF-8"),
        ("x.txt", b"\n# nothing\n", "no prompts"),
        ("x.txt", b"x" * 2**21, "line 1: the line is over"),
        ("x.txt", b"a\n--prompt it's\n", "line 2: no closing quotation"),
        ("x.txt", b"--prompt a --sampler_name DDIM", "not 'DDIM'"),
        ("x.txt", b"--prompt a --steps", "'--steps'"),
        ("x.csv", b"a cat,3\n", "no header"),
        ("x.csv", b"prompt,sead\n", "did you mean seed"),
        ("x.csv", b'prompt,seed\n"two\nlines",1\na cat, sitting,2\n', "line 4: cell 3"),
        ("x.csv", b'prompt,seed\na,1\n"open,2\nb,3\n', "line 3: unexpected end"),
        ("x.csv", b"prompt,seed\na,1.23457E+11\n", "format the column as text"),
        ("x.csv", b"prompt;seed\na;1,000\n", "plain digits"),
        ("x.csv", b"prompt,seed\n,1\n", "no prompt"),
        ("x.csv", b"prompt,seed,Seed\na,1,2\n", "twice"),
        ("x.csv", b"prompt,init\na,gone.png\n", "line 2: there is no picture"),
        ("x.jsonl", b'{"prompt": "a"}\n{"prompt": "b", "steps": 1.5}', "line 2: --steps must be a whole number"),
        ("x.jsonl", b'{"prompt": "a", "guidance": NaN}', "must be a number"),
        ("x.jsonl", b'{"prompt": "a", "model": "b"}', "'model' isn't a setting"),
        ("x.json", b'[\n{"prompt": "a"}\n]', "one whole object on each line"),
        ("x.xlsx", b"PK\x03\x04\x14\x00", "save it as CSV"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_faults_name_their_line_and_cause(name, content, message):
    with pytest.raises(IrisError) as caught:
        checked(name, content)
    assert message in str(caught.value)


PROMPTS = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), max_size=30).map(
    lambda text: f"a{text}z"
)


@given(st.lists(st.tuples(PROMPTS, st.integers(0, 2**63 - 1)), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_what_a_library_writes_is_read_back(table, separator):
    want, text = [{"prompt": prompt, "seed": seed} for prompt, seed in table], io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("prompt", "seed"), *table])
    assert rows("x.csv", text.getvalue()) == want
    assert rows("x.jsonl", "\n".join(json.dumps(row, ensure_ascii=False) for row in want)) == want
    assert [cells.read_a1111(shlex.join(["--prompt", prompt, "--seed", str(seed)])) for prompt, seed in table] == want


PIECES = [
    "prompt",
    "seed",
    "output",
    "--prompt ",
    ",",
    ";",
    "\t",
    '"',
    "'",
    "\n",
    "\r",
    "{",
    "}",
    ":",
    "1",
    " ",
    "..",
    "\0",
    "é",
]


@given(
    st.sampled_from(["x.txt", "x.csv", "x.jsonl", "-"]),
    st.binary() | st.lists(st.sampled_from(PIECES)).map("".join).map(str.encode),
)
def test_any_bytes_give_jobs_or_a_message(name, content):
    try:
        batch = checked(name, content)
    except IrisError as error:
        assert "line" in str(error)
    else:
        assert len(list(batch.jobs(0))) == batch.total > 0


@pytest.mark.parametrize(
    "name",
    [
        "../x.png",
        "/tmp/x.png",
        "a/../../x.png",
        "..\\x.png",
        "C:x.png",
        pytest.param("link/x.png", marks=needs_symlinks),
        "a\nb",
    ],
)
def test_a_row_cannot_leave_the_folder(name):
    Path("out").mkdir()
    if name.startswith("link"):
        Path("out/link").symlink_to("..")
    with pytest.raises(IrisError, match="output folder"):
        checked("x.jsonl", json.dumps({"prompt": "a", "output": name}).encode())


@pytest.mark.slow
def test_memory_is_flat():
    def peak(count):
        content = b"prompt,seed\n" + b"a cat on a mat,\n" * count
        tracemalloc.start()
        assert sum(1 for _ in checked("x.csv", content).jobs(0)) == count
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    # pathlib interns names, and now and then Python rebuilds its table of those, which is as large as what is imported.
    assert min(peak(10_000), peak(10_000)) < 1_500_000 + peak(100)  # keeping each job would take over 5 MB


def test_the_whole_file_is_checked_first(iris):
    Path("x.csv").write_text("prompt,steps,negative prompt\na,1\nb,0\nc,1\nd,many\n")
    done = iris("-f", "x.csv", "-o", "out")
    assert (done.status, [line[:20] for line in done.err.splitlines()]) == (
        2,
        ["iris: x.csv, line 3:", "iris: x.csv, line 5:"],
    )
    Path("x.csv").write_text("prompt,negative prompt\na\nb,dog\n")
    iris("-f", "x.csv", "-o", "out").refused(2, "line 3", "--guidance")
    assert not list(Path().glob("out/*"))


def test_names_seeds_and_independence_of_place(iris):
    Path("x.csv").write_text("prompt,seed,width,count,output\nA cat!\na dog,7,80,2\na cat,,,,pets/mine\n")
    done = iris("-f", "x.csv", "-o", "out", "-S", 100, "-s", 1)
    assert seeds("out") == {"00001-a-cat.png": 100, "00002-a-dog.png": 7, "00003-a-dog.png": 8}
    assert seeds("out/pets") == {"mine.png": 103}
    assert "images: 100%" in done.err
    iris("-p", "a dog", "-S", 8, "-W", 80, "-s", 1, "-o", "alone.png")
    assert np.array_equal(pixels("alone.png"), pixels("out/00003-a-dog.png"))
    iris("-f", "x.csv", "-o", "out", "-S", 200, "-s", 1)
    assert (seeds("out/pets"), len(seeds("out"))) == ({"mine.png": 103, "mine-2.png": 203}, 6)


@pytest.mark.slow
def test_the_pipeline_hears_of_the_images_still_to_make(iris, exact, monkeypatch):
    Path("x.txt").write_text("a\nb\nc\nd\ne\n")
    flags, heard = ("-f", "x.txt", "-s", 1, "-o", "out"), []
    for path in iris(*flags).out.split():
        if not path.endswith("b.png"):
            Path(path).unlink()
    monkeypatch.setattr("iris_cli.jobs.executor.ANTICIPATED", 2)
    monkeypatch.setattr(type(exact), "anticipate", lambda _, coming: heard.append("".join(r.prompt for r in coming)))
    assert iris(*flags, "--resume").status == 0
    assert heard == ["cd", "de", "e", ""]


@pytest.mark.slow
def test_a_late_failure_spares_the_rest_and_resume_mends_it(iris):
    Path("job").mkdir()
    photo(99, 99).save("job/in.png")
    whole = Path("job/in.png").read_bytes()
    Path("job/in.png").write_bytes(whole[:-999])
    Path("job/x.csv").write_text("prompt,init\na\nb,in.png\nc\n")
    done = iris("-f", "job/x.csv", "-o", "out", "-s", 1, "-q")
    assert (done.status, len(done.out.split())) == (1, 2)
    assert "made 2 of 3 images; 1 failed (line 3)" in done.err
    Path("job/in.png").write_bytes(whole)
    assert iris("-f", "job/x.csv", "-o", "out", "-s", 1, "--resume")[:2] == (0, "out/00002-b.png\n")
    first = seeds("out")["00001-a.png"]
    assert seeds("out") == {"00001-a.png": first, "00002-b.png": first + 1, "00003-c.png": first + 2}
    assert iris("-f", "job/x.csv", "-o", "out", "-s", 1, "--resume")[:2] == (0, "")
    assert len(iris("-f", "job/x.csv", "-o", "out", "-s", 2, "--resume").out.split()) == 3


@pytest.mark.slow
def test_resume_after_a_kill_with_an_older_run_in_the_folder(iris, small):
    prompts = "".join(f"cat number {i}\n" for i in range(12))
    Path("x.txt").write_text(prompts)
    iris("-f", "x.txt", "-o", "out", "-s", 1)
    command = [*IRIS, "-d", small, "-f", "x.txt", "-o", "out", "-s", "1", "-q"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment()) as process:
        process.stdout.readline()
        process.kill()
    assert 12 < len(seeds("out")) < 24
    assert spawn("-d", small, "-f", "-", "-o", "out", "-s", 1, "--resume", stdin=prompts).returncode == 0
    found = seeds("out")
    again = [found[f"{i + 1:05d}-cat-number-{i}-2.png"] for i in range(12)]
    assert (len(found), again) == (24, list(range(again[0], again[0] + 12)))
