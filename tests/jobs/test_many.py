"""`--each`, `--sweep`, `--wildcards` and `--sheet`, by themselves and together."""

from pathlib import Path

import pytest
from helpers import json_lines, photo, pixels, written
from hypothesis import given
from hypothesis import strategies as st

from iris_cli import IrisError
from iris_cli.images.formats import read_record
from iris_cli.jobs import sheet, sweeps

QUICK = ("-s", 1, "-q", "-o", "out")


def settings(paths, *names):
    return [tuple(read_record(path)["settings"][name] for name in names) for path in paths]


def names(done):
    return [path.relative_to("out").as_posix() for path in written(done)]


@pytest.fixture
def photos():
    Path("in/sub").mkdir(parents=True)
    for seed, name in enumerate(("p10.JPG", "p2.png", "p2.jpg", "sub/é.webp")):
        photo(64, 64, seed).save(Path("in", name))
    Path("in/notes.txt").touch()
    Path("in/._p2.png").touch()


@pytest.fixture
def drawn(monkeypatch):
    """What each sheet is drawn from."""
    calls, draw = [], sheet.draw_sheet
    monkeypatch.setattr(sheet, "draw_sheet", lambda *parts: calls.append(parts) or draw(*parts))
    return calls


@pytest.mark.parametrize(("role", "flag"), [((), "-i"), (("--each-as", "init"), "--init")])
def test_each_picture_is_one_job(iris, photos, role, flag):
    assert names(iris("-p", "a", "--each", "in", *role, "-S", 5, *QUICK)) == ["p2-jpg.png", "p2-png.png", "p10.png"]
    (alone,) = written(iris("-p", "a", flag, "in/p10.JPG", "-S", 7, "-s", 1))
    assert alone.read_bytes() == Path("out/p10.png").read_bytes()


def test_a_pattern_and_a_batch(iris, photos):
    Path("rows.csv").write_text("prompt,id\na,night\nb,\n")
    made = names(iris("-f", "rows.csv", "--each", "in/**/*p", "--format", "jpg", "--count", 2, *QUICK))
    assert made == ["é-night-00001.jpg", "é-night-00002.jpg", "é-2-00001.jpg", "é-2-00002.jpg"]
    iris("-p", "a", "--each", "in/*.tiff").refused(1, "no picture")


def test_a_bad_picture_fails_alone_and_new_ones_are_resumed(iris, photos):
    Path("in/p3.png").write_text("no picture")
    done = iris("-p", "a", "--each", "in", *QUICK)
    assert (done.status, len(done.out.split())) == (1, 3)
    assert "1 failed" in done.err
    for name in ("p3.png", "a.png"):
        photo(64, 64, len(name)).save(Path("in", name))
    assert names(iris("-p", "a", "--each", "in", "--resume", *QUICK)) == ["a.png", "p3.png"]


@pytest.mark.slow
def test_picks_are_upscaled_with_their_own_settings(iris, loras):
    Path("rows.csv").write_text(f"prompt,circular,lora,output\na,yes,,one\nb,,{loras[0]},two\n")
    picks = written(iris("-f", "rows.csv", "-s", 1, "-o", "picks"))
    made = written(iris("--each", "picks", "--each-as", "from", "--upscale", 1.25, "-o", "out"))
    for pick, path in zip(picks, made, strict=True):
        (alone,) = written(iris("--from", pick, "--upscale", 1.25, "-o", "alone.png"))
        assert (path.name, path.read_bytes()) == (pick.name, alone.read_bytes())


def test_sweeps_share_their_seeds_and_make_a_grid(iris, drawn):
    run = ("-p", "a", "--sweep", "sampler=euler,Euler a", "--sweep=--shift=1,2.5", "--count", 2, "--sheet", "s.png")
    made = written(iris(*run, "-S", 7, *QUICK))
    want = [(sampler, shift, seed) for sampler in ("euler", "euler-a") for shift in (1, 2.5) for seed in (7, 8)]
    assert settings(made, "sampler", "shift", "seed") == want
    assert made[2].name == "00003-a-sampler-euler-shift-2.5.png"
    made[0].unlink()
    made[5].unlink()
    assert written(iris(*run, "--resume", *QUICK)) == [made[0], made[5]]
    assert drawn[0] == drawn[1]
    cells, columns, rows, title = drawn[1]
    assert [made.index(cell.path) for cell in cells] == [0, 2, 4, 6, 1, 3, 5, 7]
    assert (columns, rows[1:3], title) == (
        ["shift=1", "shift=2.5"],
        ["seed 7, sampler=Euler a", "seed 8, sampler=euler"],
        "a",
    )
    assert min(pixels("s.png").shape[:2]) > 128


