"""Paths on this machine. They are kept absolute, and with "/" between their parts everywhere."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager

from ckptconv.errors import UsageError
from ckptconv.storage import system


def absolute(given: str) -> str:
    """An absolute path that keeps its links, unless a ".." makes it depend on where they lead."""
    if ".." in system.with_slashes(given).split("/"):
        return resolved(given)
    with _needing_the_working_folder(given):
        return system.with_slashes(os.path.abspath(given))


def resolved(given: str) -> str:
    """An absolute path with no links in it."""
    with _needing_the_working_folder(given):
        return system.with_slashes(os.path.realpath(given))


def relative(path: str, start: str) -> str:
    """The way to `path` from the folder `start`, or `path` itself if it is on another drive."""
    try:
        return os.path.relpath(path, start)
    except ValueError:
        return os.path.normpath(path)


def working_folder() -> str | None:
    """None if it has been deleted, as when a trainer prunes the checkpoint that a shell is in."""
    try:
        return system.with_slashes(os.getcwd())
    except FileNotFoundError:
        return None


def lineage(path: str) -> Iterator[str]:
    """An absolute path, and then each folder above it."""
    yield path
    while (parent := os.path.dirname(path)) != path:
        yield parent
        path = parent


def is_within(path: str, outer: str) -> bool:
    """Whether `path` is `outer` or lies inside it. Links in either are not followed.

    The test is by identity, since a disk may ignore case, or be mounted in two places.
    """
    return any(_are_one_entry(ancestor, outer) for ancestor in lineage(path))


def _are_one_entry(first: str, second: str) -> bool:
    if os.path.normcase(first) == os.path.normcase(second):
        return True
    try:
        one, other = os.lstat(first), os.lstat(second)
    except OSError:
        return False
    has_identity = one.st_ino != 0  # some network drives give none
    if not has_identity or not os.path.samestat(one, other):
        return False
    # Hard links in two folders are one file, but either can be replaced without the other.
    is_folder = stat.S_ISDIR(one.st_mode)
    return is_folder or _are_one_entry(os.path.dirname(first), os.path.dirname(second))


@contextmanager
def _needing_the_working_folder(given: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise UsageError(
            f"{given} cannot be found, since the working folder has been deleted. "
            "Change to another folder, or give the whole path."
        ) from None
