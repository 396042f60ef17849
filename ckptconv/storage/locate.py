"""From what the user typed to a file or folder on the right store."""

import os
import re

from ckptconv.storage.local import locate_local
from ckptconv.storage.tree import File, Folder

PathLike = str | os.PathLike[str]


def is_url(path: PathLike) -> bool:
    return re.match(r"[a-z][a-z0-9+]+://", os.fspath(path)) is not None


def locate(path: PathLike) -> File | Folder:
    if is_url(path):
        from ckptconv.storage.remote import locate_remote

        return locate_remote(os.fspath(path))
    return locate_local(os.fspath(path))
