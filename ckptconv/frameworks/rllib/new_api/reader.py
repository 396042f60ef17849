"""The reader for checkpoints of RLlib's new API, which finds the modules and their weights.

A checkpoint is a tree of components, and the user may point at any level of it:

    checkpoint/                            the "root"
        rllib_checkpoint.json
        algorithm_state.pkl
        env_runner/                        the connectors
        learner_group/learner/rl_module/   the MultiRLModule
            <module id>/                   one RLModule
                module_state.pkl           its weights
                class_and_ctor_args.pkl    its class, spaces and config

Ray 2.20 has learner/module_state/<module id>/ instead, which holds rl_module_metadata.json and
module_state_dir/module_state.pt.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ckptconv.core.model import Checkpoint, Model, Opener, accept_unused_base
from ckptconv.errors import CkptconvError, IncompleteError, make_damaged_error
from ckptconv.formats.document import Document
from ckptconv.formats.records import get_fields
from ckptconv.frameworks.rllib.files import (
    CHECKPOINT_JSON,
    CTOR_FILE,
    MODULE_METADATA,
    NEW_ALGORITHM_STATE,
)
from ckptconv.frameworks.rllib.leftovers import find_unlisted, is_saved_over, list_other_api_folders
from ckptconv.frameworks.rllib.new_api.constructors import Ctor
from ckptconv.frameworks.rllib.versions import format_producer, read_json_version
from ckptconv.frameworks.rllib.weights import read_iteration, read_weights
from ckptconv.storage.tree import File, Folder

_MODULE_STATE = ("module_state.pkl", "module_state.msgpack", "module_state.pt")
_STATE_FOLDER = "module_state_dir"  # only in Ray 2.20

# Relative paths from each parent level to the MultiRLModule's folder. The first that exists wins.
_MULTI_MODULE_PATHS = (
    ("learner_group", "learner", "rl_module"),
    ("learner", "rl_module"),
    ("rl_module",),
    ("learner", "module_state"),
    ("module_state",),
    ("env_runner", "rl_module"),
)
_MAX_LEVELS_TO_ROOT = 4  # from a module's folder


def find(location: File | Folder) -> Opener | None:
    """Return a function that reads the checkpoint at `location`, or None if it isn't new-API."""
    if isinstance(location, File) and location.name not in _MODULE_STATE:
        return None
    folder = location.parent if isinstance(location, File) else location
    if folder.name == _STATE_FOLDER:
        folder = folder.parent

    if is_saved_over(folder):
        return None
    if multi_module := _find_multi_module(folder):
        modules = _list_modules(multi_module)
        return partial(_read_checkpoint, multi_module, modules, is_multi_module=True)

    # Otherwise the folder is the MultiRLModule itself, or one module.
    if not _find_state_file(folder) and MODULE_METADATA not in folder.files:
        return None
    if modules := _list_modules(folder):
        return partial(_read_checkpoint, folder, modules, is_multi_module=True)
    only = {_choose_module_name(folder): folder}
    return partial(_read_checkpoint, folder, only, is_multi_module=False)


def _find_multi_module(folder: Folder) -> Folder | None:
    """Return the MultiRLModule's folder, if it is at one of the usual paths below `folder`."""
    for path in _MULTI_MODULE_PATHS:
        if multi_module := folder.find_subfolder(*path):
            return multi_module
    return None


def _find_state_file(module: Folder) -> File | None:
    """Return the file that holds a module's weights, if it exists."""
    folder = module.folders.get(_STATE_FOLDER, module)
    return folder.first(*_MODULE_STATE)


def _is_component(folder: Folder) -> bool:
    """Return whether a folder records which class was saved in it."""
    return CTOR_FILE in folder.files or MODULE_METADATA in folder.files


def _list_modules(folder: Folder) -> dict[str, Folder]:
    """Return the module folders inside `folder`, by module id.

    A state file in `folder` itself doesn't make it a module: a MultiRLModule has an empty one.
    """
    # A module whose weights are missing is listed too, so that reading it reports that. This
    # doesn't apply next to a standalone weights file, where the subfolders may be anything.
    holds_bare_weights = _find_state_file(folder) is not None and not _is_component(folder)
    modules = {}
    for name, subfolder in folder.folders.items():
        if name == _STATE_FOLDER:
            continue
        if _find_state_file(subfolder) or (not holds_bare_weights and _is_component(subfolder)):
            modules[name] = subfolder
    return modules


