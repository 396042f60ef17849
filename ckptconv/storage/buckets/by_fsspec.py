"""gs://, az:// and any other URL that fsspec knows.

fsspec can only write a file from its start to its end. So each file is written to the local disk,
uploaded under a hidden name, and copied into place by the server.
"""

from __future__ import annotations

import os
import posixpath
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from ckptconv import extras
from ckptconv.errors import CkptconvError, DeniedError, OutputError, UsageError
from ckptconv.storage import output_file, work_folders
from ckptconv.storage.buckets.store import BucketStore, Upload
from ckptconv.storage.destination import Placeholder, Writer
from ckptconv.storage.remote import summarize_error
from ckptconv.storage.tree import FileVersion

_MIN_PART_BYTES = 16 << 20
_MAX_PARTS = 9000
# The keys under which file systems give a file's version. The first with a value is used.
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "created")


class FsspecStore(BucketStore):
    """An fsspec file system, with its default credentials and endpoints."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        fsspec = extras.require("fsspec", "s3", self.label(url))
        try:
            self.fs, _ = fsspec.core.url_to_fs(self.url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            protocol = url.partition(":")[0]
            raise UsageError(
                f"{self.label(url)}: fsspec cannot open {protocol}:// ({summarize_error(error)})."
            ) from error
        self._listed_sizes: dict[str, int] = {}
        # Open files that no thread is reading now, by path and version.
        self._idle_files: dict[tuple[str, FileVersion], list[Any]] = {}

    def entries(self, path: str) -> dict[str, bool]:
        if "://" not in path:  # the path is above the bucket
            return {}
        own_key = self.fs._strip_protocol(path).rstrip("/")
        found = {}
        for entry in self.call_with_retries(path, lambda: self._list(path)):
            key = entry["name"].rstrip("/")
            name = posixpath.basename(key)
            if key == own_key or name in ("", ".", ".."):
                continue
            found[name] = entry["type"] == "directory"
            self._listed_sizes[f"{path}/{name}"] = entry.get("size") or 0
        return found

    def _list(self, path: str) -> list[dict[str, Any]]:
        """Return fsspec's description of each entry in a folder. A missing folder has none."""
        try:
            return list(self.fs.ls(path, detail=True))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def get_listed_size(self, path: str) -> int:
        """Return a file's size, without a request if its folder has been listed."""
        if path in self._listed_sizes:
            return self._listed_sizes[path]
        return super().get_listed_size(path)

    def list_recursively(self, path: str) -> dict[str, FileVersion]:
        found = self.call_with_retries(path, lambda: self.fs.find(path, detail=True))
        return {key: _make_file_version(info) for key, info in found.items()}

    def file_version(self, path: str) -> FileVersion:
        info = self.call_with_retries(path, lambda: self.fs.info(path))
        return _make_file_version(info)

    def fetch(self, path: str, file_version: FileVersion, start: int, stop: int) -> list[bytes]:
        """Read a range of bytes through an open file, which sends its ETag with every request.

        An open file serves one thread at a time, so each is borrowed and then put back.
        """
        idle_files = self._idle_files.setdefault((path, file_version), [])
        try:
            file = idle_files.pop()
        except IndexError:
            file = self.fs.open(path, "rb", cache_type="none")
            if _is_remote(file) and _make_file_version(file.details) != file_version:
                raise self.changed(path) from None
        if not _is_remote(file):  # it may be shared between threads
            with self._lock:
                return [self.fs.cat_file(path, start, stop)]
        file.seek(start)
        data: bytes = file.read(stop - start)
        idle_files.append(file)
        return [data]

    def make_permanent_error(self, path: str, error: Exception) -> CkptconvError | None:
        # The clients' exceptions are matched by name, since the clients may not be installed.
        error_class = type(error).__name__
        if isinstance(error, FileNotFoundError) or error_class == "FileExpired":
            return self.changed(path)
        is_denied = isinstance(error, PermissionError) or "Credential" in error_class
        if is_denied or error_class in ("ParamValidationError", "ProfileNotFound"):
            return DeniedError(
                f"{self.label(path)}: {summarize_error(error)}. Check the URL, the credentials and "
                "their permissions."
            )
        return None

    def begin_upload(self, url: str) -> Upload:
        folder, name = posixpath.split(url)
        return _HiddenUpload(self, url, f"{folder}/.{name}.ckptconv-{os.urandom(4).hex()}")

    def list_abandoned_uploads(self, prefix: str, urls: Collection[str]) -> list[Upload]:
        uploads: list[Upload] = []
        for folder in set(map(posixpath.dirname, urls)):
            for name in self.entries(folder):
                hidden = work_folders.NAME_PATTERN.fullmatch(name)
                if hidden and (url := f"{folder}/{hidden['output']}") in urls:
                    uploads.append(_HiddenUpload(self, url, f"{folder}/{name}"))
        return uploads

    def put_empty(self, url: str) -> None:
        self.send_write_request(url, lambda: self.fs.pipe_file(url, b""))

    def delete(self, url: str) -> None:
        self.send_write_request(url, lambda: self.delete_once(url), "deleted")

    def delete_once(self, url: str) -> None:
        with suppress(FileNotFoundError):
            self.fs.rm_file(url)

    def check_free_space(self, size: int) -> None:
        folder = tempfile.gettempdir()
        if size > shutil.disk_usage(folder).free:
            raise OutputError(
                f"{self.label(self.url)}: a file of {size:,} bytes doesn't fit in {folder}, where "
                "it is made. Set TMPDIR, or pass a smaller --max-shard-size."
            )


@dataclass
class _HiddenUpload(Upload):
    """An upload that waits at `hidden_url`, in the same folder as `url`."""

    store: FsspecStore
    url: str
    hidden_url: str

    @contextmanager
    def writer(self, size: int, placeholders: Iterable[Placeholder]) -> Iterator[Writer]:
        with tempfile.TemporaryDirectory(prefix="ckptconv-") as folder:
            path = os.path.join(folder, "file")
            with output_file.create(path, size, sync=False) as file:
                yield file
            self.store.send_write_request(self.url, lambda: self._send(path, size))

    def _send(self, path: str, size: int) -> None:
        part_bytes = max(_MIN_PART_BYTES, size // _MAX_PARTS)
        remote = self.store.fs.open(self.hidden_url, "wb", block_size=part_bytes, autocommit=False)
        try:
            with open(path, "rb") as local:
                shutil.copyfileobj(local, remote, part_bytes)
            remote.close()
            remote.commit()
        except BaseException:
            with suppress(Exception):
                remote.discard()  # aborts a multipart upload, whose parts would cost money
                remote.closed = True
            raise

    def finish(self) -> None:
        store = self.store
        store.send_write_request(self.url, lambda: store.fs.cp_file(self.hidden_url, self.url))

    def clean_up(self) -> str | None:
        try:
            self.store.delete_once(self.hidden_url)
        except Exception:  # each client library has its own exceptions
            return self.store.label(self.hidden_url)
        return None


def _is_remote(file: Any) -> bool:
    """Return whether a file that fsspec opened is read by requests. A memory:// file is not."""
    return hasattr(file, "details")


def _make_file_version(info: dict[str, Any]) -> FileVersion:
    """Return the size and version from fsspec's description of a file."""
    versions = filter(None, map(info.get, _VERSION_KEYS))
    return FileVersion(info.get("size") or 0, next(versions, None))
