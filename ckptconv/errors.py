"""One exception for each exit code."""

from collections.abc import Iterable


class CkptconvError(Exception):
    """The base of every error that ckptconv raises on purpose."""

    exit_code: int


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


def damaged(label: str, cause: str) -> DamagedError:
    return DamagedError(f"{label} is damaged: {cause}. Copy it again, or use another checkpoint.")


def listing(names: Iterable[object], most: int = 6) -> str:
    """A few names for a message, and how many more there are."""
    texts = [str(name)[:200] for name in names]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest
