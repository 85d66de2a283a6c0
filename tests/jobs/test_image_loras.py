"""A LoRA for each image: a column, a field and a tag."""

from pathlib import Path

import pytest
from helpers import written
from hypothesis import given
from hypothesis import strategies as st

from iris_cli import IrisError, Phase, Pipeline, Request, tags
from iris_cli.cli.display import result_size
from iris_cli.images.formats import read_record

QUICK = ("-s", 1, "-S", 1, "-q")


@pytest.mark.parametrize(
    ("prompt", "text", "names"),
    [
        ("a cat <lora:ink:0.5>", "a cat", ["ink:0.5"]),
        ("<LoRA: ink > a  cat", "a  cat", ["ink"]),
        ("a cat, <lyco:a:1>, <lora:b:-1>, in oils", "a cat, in oils", ["a:1", "b:-1"]),
        (r"a <lora:C:\x\ink.safetensors:1>cat.", "a cat.", [r"C:\x\ink.safetensors:1"]),
        (" 1 < 2, lora: yes > no, ", " 1 < 2, lora: yes > no, ", []),
    ],
)
def test_tags_leave_the_prompt(prompt, text, names):
    assert (Request(prompt).text, Request(prompt).loras()) == (text, names)


@given(st.lists(st.sampled_from(["<lora:", "<", ">", ":", "a", " ", ",", "1", "<lora:x>"])).map("".join))
def test_any_prompt_is_read_once_or_refused(prompt):
    try:
        request = Request(prompt)
    except IrisError as error:
        assert "<lora:NAME:SCALE>" in str(error)
    else:
        assert len(request.loras()) == len(tags.TAG.findall(prompt))
        assert Request(request.text).loras() == []


def test_reporting_an_image_reads_no_tag_of_its_record():
    assert result_size({"prompt": "<hypernet:x>", "negative_prompt": "<lora:x>", "width": 64, "height": 80}) == (64, 80)


def test_tags_that_would_be_ignored_are_refused(iris):
    iris("-p", "a <hypernet:x:1>").refused(2, "no hypernetworks")
    iris("-p", "a <lora:x:1:0.5>").refused(2, "<lora:NAME:SCALE>")
    iris("-p", "a", "--negative-prompt", "<lora:x:1>").refused(2, "move it to the prompt")


def test_a_row_draws_what_the_flag_draws(iris, loras):
    ink, oil = loras
    Path("models/rows.csv").write_text(
        "prompt,seed,lora,lora\n"
        "a,1,loras/ink.safetensors:0.5\na,1,none\na <lora:ink:0.5>,1,none\na,1\na <lora:ink:0.5>,1\na,1,oil,ink:0.5\n"
    )
    made = written(iris("-f", "models/rows.csv", "--model-path", "models", "--lora", oil, *QUICK, "-o", "out"))
    flags = ["--lora", f"{ink}:0.5"], [], ["--lora", oil], ["--lora", oil, "--lora", f"{ink}:0.5"]
    inked, plain, oiled, both = (written(iris("-p", "a", *QUICK, *each))[0].read_bytes() for each in flags)
    assert len({inked, plain, oiled, both}) == 4
    assert [path.read_bytes() for path in made] == [inked, plain, inked, oiled, both, both]
    assert [path.name for path in made[1:3]] == ["00002-a.png", "00003-a.png"]
    assert written(iris("--from", made[4], "-o", "again.png"))[0].read_bytes() == both
    again = ("-f", "models/rows.csv", "--model-path", "models", *QUICK, "-o", "out", "--resume")
    assert written(iris(*again, "--lora", oil)) == []
    assert [read_record(path).get("files") is None for path in written(iris(*again))] == [True, False]


def test_a_missing_lora_fails_before_any_work(iris):
    Path("rows.txt").write_text("a\nb <lora:gone:1>\n")
    iris("-f", "rows.txt", "-d", "nowhere", "-o", "out").refused(2, "line 2", "gone")
    iris("-p", "a", "--sweep", "lora=none,gone", "-d", "nowhere", "-o", "out").refused(1, "gone")
    assert not Path("out").exists()


def test_changing_loras_loads_nothing_again(small, loras):
    pipeline, events = Pipeline(small, lora=loras[:1]), []
    images = [pipeline.generate(Request("a", steps=1, seed=1)).image]
    for lora in (loras[1], [], None):
        images.append(pipeline.generate(Request("a", steps=1, seed=1, lora=lora), events.append).image)
    assert [images.index(image) for image in images] == [0, 1, 2, 0]
    assert "load" not in [event.name for event in events if isinstance(event, Phase)]
