"""A new local file, written at any offset from any thread."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_WORTH_PREALLOCATING = 8 << 20


class OutputFile:
    def __init__(self, descriptor: int, sync: bool) -> None:
        self._descriptor, self._sync = descriptor, sync

    def write(self, offset: int, data: memoryview) -> None:
        done = 0
        while done < len(data):
            done += os.pwrite(self._descriptor, data[done:], offset + done)
        if self._sync and sys.platform == "linux" and len(data) > 4096:
            # This starts write-back without waiting for it, so the final sync is short.
            os.posix_fadvise(self._descriptor, offset, len(data), os.POSIX_FADV_DONTNEED)


@contextmanager
def create(path: str, size: int, sync: bool) -> Iterator[OutputFile]:
    """A file of that name is unlinked, not reused: a worker given up for dead may still hold it."""
    if os.path.lexists(path):
        os.remove(path)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        if size >= _WORTH_PREALLOCATING:
            _preallocate(descriptor, size)
        yield OutputFile(descriptor, sync)
        if sync:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _preallocate(descriptor: int, size: int) -> None:
    """Not os.posix_fallocate, which writes to every block where the file system lacks the call."""
    if sys.platform == "linux":
        import ctypes

        call = getattr(ctypes.CDLL(None, use_errno=True), "fallocate64", None)
        failed = call and call(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))
        if failed and (number := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(number, os.strerror(number))
