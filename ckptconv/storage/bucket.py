"""s3://, gs:// and any other URL that fsspec knows, with its usual credentials and endpoints."""

from __future__ import annotations

from typing import Any

from ckptconv import extras
from ckptconv.errors import CkptconvError, UsageError
from ckptconv.storage.remote import RemoteStore, first_line, name_of
from ckptconv.storage.tree import Stamp

_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "created")


class BucketStore(RemoteStore):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        fsspec, protocol = extras.require("fsspec", "s3", url), url.partition(":")[0]
        try:
            self.fs = fsspec.core.url_to_fs(self.url, use_listings_cache=False)[0]
        except (ImportError, ValueError) as error:
            raise UsageError(
                f"{url}: fsspec cannot open {protocol}:// ({first_line(error)})."
            ) from error
        self._sizes: dict[str, int] = {}
        self._idle: dict[tuple[str, Stamp], list[Any]] = {}

    def entries(self, path: str) -> dict[str, bool]:
        def listed() -> list[dict[str, Any]]:
            try:
                return list(self.fs.ls(path, detail=True))
            except (FileNotFoundError, NotADirectoryError):
                return []
            except PermissionError:
                if path == self.url:
                    raise
                return []  # a neighbour that isn't ours to read

        found, own = {}, self.fs._strip_protocol(path).rstrip("/")
        for entry in self.retrying(path, listed) if "://" in path else ():
            name = name_of(entry["name"])
            if entry["name"].rstrip("/") != own and name not in ("", ".", ".."):
                found[name] = entry["type"] == "directory"
                self._sizes[f"{path}/{name}"] = entry.get("size") or 0
        return found

    def listed_size(self, path: str) -> int:
        return self._sizes[path] if path in self._sizes else super().listed_size(path)

    def stamp(self, path: str) -> Stamp:
        return _stamp_of(self.retrying(path, lambda: self.fs.info(path)))

    def fetch(self, path: str, stamp: Stamp, start: int, stop: int) -> bytes:
        """An open file sends its ETag with every request, and serves one thread at a time."""
        idle = self._idle.setdefault((path, stamp), [])
        try:
            file = idle.pop()
        except IndexError:
            file = self.fs.open(path, "rb", cache_type="none")
            if hasattr(file, "details") and _stamp_of(file.details) != stamp:
                raise self.changed(path) from None
        if not hasattr(file, "details"):  # not a remote file, and perhaps shared between threads
            with self._lock:
                return bytes(self.fs.cat_file(path, start, stop))
        file.seek(start)
        data: bytes = file.read(stop - start)
        idle.append(file)
        return data

    def lasting(self, path: str, error: Exception) -> CkptconvError | None:
        kind = type(error).__name__
        if isinstance(error, FileNotFoundError) or kind == "FileExpired":
            return self.changed(path)
        if (
            isinstance(error, PermissionError)
            or "Credential" in kind
            or kind == "ParamValidationError"
        ):
            return UsageError(
                f"{path}: {first_line(error)}. Check the URL, the credentials and their"
                " permissions."
            )
        return None


def _stamp_of(info: dict[str, Any]) -> Stamp:
    return Stamp(
        info.get("size") or 0, next((info[key] for key in _VERSION_KEYS if info.get(key)), None)
    )
