"""Where an output goes. It is staged first, so that it appears whole or not at all."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from ckptconv.errors import OutputError

ONE_FILE = ""  # the name under which an output that is a single file is planned and listed

# Says of a file's name whether a loader starts from that file. Where files must be moved one by
# one, these are the first to go and the last to come, so that no loader finds half an output.
IsEntryPoint = Callable[[str], bool]


@dataclass(frozen=True)
class Rules:
    """How an output takes the place of what is there."""

    force: bool = False
    sync: bool = True
    # Write among what the folder holds, and replace only the files whose names match this.
    replaces_only: re.Pattern[str] | None = None


class Stage(ABC):
    """Hands out local paths to write to. It can be sent to another machine."""

    sync: bool

    @abstractmethod
    def file(self, name: str) -> AbstractContextManager[str]:
        """The path to write `name` at. It counts as written if the block ends without an error."""


class Destination(ABC):
    """A folder or one file, on a disk or in a bucket, which may or may not exist."""

    label: str
    path: str  # absolute, or a URL

    @abstractmethod
    def existing(self) -> list[str]:
        """The files that are there now, by relative name."""

    @abstractmethod
    def contains(self, path: str) -> bool:
        """Whether `path` is this destination or lies inside it."""

    @abstractmethod
    def lies_inside(self, path: str) -> bool:
        """Whether this destination is the folder `path` or lies inside it."""

    @abstractmethod
    def check_room(self, sizes: Mapping[str, int]) -> None:
        """Raise unless there is room for files of these sizes."""

    @abstractmethod
    def staged(
        self, names: list[str], rules: Rules, check_again: Callable[[], None] = lambda: None
    ) -> AbstractContextManager[Stage]:
        """Publish `names` if the block ends without an error, and clean up either way.

        `check_again` is called just before, to raise if what is there by then must not be replaced.
        """

    @abstractmethod
    def remove(self) -> None:
        """Delete whatever is there."""

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other watchers out of this folder, where there are locks to do it with."""
        yield

    @contextmanager
    def reporting_failure(self) -> Iterator[None]:
        """Turn an error of the operating system into one of ours that names the destination."""
        try:
            yield
        except OSError as error:
            raise OutputError(
                f"{self.label} could not be written: {error.strerror or error}. "
                "Check the free space and the permissions there, and try again."
            ) from error
