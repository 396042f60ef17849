"""What an earlier training leaves in a checkpoint's folder, since `algo.save` deletes nothing.

The files at the top are always those of the last save, and they say what belongs to it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ckptconv.frameworks.rllib.files import CHECKPOINT_JSON
from ckptconv.frameworks.rllib.versions import read_record
from ckptconv.storage.tree import Folder

_OLD_API_FOLDERS = ("policies",)
_NEW_API_FOLDERS = ("learner_group", "env_runner", "eval_env_runner")
_OLD_API_VERSIONS = ("1.0", "1.1")  # 1.2 has the weights in the forms of both APIs


def read_root_record(root: Folder | None) -> dict[str, Any]:
    """Return a checkpoint's rllib_checkpoint.json, or {} if it is absent or unreadable."""
    return read_record(root.first(CHECKPOINT_JSON) if root else None)


def find_unlisted(on_disk: Mapping[str, Folder], listed: Collection[str]) -> list[Folder]:
    """Return the policies' folders that a checkpoint doesn't list, if it lists any on disk."""
    if on_disk.keys().isdisjoint(listed):
        return []
    return [folder for name, folder in on_disk.items() if name not in listed]


def list_other_api_folders(root: Folder) -> list[Folder]:
    """Return the folders of the API that the last save didn't use, if those of both are there."""
    old = [root.folders[name] for name in _OLD_API_FOLDERS if name in root.folders]
    new = [root.folders[name] for name in _NEW_API_FOLDERS if name in root.folders]
    version = str(read_root_record(root).get("checkpoint_version")) if old and new else ""
    if version in _OLD_API_VERSIONS:
        return new
    return old if version.startswith("2.") else []


def is_saved_over(root: Folder) -> bool:
    """Return whether the old API has saved over a checkpoint of the new one."""
    return any(folder.name in _NEW_API_FOLDERS for folder in list_other_api_folders(root))
