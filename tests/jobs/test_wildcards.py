"""--wildcards."""

import re
from collections import Counter
from pathlib import Path

import pytest
from helpers import needs_symlinks
from hypothesis import given
from hypothesis import strategies as st

from iris_cli.errors import UsageError
from iris_cli.jobs.wildcards import MAX_DEPTH, Wildcards
from iris_cli.request import Verbatim


def folder(**files):
    for name, text in files.items():
        (path := Path("wildcards", f"{name}.txt")).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return Wildcards()


def outcomes(wildcards, prompt):
    return {wildcards.expand(prompt, seed) for seed in range(60)}


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("a {red|blue} car", {"a red car", "a blue car"}),
        ("a {red | blue} car", {"a red car", "a blue car"}),
        ("cat{| in a hat}", {"cat", "cat in a hat"}),
        ("{a|{b|c}d}", {"a", "bd", "cd"}),
        ("{0::a|2.5::b}", {"b"}),
        ('{"cat": {"fur": "{red|grey}"}}', {'{"cat": {"fur": "red"}}', '{"cat": {"fur": "grey"}}'}),
        (r"\{a\|b\} \_\_c__", {"{a|b} __c__"}),
        ("a | b } {c ____ <lora:ink__v2__final:1>", {"a | b } {c ____ <lora:ink__v2__final:1>"}),
        ("__Colour__ __sea/big_fish__", {"red cod", "dark blue cod", "light blue cod"}),
        (r"一条__sea\big_fish__", {"一条cod"}),
        ("__Café__", {"latte"}),
        ("__sea/*__", {"cod", "crab"}),
    ],
)
def test_what_a_prompt_can_become(prompt, expected):
    files = {"colour": "red\n__tone__ blue", "tone": "{dark|light}", "sea/big_fish": "cod", "sea/shells": "crab"}
    files |= {"sea/._shells": b"\xff", "cafe\u0301": "latte"}  # as macOS leaves them
    assert outcomes(folder(**files), prompt) == expected


def test_a_seed_always_chooses_the_same():
    assert [Wildcards().expand("{a|b|c}{d|e|f}", seed) for seed in range(4)] == ["cf", "af", "cf", "ae"]


def test_neighbouring_seeds_choose_by_the_weights():
    wildcards = Wildcards()
    counts = Counter(wildcards.expand("{3::a|b}{c|d}", seed) for seed in range(4000))
    assert counts == pytest.approx({"ac": 1500, "ad": 1500, "bc": 500, "bd": 500}, rel=0.12)


def test_a_recorded_prompt_is_not_expanded_again():
    assert Wildcards().expand(Verbatim("{a|b} __c__"), 0) == "{a|b} __c__"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(encoding, end):
    text = end.join(["café ", "", "# a note", "  thé", ""])
    assert outcomes(folder(drink=text.encode(encoding)), "__drink__") == {"café", "thé"}


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("{a|0::__nowhere__}", "no nowhere.txt in wildcards"),
        ("__me__", "me.txt, line 2: the wildcard me includes itself (me > me)"),
        ("__hen__", "egg.txt, line 1: the wildcard hen includes itself (hen > egg > hen)"),
        ("__empty__", "empty.txt is empty"),
        ("__old__", "old.txt is not UTF-8"),
        ("a {red|blue car", "nothing closes '{red|blue car'"),
        ("{2$$a|b|c}", "$$"),
        ("${x=a}", "variables"),
        ("{0::a|0::b}", "weight 0"),
        ("{a|" * 5000, "nested over"),
    ],
    ids=lambda value: value[:20],
)
def test_what_any_seed_would_fail_on_is_refused(prompt, words):
    wildcards = folder(me="a\n__me__", hen="__egg__", egg="__hen__", empty="# none\n", old="café".encode("cp1252"))
    for _ in range(2):  # a refusal leaves nothing behind
        with pytest.raises(UsageError, match=re.escape(words)):
            wildcards.check(prompt)


@pytest.mark.parametrize("leaf", ["ha", "{|}"])
def test_an_expansion_past_the_limit_is_refused_without_making_it(leaf):
    wildcards = folder(n0=leaf, **{f"n{level + 1}": f"__n{level}__" * 10 for level in range(30)})
    wildcards.check("__n4__")
    with pytest.raises(UsageError, match="past 100,000 characters"):
        wildcards.check("__n30__")


def test_a_long_chain_of_files_is_refused():
    wildcards = folder(n0="a", **{f"n{level + 1}": f"__n{level}__" for level in range(MAX_DEPTH)})
    for _ in range(2):  # with none of the files read, and then with all but one
        with pytest.raises(UsageError, match="nested over"):
            wildcards.check(f"__n{MAX_DEPTH}__")
        assert wildcards.expand(f"__n{MAX_DEPTH - 1}__", 0) == "a"


@pytest.mark.parametrize("name", ["../private", r"..\private", "sub/../../private", "*/../../private", "{}/private"])
def test_a_name_stays_inside_the_folder(name, tmp_path):
    Path("private.txt").write_text("secret")
    with pytest.raises(UsageError, match="there is no"):
        folder(**{"sub/a": "a"}).check(f"__{name.format(tmp_path)}__")


@needs_symlinks
def test_a_link_stays_inside_the_folder(tmp_path):
    wildcards = folder(a="a")
    Path("private.txt").write_text("secret")
    Path("wildcards/b.txt").symlink_to(tmp_path / "private.txt")
    with pytest.raises(UsageError, match="through a link"):
        wildcards.check("__b__")


def test_a_folder_that_was_named_must_exist():
    with pytest.raises(UsageError, match="no folder"):
        Wildcards("nowhere")


@given(st.text("ab{}|_\\ :1$*[", max_size=20), st.integers(0, 2**63 - 1))
def test_any_prompt_is_expanded_or_refused(prompt, seed):
    wildcards = Wildcards()
    assert wildcards.expand(re.sub(r"[{}|_]", r"\\\g<0>", prompt), seed) == prompt
    try:
        assert len(wildcards.expand(prompt, seed)) <= len(prompt)
    except UsageError as error:
        assert ";" in str(error)
