"""Files and folders to read, on any store."""

from __future__ import annotations

import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from ckptconv.errors import DamagedError, IncompleteError
from ckptconv.storage.checksums import Ledger
from ckptconv.storage.sources import Source

_LITTER = re.compile(r"\._.*|\.DS_Store|__MACOSX|\.git|\..*\.ckptconv-\w+", re.DOTALL)


class Stamp(NamedTuple):
    """One version of a file."""

    size: int
    version: object


class Store(ABC):
    """A file system, for the length of one job. It remembers which version of each file it read."""

    latency_bound = False

    def __init__(self) -> None:
        self.pinned: dict[str, Stamp] = {}

    @abstractmethod
    def entries(self, path: str) -> dict[str, bool]:
        """The names in a folder, and whether each is a folder itself."""

    @abstractmethod
    def stamp(self, path: str) -> Stamp:
        """The file's version now."""

    @abstractmethod
    def read_into(self, path: str, stamp: Stamp, offset: int, out: memoryview) -> None: ...

    @abstractmethod
    def snapshot(self, path: str, most: int) -> bytes:
        """The first bytes of a file that a trainer may still be appending to."""

    @abstractmethod
    def label(self, path: str) -> str: ...

    def listed_size(self, path: str) -> int:
        return self.stamp(path).size

    def pin(self, path: str) -> Stamp:
        return self.pinned.get(path) or self.pinned.setdefault(path, self.stamp(path))

    def check_unchanged(self) -> None:
        for path, stamp in list(self.pinned.items()):
            if self.stamp(path) != stamp:
                raise self.changed(path)

    def changed(self, path: str) -> IncompleteError:
        return IncompleteError(
            f"{self.label(path)} changed or was deleted while it was being read. "
            "Try again when the trainer has finished saving."
        )


class File(Source):
    __slots__ = ("path", "store")

    def __init__(self, store: Store, path: str) -> None:
        self.store, self.path = store, path

    @property
    def size(self) -> int:  # type: ignore[override]
        return self.store.pin(self.path).size

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def label(self) -> str:
        return self.store.label(self.path)

    @property
    def parent(self) -> Folder:
        return Folder(self.store, posixpath.dirname(self.path))

    def read_into(self, offset: int, out: memoryview, ledger: Ledger | None) -> None:
        self.store.read_into(self.path, self.store.pin(self.path), offset, out)
        if ledger:
            ledger.unchecked.add(self.label)


class Folder:
    """A folder as it was when first listed."""

    def __init__(self, store: Store, path: str) -> None:
        self.store, self.path = store, path
        self.name = posixpath.basename(path)

    @property
    def label(self) -> str:
        return self.store.label(self.path)

    @cached_property
    def parent(self) -> Folder:
        return Folder(self.store, posixpath.dirname(self.path) or self.path)

    @cached_property
    def _entries(self) -> list[tuple[str, bool]]:
        found = self.store.entries(self.path)
        names = sorted((name for name in found if not _LITTER.fullmatch(name)), key=natural_order)
        return [(name, found[name]) for name in names]

    @cached_property
    def files(self) -> dict[str, File]:
        names = (name for name, is_folder in self._entries if not is_folder)
        return {name: File(self.store, posixpath.join(self.path, name)) for name in names}

    @cached_property
    def folders(self) -> dict[str, Folder]:
        names = (name for name, is_folder in self._entries if is_folder)
        return {name: Folder(self.store, posixpath.join(self.path, name)) for name in names}

    def first(self, *names: str) -> File | None:
        return next((self.files[name] for name in names if name in self.files), None)

    def matching(self, pattern: str | re.Pattern[str]) -> Iterator[tuple[re.Match[str], File]]:
        compiled = re.compile(pattern)
        for name, file in self.files.items():
            if match := compiled.fullmatch(name):
                yield match, file

    def below(self, *names: str) -> Folder | None:
        folder: Folder | None = self
        for name in names:
            folder = folder.folders.get(name) if folder else None
        return folder

    def named_by(self, index: Source, relative: object) -> File | None:
        """The file that `index` refers to. Going by listings, it cannot be outside this folder."""
        if not isinstance(relative, str) or relative.startswith("/") or ".." in relative.split("/"):
            raise DamagedError(
                f"{index.label} names {str(relative)[:200]!r}, which is not inside its folder. "
                "Get the checkpoint again from a source you trust."
            )
        *folders, name = posixpath.normpath(relative).split("/")
        folder = self.below(*folders)
        return folder.files.get(name) if folder else None

    def ancestors(self, most: int) -> Iterator[Folder]:
        folder = self
        for _ in range(most):
            if folder.parent.path == folder.path:
                return
            folder = folder.parent
            yield folder

    def without_folders(self) -> Folder:
        folder = Folder(self.store, self.path)
        folder.files, folder.folders = self.files, {}
        return folder

    def walk(self, depth: int = 8) -> Iterator[File]:
        yield from self.files.values()
        for folder in self.folders.values() if depth else ():
            yield from folder.walk(depth - 1)


def natural_order(name: str) -> list[tuple[int, str]]:
    """A sort key that puts checkpoint_20 before checkpoint_100."""
    parts = re.split(r"([0-9]{1,18})", name)
    return [(int(part) if index % 2 else -1, part) for index, part in enumerate(parts)]
