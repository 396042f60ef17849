"""Where an output goes. It is staged first, so that it appears complete or not at all."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from ckptconv.errors import OutputError
from ckptconv.warning_kinds import WarningText

ONE_FILE = ""  # the name under which an output that is a single file is planned and listed

# Takes a file's name, and returns whether a loader starts from that file. Where files must be moved
# one by one, these are removed first and added last, so that no loader finds a partial output.
IsEntryPoint = Callable[[str], bool]


@dataclass(frozen=True)
class ReplaceOptions:
    """How an output replaces what is already at the destination."""

    force: bool = False
    sync: bool = True
    # Keep the folder's other files, and replace only those whose names match this.
    replaces_only: re.Pattern[str] | None = None


@dataclass(frozen=True)
class Placeholder:
    """A few bytes of a file, such as a checksum, that are known only once others are written."""

    offset: int
    size: int


class Writer(ABC):
    """A writer of one file. It gets each byte once, roughly in order, from any thread."""

    @abstractmethod
    def write(self, offset: int, data: memoryview) -> None: ...

    @abstractmethod
    def fill_in(self, offset: int, data: bytes) -> None:
        """Set a placeholder's bytes. They override any earlier or later `write` there."""


class StagingArea(ABC):
    """Where an output's files wait until all are written. It can be sent to another machine."""

    @abstractmethod
    def writer(
        self, name: str, size: int, placeholders: Iterable[Placeholder]
    ) -> AbstractContextManager[Writer]:
        """Open the file `name`. It counts as written if the block ends without an error."""

    def choose_stream_count(self, size: int) -> int:
        """Return how many threads should upload a file of this size at once: 0 for a disk."""
        return 0

    def receipt(self, name: str) -> object:
        """Return what a copy of this stage must send the original about a file that it wrote."""
        return None

    def accept_receipt(self, name: str, receipt: object) -> None:  # noqa: B027 (a disk needs no receipts)
        """Record a file as written by a copy of this stage."""


class Destination(ABC):
    """A folder or one file, on a disk or in a bucket, which may or may not exist."""

    label: str
    path: str  # absolute, or a URL
    warnings: Sequence[WarningText] = ()  # about what publishing could not clean up

    @abstractmethod
    def list_existing(self) -> list[str]:
        """Return the relative names of the files that are there now."""

    @abstractmethod
    def contains(self, path: str) -> bool:
        """Return whether `path` is this destination or is inside it."""

    @abstractmethod
    def is_inside(self, path: str) -> bool:
        """Return whether this destination is the folder `path` or is inside it."""

    @abstractmethod
    def check_free_space(self, sizes: Mapping[str, int]) -> None:
        """Raise unless there is room for files of these sizes."""

    @abstractmethod
    def staged(
        self, names: list[str], options: ReplaceOptions, check_again: Callable[[], None]
    ) -> AbstractContextManager[StagingArea]:
        """Publish `names` if the block ends without an error, and clean up either way.

        `check_again` is called just before publishing, to raise if what is there by then must not
        be replaced.
        """

    @abstractmethod
    def remove(self) -> None:
        """Delete whatever is there."""

    def expect_one_file(self, options: ReplaceOptions) -> None:  # noqa: B027 (it matters only to a bucket)
        """Record that the output is one file, so that writing needs no permission to list."""

    def is_partly_published(self) -> bool:
        """Return whether a run that was killed while publishing left a partial output here."""
        return False

    def link_target(self) -> str | None:
        """Return the link's target, if the path that the user gave is a link."""
        return None

    def link_to(self, sibling: str) -> bool:
        """Make this a link to a name in the same folder. Return False if links are unsupported."""
        return False

    @contextmanager
    def lock_for_watch(self) -> Iterator[None]:
        """Lock this folder against other watchers, where locks are supported."""
        yield

    @contextmanager
    def report_os_errors(self) -> Iterator[None]:
        """Turn an OSError in the block into an OutputError that names the destination."""
        try:
            yield
        except OSError as error:
            raise OutputError(
                f"{self.label} could not be written: {error.strerror or error}. "
                "Check the free space and the permissions there, and try again."
            ) from error
