"""Events, seeds that stay, and a run's output as its lock file."""

import json
import subprocess
from pathlib import Path

import pytest
from helpers import IRIS, environment, json_lines, photo, written

from iris_cli.images.formats import read_record

QUICK = ("-s", 1, "-q")


def of_kind(lines, kind):
    return [line for line in lines if line["event"] == kind]


def test_events_name_their_rows(iris):
    photo(128, 64).save("wide.png")
    Path("cut.png").write_bytes(Path("wide.png").read_bytes()[:300])
    Path("rows.csv").write_text("id,prompt,init,size\nhero,a,wide.png,64x64\n,b,cut.png\n")
    run = ("-f", "rows.csv", *QUICK, "-o", "out", "--events", "--resume")
    lines = json_lines(done := iris(*run))
    assert (done.status, lines[-1]) == (1, {"event": "done", "made": 1, "skipped": 0, "failed": 1})
    own = [line for line in lines if line.get("line") == 2]
    assert {line["event"] for line in own} == {"notice", "phase", "block", "step", "result"}
    assert all(line["id"] == "hero" for line in own)
    assert own[-1]["metadata"] == read_record(Path(own[-1]["path"]))
    (error,) = of_kind(lines, "error")
    assert (error["line"], error["error"]["code"], "id" in error) == (3, "bad_file", False)
    skipped = {"event": "skipped", "line": 2, "id": "hero", "path": own[-1]["path"]}
    assert of_kind(json_lines(iris(*run)), "skipped") == [skipped]


def test_faults_before_the_work_are_events_too(iris):
    def errors(*flags):
        return [
            (each["error"]["code"], each.get("line"), each.get("id")) for each in json_lines(iris(*flags, "--events"))
        ]

    Path("rows.jsonl").write_text('{"prompt": "a", "steps": 0, "id": 7}\n{"id": "b", "prompt": "b", "init": "x.png"}')
    assert errors("-f", "rows.jsonl") == [("usage", 1, 7), ("not_found", 2, "b")]
    assert errors("-p", "a", "--steps", 0) == errors("--wrong") == [("usage", None, None)]
    assert errors("-f", "gone.txt") == errors("-p", "a", "-d", "./gone") == [("not_found", None, None)]
    assert errors("-p", "a <lora:gone>") == [("not_found", None, None)]
    photo(64, 64).save("mine.png")
    assert errors("-p", "a", "-o", "mine.png") == [("exists", None, None)]
    Path("saved.toml").write_text("events = true")
    assert json_lines(iris("--config", "saved.toml"))[0]["error"]["code"] == "usage"


@pytest.mark.slow
def test_a_closed_pipe_ends_the_run_quietly(iris):
    command = [*IRIS, "-p", "a", "--count", "100000", "-q", "--events"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment()) as process:
        assert "event" in json.loads(process.stdout.readline())
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def seeds(iris, rows, *flags):
    Path("rows.csv").write_text("id,output,prompt\n" + rows.replace(" ", "\n"))
    return [
        line["seed"] for line in json_lines(iris("-f", "rows.csv", "--seed-by=content", "--dry-run", "--json", *flags))
    ]


def test_a_seed_follows_from_its_own_row_alone(iris):
    hero, wall, cat = first = seeds(iris, "hero,x,a ,wall,b ,,cat", "-S", 5)
    assert (len(set(first)), hero) == (3, 5 + 1 + 0xAE6C79D1)  # the start of the SHA-256 of "hero"
    assert seeds(iris, ",,new ,,cat hero,y,edited ,wall.jpg,edited", "-S", 5)[1:] == [cat, hero, wall]
    assert seeds(iris, "hero,,a", "--count", 2) == [hero - 5, hero - 4]
    Path("rows.txt").write_text("a\nb\na\n")
    iris("-f", "rows.txt", "--seed-by", "content").refused(2, "line 3", "same image as line 1")


def test_only_a_new_or_edited_row_is_made_again(iris):
    def made(rows):
        Path("rows.csv").write_text("output,prompt\n" + rows.replace(" ", "\n"))
        return iris("-f", "rows.csv", *QUICK, "--seed-by", "content", "--resume", "--overwrite").out.split()

    assert made("x,a ,b y,c") == ["x.png", "00002-b.png", "y.png"]
    assert made(",new y,c x,edited ,b") == ["00001-new.png", "x.png"]


@pytest.fixture
def first_run(iris, loras):
    photo(70, 50).save("in.png")
    photo(70, 50, 1).convert("L").save("mask.png")
    rows = [
        {"prompt": "{a|b} <lora:ink:0.5>", "sigmas": [1, 0.5], "circular": True, "id": 3},
        {"prompt": "b", "init": "in.png", "mask": "mask.png", "output": "x/b.png", "power": True},
        {"prompt": "c", "input": ["in.png"], "size": "64x64", "format": "jpeg", "quality": 50, "lora": []},
    ]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    model = ("--model-path", "models", "--lora", "oil", "--dtype", "f32")
    done = iris("-f", "rows.jsonl", "--wildcards", *model, *QUICK, "-o", "out", "--json")
    Path("lock.jsonl").write_text(done.out)
    return [Path(line["path"]) for line in json_lines(done)]


def test_a_runs_output_makes_the_same_files(iris, first_run, small, monkeypatch):
    monkeypatch.delenv("IRIS_MODEL")
    Path("saved.toml").write_text('model = "demo"\nsampler = "heun"\nvariation = 0.5\ndtype = "bf16"')
    again = written(iris("-f", "lock.jsonl", "-o", "again", "--config", "saved.toml", "--strict"))
    assert [(path.relative_to("again"), path.read_bytes()) for path in again] == [
        (path.relative_to("out"), path.read_bytes()) for path in first_run
    ]
    for path in first_run[:2]:
        record = json.loads(iris("info", "--json", path).out)
        for row, flags in ((record, ()), (record["settings"], ("-d", small, "--dtype", "f32"))):
            Path("one.jsonl").write_text(json.dumps(row))
            assert written(iris("-f", "one.jsonl", "-o", "one.png", *flags))[0].read_bytes() == path.read_bytes()


def test_a_lock_file_notices_what_has_changed(iris, first_run, loras):
    iris("-f", "lock.jsonl", "--dtype", "bf16", "--strict", "-q").refused(1, "--strict")
    Path(loras[0]).write_bytes(Path(loras[1]).read_bytes())
    iris("-f", "lock.jsonl", "-q").refused(1, "LoRAs")
    photo(70, 50, 2).save("in.png")
    done = iris("-f", "lock.jsonl")
    assert (done.status, "line 2" in done.err, "changed" in done.err) == (2, True, True)
