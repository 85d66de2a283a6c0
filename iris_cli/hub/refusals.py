"""Say why a download failed, and what to do about it."""

from collections.abc import Collection, Iterable

from huggingface_hub import constants, errors

from iris_cli.errors import IrisError, first_line
from iris_cli.model_settings import PARTS
from iris_cli.settings import flag

LOG_IN = "run `hf auth login` or set HF_TOKEN"


def explain(error: Exception, repo: str, revision: str | None, missing: Collection[str]) -> IrisError:
    """`missing` has the parts that aren't in the cache."""
    some = 0 < len(missing) < len(PARTS)
    own = f"; or pass your own with {_joined(map(flag, missing))}" * some
    if isinstance(error, errors.GatedRepoError):
        return IrisError(f"{repo} is gated: accept its licence at https://huggingface.co/{repo}, then {LOG_IN}{own}")
    if isinstance(error, errors.RevisionNotFoundError):
        page = f"https://huggingface.co/{repo}/commits"
        return IrisError(f"{repo} has no revision {revision!r}; pass a branch, a tag or one of {page}", "not_found")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        remedy = "check the name, or set HF_TOKEN if it is private"
        return IrisError(f"{repo} is no folder here and no model on the hub; {remedy}", "not_found")
    if isinstance(error, OSError) and error.filename:
        return IrisError(f"can't write to {constants.HF_HUB_CACHE} ({first_line(error)}); set HF_HOME", "write_failed")

    # The library wraps some of the hub's answers in an error that blames the connection.
    answer = next((each for each in (error, error.__cause__) if isinstance(each, errors.HfHubHTTPError)), None)
    status = answer.response.status_code if answer else 0
    if status == 401:
        return IrisError(f"the hub rejects your token (401), so it may have expired; {LOG_IN} with a new one{own}")
    if status == 403:
        return IrisError(
            f"the hub doesn't let your token read {repo} (403); "
            f"allow it gated repos at https://huggingface.co/settings/tokens, or {LOG_IN} with another{own}"
        )
    cause, remedy = first_line(error)[:120], "check the connection and run this again"
    if constants.HF_HUB_OFFLINE:
        cause, remedy = "HF_HUB_OFFLINE is set", "unset that and run this again"
    elif status == 429 or status >= 500:
        cause, remedy = f"it is busy or down, and answers {status}", "run this again later"
    what = f"the {_joined(missing).replace('_', ' ')} of " * some + repo + f"@{revision}" * bool(revision)
    others = own or ", pass a model folder with -d, or try the small built-in model with -d demo"
    return IrisError(f"can't download {what} from the hub ({cause}); {remedy}{others}", "connection")


def _joined(words: Iterable[str]) -> str:
    return " and ".join(", ".join(words).rsplit(", ", 1))
