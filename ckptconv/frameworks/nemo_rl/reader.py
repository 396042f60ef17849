"""One step of NeMo-RL, or the folder of one of its models.

step_10/policy/weights/iter_0000000/    from Megatron, whatever the step
               weights/model/           from DTensors, with the config in .hf_metadata/
               tokenizer/
        value/                          PPO's critic, laid out in the same way
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ckptconv.core.model import Base, Checkpoint, Model, Opener
from ckptconv.errors import IncompleteError
from ckptconv.frameworks import detect, registry
from ckptconv.hf.files import collect_assets
from ckptconv.runs.step_folders import parse_step
from ckptconv.storage.tree import File, Folder

_ROLES = {"policy": "actor", "value": "critic"}  # by their folders
_WEIGHTS_PATHS = (("weights", "iter_0000000"), ("weights", "model"), ("weights",))


def find(location: File | Folder) -> Opener | None:
    """Return an opener if `location` is a step, or the folder of its policy or its critic."""
    if isinstance(location, File):
        return None
    if location.name in _ROLES and _find_weights(location):
        return partial(_read, {"model": location}, location.parent)
    folders = {_ROLES[name]: inner for name, inner in location.folders.items() if name in _ROLES}
    if "actor" not in folders or not _find_weights(folders["actor"]):
        return None
    return partial(_read, folders if "critic" in folders else {"model": folders["actor"]}, location)


def _find_weights(role_folder: Folder) -> Folder | None:
    folders = filter(None, (role_folder.find_subfolder(*path) for path in _WEIGHTS_PATHS))
    return next(filter(registry.find_by_name, folders), None)


def _read(folders: dict[str, Folder], step_folder: Folder) -> Checkpoint:
    checkpoints = {name: _open_weights(folder) for name, folder in folders.items()}
    step = parse_step(step_folder.name) if step_folder.name.startswith("step_") else None

    def load(name: str, base: Base | None) -> Model:
        model = detect.load_only_model(checkpoints[name], folders[name].label, base)
        assets = collect_assets(folders[name].folders.get("tokenizer")) | dict(model.assets)
        is_lone_policy = len(folders) == 1 and folders[name].name == "policy"
        role = None if is_lone_policy else _ROLES[folders[name].name]
        return replace(model, step=step or model.step, assets=assets, role=role)

    first = next(iter(checkpoints.values()))
    loaders = {name: partial(load, name) for name in folders}
    return Checkpoint(first.format, loaders, producer=first.producer)


def _open_weights(role_folder: Folder) -> Checkpoint:
    weights = _find_weights(role_folder)
    if weights is None:
        raise IncompleteError(
            f"{role_folder.label} holds no weights. Copy the whole step, or pass its policy folder."
        )
    return detect.read(weights)
