"""Identifying the actor and the critic in checkpoints of OpenRLHF, TRL and verl."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ckptconv.core.left_out import Reason
from ckptconv.core.model import Base, Checkpoint, Model, accept_unused_base
from ckptconv.hf.trainer_state import read_trainer_state
from ckptconv.storage.tree import File, Folder

OPENRLHF_FOLDERS = {"_actor": "actor", "_critic": "critic"}  # each with its role
_VERL_ROLES = ("actor", "critic")  # also the names of their folders
# Where a role's folder has its weights: as shards, or in a sub-folder as transformers' files.
_VERL_PATHS_TO_WEIGHTS = ((), ("model", "huggingface"), ("huggingface",))

_FORMATS_WITH_POLICY_IDS = ("rllib", "policy")  # where "model" may be a policy's id

_TRL_PREFIXES = {"actor": "policy.", "critic": "value_model."}
_TRL_ALIAS = "critic_backbone."
_CRITIC_ALIAS_REASON = Reason("other names of the critic's tensors", is_warning=False)
_TRL_NO_CRITIC = (
    "TRL's PPOTrainer never saved the critic: it survives only in DeepSpeed's shards, "
    "and this run has none"
)


def find_role_folders(
    location: File | Folder, is_checkpoint: Callable[[Folder], bool]
) -> dict[str, Folder]:
    """Return each role's checkpoint in a verl step folder, which may have no critic.

    Return {} if a role's folder holds no checkpoint.
    """
    if isinstance(location, File) or "actor" not in location.folders:
        return {}
    checkpoints = {}
    for role in _VERL_ROLES:
        if role not in location.folders:
            continue
        folders = [location.find_subfolder(role, *path) for path in _VERL_PATHS_TO_WEIGHTS]
        found = [folder for folder in folders if folder and is_checkpoint(folder)]
        if not found:
            return {}
        checkpoints[role] = found[0]
    return checkpoints


def detect_format(folders: dict[str, Folder]) -> str:
    """Return which trainer saved these role folders."""
    is_openrlhf = any(folder.parent.name in OPENRLHF_FOLDERS for folder in folders.values())
    return "openrlhf" if is_openrlhf else "verl"


def assign_roles(checkpoint: Checkpoint, location: File | Folder) -> Checkpoint:
    """Name a checkpoint's one model "actor" or "critic" if it is one, or split it into both."""
    has_policy_ids = checkpoint.format.startswith(_FORMATS_WITH_POLICY_IDS)
    if has_policy_ids or list(checkpoint.model_loaders) != ["model"]:
        return checkpoint
    model = checkpoint.load("model")
    if _holds_both_roles(model):
        return replace(checkpoint, model_loaders=accept_unused_base(_split_into_roles(model)))

    folder = location if isinstance(location, Folder) else location.parent
    is_trl = checkpoint.format in ("huggingface", "peft") and _is_trl_ppo(folder)
    has_deepspeed_shards = "latest" in folder.files
    if is_trl and not has_deepspeed_shards:
        checkpoint = replace(checkpoint, never_saved={"critic": _TRL_NO_CRITIC})
    role = "actor" if is_trl else _infer_role(folder, checkpoint.format)

    def load(base: Base | None) -> Model:
        return replace(checkpoint.load("model", base) if model.needs_config else model, role=role)

    return replace(checkpoint, model_loaders={role or "model": load})


def _infer_role(folder: Folder, format: str) -> str | None:
    """Return the role that a folder's path implies, if any.

    verl's shards are in a role's folder, and OpenRLHF's steps one level below it.
    """
    if not format.startswith(("fsdp", "megatron")):
        return OPENRLHF_FOLDERS.get(folder.parent.name)
    return folder.name if folder.name in _VERL_ROLES else None


def _is_trl_ppo(folder: Folder) -> bool:
    state = read_trainer_state(folder)
    if "episode" not in state:
        return False
    # RLOO counts episodes too, but has no critic whose loss it could log.
    rows = state.get("log_history")
    if not rows or not isinstance(rows, list):
        return True  # nothing was logged yet, and of the two PPO is far more common
    return any(isinstance(row, dict) and "loss/value_avg" in row for row in rows)


def _holds_both_roles(model: Model) -> bool:
    """Return whether this is PPOTrainer's module: both models, and a critic backbone alias."""
    prefixes = {name.partition(".")[0] + "." for name in model.tensors}
    is_all_dotted = all("." in name for name in model.tensors)
    return prefixes - {_TRL_ALIAS} == set(_TRL_PREFIXES.values()) and is_all_dotted


def _split_into_roles(model: Model) -> dict[str, Callable[[], Model]]:
    names = [*model.tensors, *model.absent]
    actor_names = [name for name in names if name.startswith(_TRL_PREFIXES["actor"])]
    critic_names = [name for name in names if name.startswith(_TRL_PREFIXES["critic"])]
    aliases = [name for name in names if name.startswith(_TRL_ALIAS)]
    parts = model.split({"actor": actor_names, "critic": critic_names + aliases})
    parts["critic"] = parts["critic"].without(aliases, _CRITIC_ALIAS_REASON)
    return {role: partial(_make_role_model, part, role) for role, part in parts.items()}


def _make_role_model(part: Model, role: str) -> Model:
    return replace(part.renamed(lambda name: name.removeprefix(_TRL_PREFIXES[role])), role=role)
