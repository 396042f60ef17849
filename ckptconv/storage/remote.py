"""What buckets and the Hub share: small reads are merged, and failed ones tried again."""

from __future__ import annotations

import posixpath
import threading
import time
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

from ckptconv.errors import CkptconvError, IncompleteError, UsageError
from ckptconv.storage.tree import File, Folder, Stamp, Store

Result = TypeVar("Result")

_LEAST_BLOCK, _MOST_BLOCK, _CACHE_BYTES = 4 << 10, 256 << 10, 32 << 20
_PAUSES = (0.2, 1, 3, 10)  # seconds before each further try


class RemoteStore(Store):
    """Its paths are URLs."""

    latency_bound = True

    def __init__(self, url: str) -> None:
        super().__init__()
        self.url = url.rstrip("/")
        self._blocks: OrderedDict[tuple[str, Stamp, int], bytes] = OrderedDict()
        self._cached, self._lock = 0, threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.url,), {"pinned": self.pinned}

    @abstractmethod
    def fetch(self, path: str, stamp: Stamp, start: int, stop: int) -> bytes:
        """One request, for that version of the file only."""

    @abstractmethod
    def lasting(self, path: str, error: Exception) -> CkptconvError | None:
        """The error to give if trying again cannot help."""

    def label(self, path: str) -> str:
        return path

    def locate(self) -> File | Folder:
        if self.entries(self.url):
            return Folder(self, self.url)
        try:
            self.pin(self.url)
        except IncompleteError as error:
            if not isinstance(error.__cause__, FileNotFoundError):
                raise
            raise UsageError(f"{self.url} does not exist. Check the path.") from error
        return File(self, self.url)

    def retrying(self, path: str, request: Callable[[], Result]) -> Result:
        pauses = list(_PAUSES)
        while True:
            try:
                return request()
            except CkptconvError:
                raise
            except Exception as error:  # each client library has exceptions of its own
                if lasting := self.lasting(path, error):
                    raise lasting from error
                if not pauses:
                    raise IncompleteError(
                        f"{path} cannot be reached: {first_line(error)}. Check the network, and try"
                        " again."
                    ) from error
                time.sleep(pauses.pop(0))

    def snapshot(self, path: str, most: int) -> bytes:
        stamp = self.stamp(path)
        return self._exactly(path, stamp, 0, min(most, stamp.size)) if stamp.size else b""

    def read_into(self, path: str, stamp: Stamp, offset: int, out: memoryview) -> None:
        # A block is a small share of its file, so that little is fetched beyond what is wanted.
        size = min(_MOST_BLOCK, max(_LEAST_BLOCK, stamp.size // 256))
        if len(out) >= size:
            out[:] = self._exactly(path, stamp, offset, offset + len(out))
            return
        while len(out):
            start = offset - offset % size
            piece = self._block(path, stamp, start, size)[offset - start :][: len(out)]
            if not piece:
                raise self.changed(path)
            out[: len(piece)] = piece
            offset, out = offset + len(piece), out[len(piece) :]

    def _block(self, path: str, stamp: Stamp, start: int, size: int) -> memoryview:
        key = path, stamp, start
        if (data := self._blocks.get(key)) is None:
            data = self._exactly(path, stamp, start, min(start + size, stamp.size))
            with self._lock:
                self._cached += len(data) - len(self._blocks.pop(key, b""))
                self._blocks[key] = data
                while self._cached > _CACHE_BYTES:
                    self._cached -= len(self._blocks.popitem(last=False)[1])
        return memoryview(data)

    def _exactly(self, path: str, stamp: Stamp, start: int, stop: int) -> bytes:
        def request() -> bytes:
            data = self.fetch(path, stamp, start, stop)
            if len(data) != stop - start:
                raise ConnectionError(f"{len(data):,} bytes came instead of {stop - start:,}")
            return data

        return self.retrying(path, request)


def first_line(error: BaseException) -> str:
    return (str(error).strip().partition("\n")[0][:200] or type(error).__name__).rstrip(".")


def name_of(path: str) -> str:
    return posixpath.basename(path.rstrip("/"))
