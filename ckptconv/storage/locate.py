"""From what the user typed to a file or folder on the right store."""

import os
import re

from ckptconv.errors import UsageError
from ckptconv.storage.destination import Destination
from ckptconv.storage.local import locate_local
from ckptconv.storage.staging import LocalDestination
from ckptconv.storage.tree import File, Folder

PathLike = str | os.PathLike[str]


def is_url(path: PathLike) -> bool:
    return re.match(r"[a-z][a-z0-9+]+://", os.fspath(path)) is not None


def locate(path: PathLike) -> File | Folder:
    if is_url(path):
        from ckptconv.storage.remote import locate_remote

        return locate_remote(os.fspath(path))
    return locate_local(os.fspath(path))


def destination(path: PathLike) -> Destination:
    if is_url(path):
        from ckptconv.storage.remote_staging import RemoteDestination

        return RemoteDestination(os.fspath(path))
    if not os.fspath(path):
        raise UsageError("the destination is an empty string. Name a file or a folder.")
    return LocalDestination(os.fspath(path))