def _choose_module_name(module: Folder) -> str:
    """Return the folder's name inside a checkpoint, where it is the module id, or else "model"."""
    if _find_root(module) or _is_component(module.parent):
        return module.name
    return "model"


def _find_root(folder: Folder) -> Folder | None:
    """Return the checkpoint that contains this MultiRLModule or module folder, if there is one."""
    expected_paths = (folder.path, folder.parent.path)
    for ancestor in folder.ancestors(_MAX_LEVELS_TO_ROOT):
        candidates = (ancestor.find_subfolder(*path) for path in _MULTI_MODULE_PATHS)
        leads_here = any(candidate and candidate.path in expected_paths for candidate in candidates)
        if not leads_here or is_saved_over(ancestor):
            continue
        has_root_file = ancestor.first(CHECKPOINT_JSON, *NEW_ALGORITHM_STATE)
        if has_root_file or "env_runner" in ancestor.folders:
            return ancestor
    return None


def _read_checkpoint(
    folder: Folder, modules: dict[str, Folder], is_multi_module: bool
) -> Checkpoint:
    """Describe the modules in `folder`, which is a MultiRLModule or a single module."""
    if not modules:
        raise IncompleteError(
            f"{folder.label} holds no module's folder. Copy the whole checkpoint, or wait until it"
            " is saved."
        )
    expected = _read_module_ids(folder if is_multi_module else folder.parent)
    leftovers = find_unlisted(modules, expected)
    if is_multi_module:
        modules = {name: module for name, module in modules.items() if module not in leftovers}
    # The connectors and the config around a leftover are those of the later training.
    is_leftover = not is_multi_module and bool(expected) and folder.name not in expected
    root = None if is_leftover else _find_root(folder)
    if root:
        leftovers += list_other_api_folders(root)
        checkpoint_json = root.first(CHECKPOINT_JSON)
        algorithm_state = root.first(*NEW_ALGORITHM_STATE)
        version = read_json_version(checkpoint_json)
        step = read_iteration(algorithm_state)
        lacks_root_files = checkpoint_json is None or algorithm_state is None
    else:
        version = read_json_version(folder.first("metadata.json"))
        step = None
        lacks_root_files = False

    models = {
        module_id: partial(_read_module, module_id, module, root=root, version=version, step=step)
        for module_id, module in modules.items()
    }
    missing = [name for name in expected if name not in modules] if is_multi_module else []
    return Checkpoint(
        format="rllib-new",
        model_loaders=accept_unused_base(models),
        producer=format_producer(version),
        missing_models=missing,
        leftovers=leftovers,
        may_be_unfinished=bool(missing) or lacks_root_files,
    )


def _read_module_ids(multi_module: Folder) -> list[str]:
    """Return the module ids that a MultiRLModule was built with, or [] if they are unreadable."""
    try:
        specs = get_fields(Ctor(multi_module).kwargs.get("rl_module_specs"))
    except CkptconvError:
        return []
    return [module_id for module_id in specs if isinstance(module_id, str)]


def _read_module(
    module_id: str, folder: Folder, *, root: Folder | None, version: str | None, step: int | None
) -> Model:
    """Read a module's weights. Its policy spec is read lazily."""
    file = _find_state_file(folder)
    if file is None:
        raise IncompleteError(
            f"{folder.label} lacks module_state.pkl, which holds the weights. Copy it again."
        )
    document = Document(file)
    if not isinstance(document.root, dict):
        raise make_damaged_error(file.label, "it should hold a state dict, and does not")
    model = read_weights(document, document.root)

    from ckptconv.frameworks.rllib.new_api.policy_specs import read_policy_spec

    load_spec = partial(read_policy_spec, module_id, folder, root=root, version=version)
    return replace(model, step=step, load_policy=lambda overrides: load_spec())
