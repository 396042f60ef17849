"""Making the operating system's calls fail."""

import errno
import os

from ckptconv.storage import system

CALLS = (
    "open close preadv pwrite fsync mkdir rename replace symlink stat scandir listdir posix_fadvise"
)


def intercept(patch, at, action):
    """Runs `action` in place of the I/O call with that number. Returns the count so far."""
    count = [0]

    def wrap(real):
        def call(*args, **kwargs):
            count[0] += 1
            if count[0] == at:
                action()
            return real(*args, **kwargs)

        return call

    for name in filter(lambda name: hasattr(os, name), CALLS.split()):
        patch.setattr(os, name, wrap(getattr(os, name)))
    return count


def refuse(patch, part_of_path, error_number=errno.EACCES):
    """Files and folders with this in their path can't be opened or listed, even by root."""

    def wrap(real):
        def call(path):
            if part_of_path in str(path):
                raise OSError(error_number, os.strerror(error_number), path)
            return real(path)

        return call

    patch.setattr(os, "scandir", wrap(os.scandir))
    patch.setattr(system, "open_to_read", wrap(system.open_to_read))
