"""Reading s3://, gs:// and any other URL that fsspec knows."""

from __future__ import annotations

from typing import Any

from ckptconv import extras
from ckptconv.errors import CkptconvError, UsageError
from ckptconv.storage.remote import RemoteStore, first_line, name_of
from ckptconv.storage.tree import Stamp

# What file systems call a file's version. The first that has a value is used.
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "created")


class BucketStore(RemoteStore):
    """An fsspec file system, with its usual credentials and endpoints."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        fsspec = extras.require("fsspec", "s3", url)
        try:
            self.fs, _ = fsspec.core.url_to_fs(self.url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            protocol = url.partition(":")[0]
            raise UsageError(
                f"{url}: fsspec cannot open {protocol}:// ({first_line(error)})."
            ) from error
        self._listed_sizes: dict[str, int] = {}
        # Open files that no thread is reading now, by path and version.
        self._idle_files: dict[tuple[str, Stamp], list[Any]] = {}

    def entries(self, path: str) -> dict[str, bool]:
        if "://" not in path:  # the way up from a bucket has left the file system
            return {}
        own_key = self.fs._strip_protocol(path).rstrip("/")
        found = {}
        for entry in self.retrying(path, lambda: self._list(path)):
            name = name_of(entry["name"])
            is_path_itself = entry["name"].rstrip("/") == own_key
            if is_path_itself or name in ("", ".", ".."):
                continue
            found[name] = entry["type"] == "directory"
            self._listed_sizes[f"{path}/{name}"] = entry.get("size") or 0
        return found

    def _list(self, path: str) -> list[dict[str, Any]]:
        """Ask for fsspec's description of each entry in a folder. A missing folder has none."""
        try:
            return list(self.fs.ls(path, detail=True))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except PermissionError:
            if path == self.url:
                raise
            return []  # a neighbour that isn't ours to read

    def listed_size(self, path: str) -> int:
        """A file's size, without a request if its folder has been listed."""
        if path in self._listed_sizes:
            return self._listed_sizes[path]
        return super().listed_size(path)

    def stamp(self, path: str) -> Stamp:
        info = self.retrying(path, lambda: self.fs.info(path))
        return _stamp_of(info)

    def fetch(self, path: str, stamp: Stamp, start: int, stop: int) -> bytes:
        """Read a range of bytes through an open file, which sends its ETag with every request.

        An open file serves one thread at a time, so each is borrowed and then put back.
        """
        idle_files = self._idle_files.setdefault((path, stamp), [])
        try:
            file = idle_files.pop()
        except IndexError:
            file = self.fs.open(path, "rb", cache_type="none")
            if _is_remote(file) and _stamp_of(file.details) != stamp:
                raise self.changed(path) from None
        if not _is_remote(file):  # it may be shared between threads
            with self._lock:
                return bytes(self.fs.cat_file(path, start, stop))
        file.seek(start)
        data: bytes = file.read(stop - start)
        idle_files.append(file)
        return data

    def permanent_error(self, path: str, error: Exception) -> CkptconvError | None:
        # The clients' own classes are known by name, since the clients may not be installed.
        error_class = type(error).__name__
        if isinstance(error, FileNotFoundError) or error_class == "FileExpired":
            return self.changed(path)
        is_denied = isinstance(error, PermissionError) or "Credential" in error_class
        if is_denied or error_class == "ParamValidationError":
            return UsageError(
                f"{path}: {first_line(error)}. Check the URL, the credentials and their"
                " permissions."
            )
        return None


def _is_remote(file: Any) -> bool:
    """Whether a file that fsspec opened is read by requests, as a memory:// one is not."""
    return hasattr(file, "details")


def _stamp_of(info: dict[str, Any]) -> Stamp:
    """The size and version in fsspec's description of a file."""
    size = info.get("size") or 0
    for key in _VERSION_KEYS:
        if info.get(key):
            return Stamp(size, version=info[key])
    return Stamp(size, version=None)
