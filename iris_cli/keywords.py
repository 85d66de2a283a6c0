"""Messages are written with flags. For a Python program, this rewords them with the settings' keywords."""

import re

from iris_cli.model_settings import ModelSettings
from iris_cli.request import WRITTEN
from iris_cli.settings import Choice, Setting, declared, flag

KEYWORDS: dict[str, tuple[str, Setting]] = {
    spelling: (name, setting)
    for name, setting in (WRITTEN | declared(ModelSettings)).items()
    for spelling in (flag(name), *(setting.flags or ()))
}
# A user's own text and a command to type are in quotes, and stay as they are.
WORD = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*"|`[^`]*`)|(?<![^\s(])(--?[A-Za-z][\w-]*)(?: (\w+(?:[.:-]\w+)*))?""")


def reword(message: str) -> str:
    """`add --guidance 2` becomes `add guidance=2`."""
    return WORD.sub(_keyword, message)


def _keyword(match: re.Match[str]) -> str:
    if match[1] not in KEYWORDS:
        return match[0]
    (name, setting), after = KEYWORDS[match[1]], match[2]
    if after and isinstance(setting.kind, Choice) and after in setting.kind.names:
        return f"{name}={after!r}"
    if after and (after[0].isdigit() or after.isupper()):
        return f"{name}={after}"
    return f"{name} {after}" if after else name
