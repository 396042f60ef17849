"""Reading a folder that `extract-policy` wrote, for one policy or for several."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ckptconv.core.model import Checkpoint, Model, Opener, PolicyFolder, accept_unused_base
from ckptconv.core.policy_files import EXAMPLES, MANIFEST, MULTI_AGENT, RUNTIME, WEIGHTS
from ckptconv.errors import IncompleteError, make_damaged_error
from ckptconv.formats.text import read_json
from ckptconv.hf import files as hf_files
from ckptconv.readers.state_dict_file import read_state_dict
from ckptconv.storage.tree import File, Folder

FORMAT = "policy"
# Two of three files suffice. One alone may be another tool's, and a partial copy may lack one.
_IDENTIFYING_NAMES = ({MANIFEST, RUNTIME}, {MANIFEST, EXAMPLES}, {RUNTIME, EXAMPLES})


def find(location: File | Folder) -> Opener | None:
    if isinstance(location, File):
        return find(location.parent) if location.name in (MANIFEST, RUNTIME, MULTI_AGENT) else None
    names = location.files.keys()
    if hf_files.CONFIG in names:
        return None
    if names >= {MULTI_AGENT, RUNTIME}:
        return partial(_read_multi_agent, location)
    if any(names >= pair for pair in _IDENTIFYING_NAMES):
        return lambda: Checkpoint(FORMAT, {"model": lambda base: _load_model(location)})
    return None


def _read_multi_agent(folder: Folder) -> Checkpoint:
    file = folder.files[MULTI_AGENT]
    sub_folders = read_json(file).get("policies")
    if not isinstance(sub_folders, dict) or set(map(type, sub_folders.values())) != {str}:
        raise make_damaged_error(file.label, "it doesn't give each policy's folder")
    loaders = {name: partial(_load_agent, folder, inner) for name, inner in sub_folders.items()}
    return Checkpoint(FORMAT, accept_unused_base(loaders))


def _load_agent(parent: Folder, name: str) -> Model:
    if name not in parent.folders:
        raise _make_missing_error(parent, f"the folder {name}")
    return _load_model(parent.folders[name], has_parent=True)


def _load_model(folder: Folder, has_parent: bool = False) -> Model:
    """Load the weights. policy.json is read later, so that they are usable if it is damaged."""
    if WEIGHTS not in folder.files:
        raise _make_missing_error(folder, WEIGHTS)
    model = read_state_dict(folder.files[WEIGHTS])
    return replace(model, label=folder.label, policy_folder=PolicyFolder(folder, has_parent))


def _make_missing_error(folder: Folder, what: str) -> IncompleteError:
    return IncompleteError(f"{folder.label} lacks {what}. Copy the whole folder again.")
