import pytest
from click.shell_completion import ShellComplete

from iris_cli.cli import iris


@pytest.mark.parametrize(
    ("words", "start", "expected"),
    [
        ([], "doc", [("plain", "doctor")]),
        ([], "--sam", [("plain", "--sampler")]),
        (["generate"], "--sam", [("plain", "--sampler")]),
        (["-p", "a cat", "--sampler"], "he", [("plain", "heun")]),
        (["--init"], "pho", [("file", "pho")]),
        (["info"], "ca", [("file", "ca")]),
    ],
)
def test_tab(words, start, expected):
    found = ShellComplete(iris, {}, "iris", "_IRIS_COMPLETE").get_completions(words, start)
    assert [(each.type, each.value) for each in found] == expected
