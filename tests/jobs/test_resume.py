"""`--resume` finds finished images by what they are."""

import json
from pathlib import Path

import pytest
from helpers import photo

from iris_cli.images import formats
from iris_cli.images.formats import read_record


@pytest.fixture
def batch(iris):
    def run(rows, *flags, output="out"):
        Path("rows.csv").write_text("prompt,output,seed,count\n" + "\n".join(rows.split()))
        return iris("-f", "rows.csv", "-s", 1, "-o", output, "-q", *flags)

    return run


def prompts(done):
    assert done.status == 0, done
    return "".join(read_record(Path(path))["settings"]["prompt"] for path in done.out.split())


@pytest.mark.slow
@pytest.mark.parametrize("seed", [[], ["-S", 100]])
@pytest.mark.parametrize("rows", ["a b c d", "a,a b,b c,c d,d", "a b,b c,,7 d", "a,a b c d,x/d.jpg"])
def test_lines_may_be_deleted_added_and_moved(batch, seed, rows):
    a, b, c, d = rows.split()
    assert prompts(batch(rows, *seed)) == "abcd"
    for changed, made in ((f"{b} {c} {d}", ""), (f"{a} {c} {d}", ""), (f"{d} {c} {b} {a}", ""), (f"e {rows}", "e")):
        assert prompts(batch(changed, *seed, "--resume")) == made
    assert prompts(batch(f"e {rows}", *seed, "--resume")) == ""


def test_rows_that_are_alike_each_get_an_image_and_a_seed(batch):
    batch("x a,,,2", "-S", 10)
    assert prompts(batch("a,,,2 a", "-S", 10, "--resume")) == "a"
    assert sorted(read_record(path)["settings"]["seed"] for path in Path("out").glob("*-a*.png")) == [10, 11, 12]


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), [(1, 2), (2, 1), (1, 1000), (1000, 1)])
def test_another_seed_is_another_run(batch, first, second):
    batch("a b c", "-S", first)
    assert prompts(batch("a b c", "-S", second, "--resume")) == "abc"
    batch("a,a b,b c,c", "-S", first, output="named")
    batch("a,a b,b c,c", "-S", second, "--resume", output="named").refused(2, "line 2", "--overwrite")
    assert prompts(batch("a,a b,b c,c", "-S", second, "--resume", "--overwrite", output="named")) == "abc"


def test_an_edited_row_stops_the_run_until_it_may_overwrite(batch):
    batch("a,one b,two c")
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    batch("a,one x,two c new", "--resume").refused(2, "line 3", "two.png", "--overwrite")
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before
    assert batch("a,one x,two c", "--resume", "--overwrite").out == "out/two.png\n"
    assert [path.name for path in sorted(before) if path.read_bytes() != before[path]] == ["two.png"]


def test_overwrite_spares_an_image_that_is_another_rows_now(batch):
    batch("a,,1 a,,2")
    assert batch("a,,2 a,,3", "--resume", "--overwrite").out == "out/00002-a-2.png\n"
    assert batch("a,,2 a,,3", "--resume").out == ""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["00001-a.png", "b.png", "c.jpg", "d.webp", "e.ppm"])
@pytest.mark.parametrize("kept", [0.9, 0.005])
def test_a_truncated_file_is_not_finished(batch, name, kept):
    rows, path = "a b,b c,c.jpg d,d.webp e,e.ppm", Path("out", name)
    batch(rows, "-S", 1)
    whole = path.read_bytes()
    path.write_bytes(whole[: int(kept * len(whole))])
    batch(rows, "-S", 1, "--resume").refused(2, name, "damaged", "--overwrite")
    assert batch(rows, "-S", 1, "--resume", "--overwrite").out == f"out/{name}\n"
    assert path.read_bytes() == whole
    path.write_bytes(b"")
    assert batch(rows, "-S", 1, "--resume").out == f"out/{name}\n"


@pytest.mark.parametrize(("output", "flags"), [("x.ppm", []), ("out", ["--metadata", "none"])])
def test_files_without_a_record_are_known_by_their_bytes(batch, output, flags):
    first = batch("a b c", *flags, output=output).out.split()
    assert batch("b c", "--resume", *flags, output=output)[:2] == (0, "")
    photo(64, 64).save(first[1])
    batch("a b c", "--resume", *flags, output=output).refused(2, first[1], "--overwrite")


@pytest.mark.slow
def test_a_chosen_precision_counts_and_a_machines_own_does_not(batch):
    batch("a", "--dtype", "f16")
    assert [prompts(batch("a", "--resume", *flags)) for flags in ([], ["--dtype", "auto"], ["--distilled"])] == [""] * 3
    for flags in (["--dtype", "f32"], ["--backend", "torch", "--quantize", "fp8"], ["--shift", 2]):
        assert (prompts(batch("a", "--resume", *flags)), prompts(batch("a", "--resume", *flags))) == ("a", "")
    assert batch("a", "--resume", "--metadata", "mark").out


@pytest.mark.slow
def test_each_file_is_read_once(batch, monkeypatch):
    batch("a,,,30")
    reads, read = [], formats.read_record
    monkeypatch.setattr(formats, "read_record", lambda path: reads.append(path) or read(path))
    assert batch("a " * 30, "--resume")[:2] == (0, "")
    assert len(reads) == 30


def test_a_batch_of_one_image_takes_the_name_of_o(batch):
    Path("b").mkdir()
    assert [batch("a", output="b/brick.png").out for _ in range(2)] == ["b/brick.png\n"] * 2
    assert batch("a", "--resume", output="b/brick.png").out == ""
    photo(64, 64).save("b/brick.png")
    batch("a", output="b/brick.png").refused(1, "--overwrite")


def test_outputs_never_collide(batch):
    for rows in ("a,x b,x.png", "a,X.png b,x.png", "a,x,,2 b,x-00002", "a,d/x b,d\\x"):
        batch(rows).refused(2, "line 3", "also that of line 2")
    assert batch("a b,00001-a", "--overwrite").out.split() == ["out/00001-a-2.png", "out/00001-a.png"]


def test_a_notice_survives_q_names_its_row_and_is_in_the_json(iris):
    photo(99, 99).save("in.png")
    Path("rows.csv").write_text("prompt,init,width\na\nb,in.png,80\n")
    done = iris("-f", "rows.csv", "-s", 1, "-q", "--json")
    text = "line 3: in.png is scaled from 99x99 to 80x80; -W and -H set the size"
    assert ([json.loads(line)["notices"] for line in done.out.splitlines()], done.err) == (
        [[], [text]],
        f"note: {text}\n",
    )
