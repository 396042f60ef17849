"""The calls that publishing an output needs from the operating system, and `os` doesn't offer."""

from __future__ import annotations

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# Linux's constants for renameat2(2).
_AT_FDCWD = -100  # a relative path starts from the working folder
_RENAME_EXCHANGE = 2

# The ways in which a system or a file system says that it lacks a call.
_NOT_OFFERED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM)

_MOUNT_POINT_FIELD = 4  # in a line of /proc/self/mountinfo

_LOCK_TRIES = 1000
_SECONDS_BETWEEN_TRIES = 0.01


def exchange(first: str, second: str) -> bool:
    """Swap two paths in one step. Returns False where the system or the file system cannot."""
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    renameat2 = getattr(libc, "renameat2", None)
    if renameat2 is None:
        return False
    status = renameat2(
        _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE
    )
    if status == 0:
        return True
    error_number = ctypes.get_errno()
    if error_number in _NOT_OFFERED:
        return False
    raise OSError(error_number, os.strerror(error_number))


def is_mount_point(path: str) -> bool:
    """Whether something is mounted at `path`.

    Linux's own list is asked first, because os.path.ismount misses a bind mount from the same
    disk, which is what `docker -v` makes.
    """
    # The list writes backslashes and spaces in octal.
    escaped = os.fsencode(path).replace(b"\\", b"\\134").replace(b" ", b"\\040")
    try:
        with open("/proc/self/mountinfo", "rb") as mounts:
            return any(line.split(b" ")[_MOUNT_POINT_FIELD] == escaped for line in mounts)
    except OSError:
        return os.path.ismount(path)


def sync_folder(folder: str) -> None:
    """Flush the folder's list of names to disk, where the file system can."""
    with _opened(folder) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _NOT_OFFERED:
                raise


@contextmanager
def exclusive(folder: str) -> Iterator[None]:
    """Lock a folder against other publications. Where no lock can be had, go on without."""
    with _opened(folder) as descriptor:
        _try_to_lock(descriptor)
        try:
            yield
        finally:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)


def _try_to_lock(descriptor: int) -> None:
    """Wait about ten seconds for the lock, and then go on without it.

    A publication takes only a moment, so a lock that lasts is another program's, such as a
    flock(1) around this one.
    """
    for _ in range(_LOCK_TRIES):
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            time.sleep(_SECONDS_BETWEEN_TRIES)
        except OSError:
            return  # this file system has no locks


@contextmanager
def _opened(folder: str) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
