"""The actor and the critic, as OpenRLHF, TRL and verl leave them."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ckptconv.core.model import Checkpoint, Model
from ckptconv.hf.trainer_state import trainer_state
from ckptconv.storage.tree import File, Folder

OPENRLHF_FOLDERS = {"_actor": "actor", "_critic": "critic"}
_VERL_FOLDERS = {"actor": "actor", "critic": "critic"}
_TRL_PREFIXES = {"actor": "policy.", "critic": "value_model."}
_TRL_ALIAS = "critic_backbone."
_TRL_NO_CRITIC = (
    "TRL's PPOTrainer never saved the critic: it survives only in DeepSpeed's shards, "
    "and this run has none"
)


def role_folders(place: File | Folder) -> dict[str, Folder]:
    """verl's global_step_N."""
    if isinstance(place, File) or "actor" not in place.folders:
        return {}
    return {
        role: place.folders[name] for name, role in _VERL_FOLDERS.items() if name in place.folders
    }


def format_of(folders: dict[str, Folder]) -> str:
    return (
        "openrlhf" if any(f.parent.name in OPENRLHF_FOLDERS for f in folders.values()) else "verl"
    )


def with_roles(checkpoint: Checkpoint, place: File | Folder) -> Checkpoint:
    if list(checkpoint.models) != ["model"] or checkpoint.format.startswith("rllib"):
        return checkpoint
    folder = place if isinstance(place, Folder) else place.parent
    model = checkpoint.models["model"]()
    if parts := _split_trl(model):
        return replace(checkpoint, models=parts)
    role = OPENRLHF_FOLDERS.get(folder.parent.name)
    if "fsdp" in checkpoint.format:
        role = _VERL_FOLDERS.get(folder.name)
    if checkpoint.format in ("huggingface", "peft") and _is_trl_ppo(folder):
        role = "actor"
        if "latest" not in folder.files:
            checkpoint = replace(checkpoint, never_saved={"critic": _TRL_NO_CRITIC})
    return replace(checkpoint, models={role or "model": partial(replace, model, role=role)})


def _is_trl_ppo(folder: Folder) -> bool:
    state = trainer_state(folder)
    history = state.get("log_history")
    rows = history if isinstance(history, list) else []
    has_critic = not rows or any(isinstance(row, dict) and "loss/value_avg" in row for row in rows)
    return "episode" in state and has_critic  # RLOO counts episodes too, and has no critic


def _split_trl(model: Model) -> dict[str, partial[Model]]:
    """PPOTrainer's one module holds both models, and an alias of the critic's backbone."""
    firsts = {name.partition(".")[0] + "." for name in model.tensors}
    if firsts - {_TRL_ALIAS} != set(_TRL_PREFIXES.values()):
        return {}
    return {role: partial(_role_of, model, role) for role in _TRL_PREFIXES}


def _role_of(model: Model, role: str) -> Model:
    prefix = _TRL_PREFIXES[role]
    part = model.renamed(lambda name: name[len(prefix) :] if name.startswith(prefix) else None)
    return replace(part, role=role)
