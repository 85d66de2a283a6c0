"""Text that is plainly a table, JSON or another tool's settings is read rightly or refused, and never drawn."""

import io
from pathlib import Path

import pytest

from iris_cli import IrisError
from iris_cli.jobs.batch.reader import BatchFile

pytestmark = pytest.mark.usefixtures("as_a_command")


def rows(name, text):
    return [row.flags() for row in BatchFile(name, io.BytesIO(text.encode())).rows()]


@pytest.mark.parametrize("name", ["x.txt", "-"])
@pytest.mark.parametrize(
    "text",
    [
        '{"prompt": "a cat", "seed": 7}',
        '{"seed": 7, "prompt": "a cat"}',
        "prompt,seed\na cat,7",
        "| Prompt | Seed |\n|---|--:|\n| a cat | 7 |".replace("--:", "---:"),
        '--seed 7 --prompt "a cat"',
        "--prompt a cat\xa0--seed\xa07",
        "My list\n\nprompt;seed\na cat;7",
    ],
)
def test_what_is_read(name, text):
    assert rows(name, text) == [{"prompt": "a cat", "seed": 7}]


@pytest.mark.parametrize("name", ["x.txt", "-"])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("prompt,sead\na cat,7", "did you mean seed"),
        ("prompt, sead\na cat, 7", "did you mean seed"),
        ("promt,seed\na cat,7", "header"),
        ("text;steps\na cat;", "header"),
        ("a cat,7,512\na dog,8,512", "table"),
        ("name,number\na cat,7\na dog,8", "table"),
        ("a cat\t7", "tabs"),
        ("a cat\na\0dog", "line 2: .* NUL"),
        ("prompt,seed,steps\na cat,7,2\na dog,8,\nTotal,15,2", "totals"),
        ("a cat,\n" * 60 + "prompt,seed\nzebra,", "header"),
        ('[{"prompt": "a cat"}, {"prompt": "a dog"}]', "JSON array"),
        ('["a cat", "a dog"]', "JSON array"),
        ('[\n  "a cat",\n  "a dog"\n]', "JSON array"),
        ('{\n  "prompt": "a cat"\n}', "JSON array or object"),
        ('{"promt": "a cat"}', "did you mean prompt"),
        ('{"id": 1, "text": "a cat"}', "isn't a setting"),
        ("{'prompt': 'a cat'}", "not JSON"),
        ("a cat --ar 16:9 --v 6", "--ar"),
        ("a cat --w 512 --h 512 --d 1", "--w"),
        ("a cat --seed 7", "--seed"),
        ("--prompt a cat --prompt a dog", "twice"),
        ("a cat\nNegative prompt: a dog", "another tool"),
        ("a cat\nSteps: 20, Sampler: Euler", "another tool"),
        ("- prompt: a cat\n  seed: 7", "another tool"),
        ('iris generate -p "a cat"', "another tool"),
        ('-p "a cat" -S 7', "another tool"),
    ],
)
def test_what_is_refused(name, text, words):
    with pytest.raises(IrisError, match=words):
        rows(name, text)


@pytest.mark.parametrize(
    "text",
    [
        "a cat,1\nprompt,seed\nzebra,2",
        "A cat,1\n\nprompt,seed\nzebra,2",
        "a cat,\nprompt,seed\nzebra,",
        "A cat\nprompt\nZebra",
        "Zebra\nprompt\nA cat",
        "Fox\nCat\nprompt\nDog",
        "1,a cat\n2,a dog\nseed,prompt",
    ],
)
def test_rows_above_the_header_are_not_lost(text):
    with pytest.raises(IrisError, match="line 1: this row is above the header"):
        rows("x.csv", text)


def test_a_name_that_the_locale_cannot_spell(monkeypatch):
    monkeypatch.setattr("os.fsencode", lambda name: str(name).encode("ascii"))
    with pytest.raises(IrisError, match="output can't be a file's name"):
        rows("x.csv", "prompt,output\na cat,Zoë.png")


def test_total_can_be_a_prompt():
    found = rows("x.csv", "prompt,seed,circular\ntotal,,\nTotal,7,yes\ntotal eclipse,8,")
    assert [row["prompt"] for row in found] == ["total", "Total", "total eclipse"]


@pytest.mark.parametrize("text", ['[\n{"prompt": "a cat"}\n]', '[{"prompt": "a cat"}]', '{\n"prompt": "a cat"\n}'])
def test_a_json_document_is_named_as_one(text):
    with pytest.raises(IrisError, match="JSON array or object"):
        rows("x.json", text)


def test_a_json_number_means_what_it_says():
    assert rows("x.jsonl", '{"prompt": "a", "seed": 7.0, "circular": 1}') == [
        {"prompt": "a", "seed": 7, "circular": True}
    ]
    for value in ("1.024", "1e30", "true"):
        with pytest.raises(IrisError, match="whole number"):
            rows("x.jsonl", f'{{"prompt": "a", "seed": {value}}}')


def test_a_long_prompt_is_refused_when_the_batch_is_checked(iris):
    Path("x.txt").write_text("a\n" + "cat " * 4100)
    iris("-f", "x.txt", "-o", "out").refused(2, "line 2", "4096")
    assert not list(Path("out").iterdir())


def test_a_row_can_switch_a_schedule_off(iris):
    Path("x.csv").write_text("prompt,linear\na,no\nb,\n")
    first, second = iris("-f", "x.csv", "-s", 1, "--linear").out.split()
    assert ("--linear" in iris("info", first).out, "--linear" in iris("info", second).out) == (False, True)
