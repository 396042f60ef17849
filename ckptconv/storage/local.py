"""The local file system. It is read with pread and not mmap, since trainers rewrite files."""

from __future__ import annotations

import errno
import os
import stat
import threading
from functools import lru_cache
from typing import Any

from ckptconv.errors import (
    CkptconvError,
    DamagedError,
    DeniedError,
    DiskError,
    MissingError,
    UnsupportedError,
)
from ckptconv.storage import paths, system
from ckptconv.storage.tree import File, FileVersion, Folder, Store

_MAX_OPEN_FILES = 1024  # files; and never over a quarter of what the process is allowed
_make_relative_cached = lru_cache(maxsize=4096)(paths.make_relative)  # called for every tensor


class _Descriptor:
    """An open file that closes with its last reference, so it may be evicted during a read."""

    number = -1

    def __init__(self, path: str) -> None:
        self.number = system.open_to_read(path)

    # `close` is bound now, since the module may be gone by the time that Python exits.
    def __del__(self, close: Any = os.close) -> None:
        if self.number >= 0:
            close(self.number)


class LocalStore(Store):
    """The local files. With `relative_labels`, labels are relative to the working folder."""

    has_local_paths = True

    def __init__(self, relative_labels: bool = False) -> None:
        super().__init__()
        self._label_root = paths.get_working_folder() if relative_labels else None
        self._descriptors: dict[str, _Descriptor] = {}
        self._first_opened: dict[str, os.stat_result] = {}  # to notice a file that is replaced
        self._lock = threading.Lock()
        allowed = system.get_max_open_files()
        self._max_open = min(_MAX_OPEN_FILES, allowed // 4) if allowed else _MAX_OPEN_FILES

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the recorded versions for a Ray task, which opens the files itself."""
        state = {"opened_versions": self.opened_versions, "_label_root": self._label_root}
        return LocalStore, (), state

    def label(self, path: str) -> str:
        return _make_relative_cached(path, self._label_root) if self._label_root else path

    def entries(self, path: str) -> dict[str, bool]:
        try:
            with os.scandir(f"{path}/") as found:  # on Windows, "C:" alone is not the drive's root
                return {entry.name: _is_folder(entry) for entry in found}
        except (FileNotFoundError, NotADirectoryError):
            return {}  # pruned meanwhile
        except OSError as error:
            if error.errno == errno.EINVAL:  # the path is above a Windows share's root
                return {}
            raise self._unreadable(path, error) from error

    def file_version(self, path: str) -> FileVersion:
        try:
            status = os.stat(path)
        except OSError as error:
            raise self._unreadable(path, error) from error
        if not stat.S_ISREG(status.st_mode):
            raise UnsupportedError(
                f"{self.label(path)} is a pipe or device. Save it as an ordinary file first."
            )
        return _make_file_version(status)

    def get_listed_size(self, path: str) -> int:
        try:
            return os.stat(path).st_size
        except OSError:
            return 0

    def read_into(self, path: str, file_version: FileVersion, offset: int, out: memoryview) -> None:
        try:
            descriptor = self._descriptors.get(path) or self._open(path, file_version)
            done = system.read_at(descriptor.number, offset, out)
            while done < len(out):
                count = system.read_at(descriptor.number, offset + done, out[done:])
                if not count:
                    raise self.changed(path)
                done += count
        except OSError as error:
            raise self._unreadable(path, error) from error

    def release(self, path: str) -> None:
        super().release(path)
        with self._lock:
            self._descriptors.pop(path, None)  # it refers to the version that was recorded
            self._first_opened.pop(path, None)

    def close_files(self) -> None:
        with self._lock:
            self._descriptors.clear()

    def read_snapshot(self, path: str, limit: int) -> bytes:
        size = self.file_version(path).size
        try:
            with open(system.open_to_read(path), "rb") as file:
                return file.read(min(size, limit))
        except OSError as error:
            raise self._unreadable(path, error) from error

    def _open(self, path: str, file_version: FileVersion) -> _Descriptor:
        descriptor = _Descriptor(path)
        status = os.fstat(descriptor.number)
        first = self._first_opened.setdefault(path, status)
        if _make_file_version(status) != file_version or _is_lookalike(status, first):
            raise self.changed(path)
        with self._lock:
            if len(self._descriptors) >= self._max_open:
                self._descriptors.popitem()  # shards are read round-robin, so evict the newest
            self._descriptors[path] = descriptor
        return descriptor

    def _unreadable(self, path: str, error: OSError) -> CkptconvError:
        """Return the CkptconvError for an OSError."""
        label = self.label(path)
        if os.path.islink(path) and not os.path.exists(path):
            return DamagedError(
                f"{label} is a dangling link to {os.readlink(path)}. "
                "Download it again, or copy the folder with its targets (cp -L)."
            )
        if isinstance(error, FileNotFoundError):
            return self.changed(path)
        if isinstance(error, PermissionError):
            return DeniedError(f"{label} cannot be read: {error.strerror}. Check its permissions.")
        return DiskError(f"{label} cannot be read: {error.strerror}. Check the disk or mount.")


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """Return whether an entry is a folder. For a symlink loop, entry.is_dir() would raise."""
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def _make_file_version(status: os.stat_result) -> FileVersion:
    return FileVersion(status.st_size, status.st_mtime_ns)


def _is_lookalike(status: os.stat_result, first: os.stat_result) -> bool:
    """Return whether this is another file than the first, with the same size and mtime.

    Neither field shows that alone: FUSE renumbers inodes, and a new hard link changes the ctime.
    """
    is_alike = _make_file_version(status) == _make_file_version(first)
    return is_alike and status.st_ino != first.st_ino and status.st_ctime_ns != first.st_ctime_ns


def locate_local(given: str) -> File | Folder:
    given = os.path.expanduser(given)
    # Links are kept, since in a Hub cache a file's siblings are beside the link, not the blob.
    path = paths.make_absolute(given)
    try:
        os.lstat(given)
    except PermissionError:
        raise _make_denied_error(given) from None
    except (OSError, ValueError):
        raise MissingError(f"{given or repr(given)} does not exist. Check the path.") from None
    store = LocalStore(relative_labels=not os.path.isabs(given))
    if not os.path.isdir(path):
        return File(store, path)
    if not os.access(path, os.R_OK | os.X_OK):
        raise _make_denied_error(given)
    return Folder(store, path)


def _make_denied_error(given: str) -> DeniedError:
    return DeniedError(f"{given} cannot be read: permission denied. Check its permissions.")
