"""The errors that Iris raises for causes a user can mend."""


class IrisError(Exception):
    """One line that names the cause and the remedy."""


class UsageError(IrisError):
    """A setting that is out of range or contradicts another. The command exits with status 2."""


class FatalError(IrisError):
    """A fault that every later image would meet too, so it ends a batch."""


def first_line(error: BaseException) -> str:
    """A library's error, cut to fit inside one of our messages."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
