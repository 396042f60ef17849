"""One exception for each exit code."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_MOST_NAME_LENGTH = 200
_LOGIN_IN_A_URL = r"(?<=://)[^/\s]*:[^/\s]*@|(?:(?<=http://)|(?<=https://))[^/\s]*@"
_QUERY_IN_A_URL = r"(https?://[^\s?]*)\?\S*"


class Suggestion(NamedTuple):
    """A command line to try, and the sentence that introduces it."""

    purpose: str
    command: str


class CkptconvError(Exception):
    """The base of every error that ckptconv raises on purpose.

    Its text is the problem, and then each suggestion with its command on a line of its own.
    """

    exit_code: int

    def __init__(self, problem: str = "", suggestions: Sequence[Suggestion] = ()) -> None:
        self._problem = problem
        self._suggestions = suggestions
        advice = "\n".join(f"{way.purpose}\n  {way.command}" for way in suggestions)
        super().__init__(f"{problem} {advice}" if advice else problem)


def parts_of(error: CkptconvError) -> tuple[str, Sequence[Suggestion]]:
    """The problem and the suggestions, for a terminal to lay out each in its own way."""
    return error._problem, error._suggestions


class StrictError(CkptconvError):
    """There were warnings, and `strict` allows none."""

    exit_code = 1


class UsageError(CkptconvError):
    """A bad option, a choice that is the caller's to make, or an output that exists."""

    exit_code = 2


class UnsupportedError(CkptconvError):
    """Not a checkpoint, not supported, or past a limit."""

    exit_code = 3


class DamagedError(CkptconvError):
    """A file is not what was saved."""

    exit_code = 4


class IncompleteError(CkptconvError):
    """Files are missing, or changed while being read. Trying again may help."""

    exit_code = 5


class OutputError(CkptconvError):
    """The output could not be written."""

    exit_code = 6


class MissingError(UsageError):
    """There is nothing at a path. A watch waits for it to appear."""


class DeniedError(UsageError):
    """A file or a folder may not be read."""


class DiskError(DamagedError):
    """The system failed to read a file, as it does while a mount is away."""


class UnreachableError(IncompleteError):
    """A server gave no answer, or only errors, through every try."""


# These say nothing of what a checkpoint holds, so it is worth another try even if it is unchanged.
PASSING_ERRORS = (MissingError, DeniedError, DiskError, UnreachableError)


def extended(error: CkptconvError, sentence: str) -> CkptconvError:
    """The same error, with one more sentence about its problem."""
    return type(error)(f"{error._problem} {sentence}", error._suggestions)


def damaged(label: str, cause: str) -> DamagedError:
    return DamagedError(f"{label} is damaged: {cause}. Copy it again, or use another checkpoint.")


def listing(names: Iterable[object], most: int = 6) -> str:
    """A few names for a message, and how many more there are."""
    texts = [str(name)[:_MOST_NAME_LENGTH] for name in names]
    shown = ", ".join(texts[:most])
    if len(texts) <= most:
        return shown
    return f"{shown} and {len(texts) - most:,} more"


def no_effect(flag: str, why: str) -> str:
    """The warning for a flag that can do nothing here."""
    return f"{flag} has no effect, since {why}."


def refuse_warnings(warnings: Sequence[str]) -> None:
    """For --strict, before anything is published."""
    if warnings:
        raise StrictError(
            f"nothing was written, since --strict allows no warning: {' '.join(warnings)}"
        )


def without_secrets(text: str) -> str:
    """Text whose URLs have lost any login, and the query that holds a signature."""
    text = re.sub(_LOGIN_IN_A_URL, "", text)
    if text.startswith(("http://", "https://")) and "?" in text:  # a whole URL may have spaces
        return text.partition("?")[0] + "?..."
    return re.sub(_QUERY_IN_A_URL, r"\1?...", text)
