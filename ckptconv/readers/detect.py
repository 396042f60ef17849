"""Which reader a file or folder belongs to."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

from ckptconv.core.model import Checkpoint, Model
from ckptconv.errors import UnsupportedError, UsageError, listing
from ckptconv.readers import huggingface, rlhf, single_file, stable_baselines
from ckptconv.readers.deepspeed import reader as deepspeed
from ckptconv.readers.fsdp import dcp, dtensor
from ckptconv.readers.rllib import new_api, old_api
from ckptconv.storage.tree import File, Folder

Opener = Callable[[], Checkpoint]

# Each looks at names alone and returns a way to open what it recognises. The first match wins.
_READERS: tuple[Callable[[File | Folder], Opener | None], ...] = (
    new_api.find,
    old_api.find,
    deepspeed.find,
    dtensor.find,
    dcp.find,
    huggingface.find,
    stable_baselines.find,
)
_WEIGHTS_SUFFIX = re.compile(r".*\.(pt|pth|bin|ckpt|safetensors|pkl|pickle|zip|pth\.tar)")
_NOT_WEIGHTS = re.compile(
    r"(optim|sched|rng_state|random_states|scaler|training_args|params|tuner|trainable|error"
    r"|config|searcher|search_gen|vec_?normalize).*"
)


def find(place: File | Folder) -> Opener | None:
    """A way to open a checkpoint of a known layout, or None."""
    opener = next(filter(None, (reader(place) for reader in _READERS)), None)
    if opener:
        return lambda: rlhf.with_roles(opener(), place)
    roles = rlhf.role_folders(place)
    return partial(read_roles, roles) if roles and all(map(find, roles.values())) else None


def read(place: File | Folder) -> Checkpoint:
    if opener := find(place):
        return opener()
    if isinstance(place, File):
        return rlhf.with_roles(single_file.read(place), place)
    parts = loose_parts(place)
    if not parts:
        holds = listing([*(f"{name}/" for name in place.folders), *place.files]) or "nothing"
        raise UnsupportedError(
            f"{place.label} holds no checkpoint that ckptconv knows (it holds {holds}). "
            "Pass a run folder, a checkpoint folder or a weights file, which may be further in."
        )
    if len(parts) == 1:
        return read(*parts.values())
    return Checkpoint("folder", {name: partial(_only_model, part) for name, part in parts.items()})


def loose_parts(folder: Folder) -> dict[str, File | Folder]:
    """The weights files, or else the checkpoints, in a folder of no particular layout."""
    files = {name: file for name, file in folder.files.items() if is_weights_name(name)}
    return {**files} or {name: inner for name, inner in folder.folders.items() if find(inner)}


def is_weights_name(name: str) -> bool:
    return bool(_WEIGHTS_SUFFIX.fullmatch(name)) and not _NOT_WEIGHTS.fullmatch(name)


def read_roles(folders: dict[str, Folder]) -> Checkpoint:
    """An actor and a critic that were saved as two checkpoints."""
    models = {role: partial(_only_model, folder) for role, folder in folders.items()}
    return Checkpoint(rlhf.format_of(folders), models)


def _only_model(place: File | Folder) -> Model:
    checkpoint = read(place)
    if len(checkpoint.models) != 1:
        raise UsageError(
            f"{place.label} holds several models ({listing(checkpoint.models)}). "
            "Pass that path itself, with --model."
        )
    (load,) = checkpoint.models.values()
    return load().warned(*checkpoint.warnings)