def test_a_sweep_lies_over_the_rows_and_may_grow(iris):
    Path("rows.csv").write_text("prompt,width,seed\na,128,\nb,,3\nc,,\n")
    run = ("-f", "rows.csv", "-S", 10, "--resume", *QUICK, "--sweep")
    assert settings(written(iris(*run, "size=64x64")), "width", "seed") == [(64, 10), (64, 3), (64, 12)]
    assert settings(written(iris(*run, "size=80x64,64x64")), "width", "seed") == [(80, 10), (80, 3), (80, 12)]


def test_prompts_and_seeds_can_be_swept(iris):
    lines = json_lines(iris("--sweep", 'prompt="a, b",c', "--sweep", "seed=4,9", "--dry-run", "--json"))
    assert [(line["prompt"], line["seed"]) for line in lines] == [("a, b", 4), ("a, b", 9), ("c", 4), ("c", 9)]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["step=1,2"], "did you mean steps"),
        (["dtype=f32,bf16"], "loads once"),
        (["steps"], "empty value"),
        (["steps=1,0"], "from 1 to 256"),
        (["size=64x64", "width=64"], "width twice"),
        ([f"{name}={','.join(map(str, range(64, 164)))}" for name in ("width", "height", "seed")], "10,000"),
    ],
)
def test_a_faulty_sweep_is_refused(iris, texts, message):
    iris("-p", "a", "-d", "nowhere", *(f"--sweep={text}" for text in texts)).refused(2, message)


@given(st.sampled_from(sweeps.SWEPT), st.text('1.,"x ~\n\0', max_size=8))
def test_any_sweep_is_read_or_refused(name, values):
    try:
        (sweep,) = sweeps.read_sweeps([f"{name}={values}"])
    except IrisError:
        return
    assert 0 < len(sweep.values) <= values.count(",") + 1


def test_too_many_images_are_refused_at_once(iris):
    iris("-p", "a", "-d", "nowhere", "--sweep", "steps=1,2", "--count", 10**6).refused(2, "over 1,000,000")
    iris("-p", "a", "-d", "nowhere", "--sheet", "s.png", "--count", 10**6).refused(2, "2,500")


@pytest.mark.slow
@pytest.mark.parametrize("naming", [(), ("--name", "{date}/{prompt}_{seed}")])
def test_wildcards_follow_the_seed_and_resume_without_it(iris, naming):
    Path("wildcards").mkdir()
    Path("wildcards/pet.txt").write_text("\n".join("bcdefghijk"))
    run = ("-p", "{a|the} __pet__", "--wildcards", "--count", 4, *naming, *QUICK)
    made = written(iris(*run, "-S", 50))
    prompts = [prompt for (prompt,) in settings(made, "prompt")]
    assert len(set(prompts)) > 1
    assert {prompt.split()[0] for prompt in prompts} <= {"a", "the"}
    made[1].unlink()
    made[3].unlink()
    assert written(iris(*run, "--resume")) == [made[1], made[3]]
    Path("wildcards/pet.txt").write_text("__pet__")
    iris(*run).refused(2, "pet")
    assert settings(written(iris("--from", made[0], "--wildcards", *QUICK)), "prompt") == [(prompts[0],)]


def test_a_sheet_labels_what_differs_and_replaces_only_its_own(iris, drawn):
    Path("rows.csv").write_text("prompt,circular,seed\nbricks,yes,1\nplanks,,1\n")
    run = ("-f", "rows.csv", *QUICK, "--sheet")
    made = written(iris(*run, "out/sheet.jpg"))
    assert drawn == [([(made[0], "bricks", True, True), (made[1], "planks", False, False)], [], (), "seed 1")]
    assert written(iris(*run, "out/sheet.jpg", "--resume")) == []
    photo(64, 64).save("mine.png")
    iris(*run, "mine.png").refused(1, "--overwrite")
    iris(*run, made[0], "--overwrite").refused(2, "one of the run's images")
    iris(*run, "gone/sheet.png").refused(1, "no folder gone")
