"""Finding a DeepSpeed tag folder, which is one save, such as global_step100."""

from __future__ import annotations

from functools import partial

from ckptconv.core.model import Opener
from ckptconv.frameworks.deepspeed import files
from ckptconv.frameworks.deepspeed.tag import read
from ckptconv.storage.tree import File, Folder

_FILE_NAMES = (files.MODEL, files.OPTIMIZER, files.EXPERT, files.LAYER)


def find(location: File | Folder) -> Opener | None:
    """Return an opener if `location` is a tag folder, or one of DeepSpeed's files in one."""
    names = [location.name] if isinstance(location, File) else location.files
    if not any(pattern.fullmatch(name) for name in names for pattern in _FILE_NAMES):
        return None

    folder = location if isinstance(location, Folder) else location.parent
    return partial(read, folder)
