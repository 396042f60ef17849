"""A new local file, written at any offset from any thread."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_WORTH_PREALLOCATING = 8 << 20  # bytes
_PAGE_BYTES = 4096
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class OutputFile:
    """An open file. Each write names its offset, so threads need no lock between them."""

    def __init__(self, descriptor: int, sync: bool) -> None:
        self._descriptor = descriptor
        self._sync = sync

    def write(self, offset: int, data: memoryview) -> None:
        written = 0
        while written < len(data):
            written += os.pwrite(self._descriptor, data[written:], offset + written)
        if self._sync and sys.platform == "linux" and len(data) > _PAGE_BYTES:
            # This starts write-back without waiting for it, so the final sync is short.
            os.posix_fadvise(self._descriptor, offset, len(data), os.POSIX_FADV_DONTNEED)


@contextmanager
def create(path: str, size: int, sync: bool) -> Iterator[OutputFile]:
    """Make a file that will hold `size` bytes. With `sync`, flush it to disk when the block ends.

    An existing file of that name is unlinked, not reused: a worker that was given up for dead may
    still be writing to it.
    """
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
    """Reserve the file's space where that is possible. Only a lack of room is an error.

    os.posix_fallocate won't do: where the file system lacks the call, it writes to every block.
    """
    if sys.platform != "linux":
        return
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    fallocate = getattr(libc, "fallocate64", None)
    if fallocate is None:
        return
    default_mode = 0
    start = ctypes.c_int64(0)
    if fallocate(descriptor, default_mode, start, ctypes.c_int64(size)) == 0:
        return
    error_number = ctypes.get_errno()
    if error_number in _NO_ROOM:
        raise OSError(error_number, os.strerror(error_number))
