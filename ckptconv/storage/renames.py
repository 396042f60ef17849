"""What publishing needs from the operating system, and `os` doesn't offer."""

from __future__ import annotations

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_NOT_OFFERED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM)


def exchange(first: str, second: str) -> bool:
    """Swap two paths in one step. False where the system or the file system cannot."""
    import ctypes

    call = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if call is None:
        return False
    if call(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0:
        return True
    if (number := ctypes.get_errno()) in _NOT_OFFERED:
        return False
    raise OSError(number, os.strerror(number))


def is_mount_point(path: str) -> bool:
    """os.path.ismount misses a bind mount from the same disk, which is what `docker -v` makes."""
    escaped = os.fsencode(path).replace(b"\\", b"\\134").replace(b" ", b"\\040")
    with suppress(OSError), open("/proc/self/mountinfo", "rb") as mounts:
        return any(line.split(b" ")[4] == escaped for line in mounts)
    return os.path.ismount(path)


@contextmanager
def _opened(folder: str) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync_folder(folder: str) -> None:
    with _opened(folder) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _NOT_OFFERED:
                raise


@contextmanager
def exclusive(folder: str) -> Iterator[None]:
    """One publication at a time in a folder, where the file system has locks.

    Ours take a moment, so a lock that lasts is another program's, such as flock(1) around us.
    """
    with _opened(folder) as descriptor:
        for _ in range(1000):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.01)
                continue
            except OSError:
                pass
            break
        try:
            yield
        finally:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
