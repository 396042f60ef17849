"""The output folders of OpenRLHF and verl. Each is a run of one trial.

OpenRLHF    _actor/, perhaps _critic/   each laid out as DeepSpeed's folder is
verl        global_step_10/ ...         and latest_checkpointed_iteration.txt
"""

from __future__ import annotations

import re
from functools import partial

from ckptconv.core.model import Checkpoint
from ckptconv.errors import IncompleteError
from ckptconv.frameworks import detect
from ckptconv.frameworks.deepspeed.run import list_tags
from ckptconv.frameworks.huggingface.trainer_logs import list_tag_metric_names, read_tag_value
from ckptconv.frameworks.rlhf.roles import OPENRLHF_FOLDERS
from ckptconv.runs.run import CheckpointRef, Run, Trial
from ckptconv.runs.step_folders import (
    ITERATION_MARKER,
    find_subfolders,
    find_unnumbered,
    mark_latest,
    parse_step,
    read_latest,
)
from ckptconv.storage.tree import Folder

_VERL_CHECKPOINT = re.compile(r"global_step_[0-9]{1,18}")
_VERL_DATALOADER = "data.pt"


def find_openrlhf_run(folder: Folder) -> Run | None:
    """Return the run in OpenRLHF's folder, where a save is one tag of each role."""
    if "_actor" not in folder.folders:
        return None
    tags_by_role = {
        role: list_tags(folder.folders[name])
        for name, role in OPENRLHF_FOLDERS.items()
        if name in folder.folders
    }
    actor_tags = tags_by_role["actor"]
    trial = Trial(
        id="",
        folder=folder,
        saved=[_make_openrlhf_ref(name, tags_by_role) for name in actor_tags],
        metric_names=partial(list_tag_metric_names, list(actor_tags.values())),
        find_doubt=partial(find_unnumbered, actor_tags),
    )
    run = Run(kind="openrlhf", folder=folder, trials=[trial])
    mark_latest(run, read_latest(folder.folders["_actor"], "latest"))
    if "critic" in tags_by_role:
        critic_latest = read_latest(folder.folders["_critic"], "latest")
        for ref in trial.saved:
            ref.may_be_growing = ref.name != critic_latest
    return run


def _make_openrlhf_ref(name: str, tags_by_role: dict[str, dict[str, Folder]]) -> CheckpointRef:
    """Pair the actor's tag `name` with the critic's, if the run has a critic."""
    by_role = {role: tags[name] for role, tags in tags_by_role.items() if name in tags}
    lacks_critic = len(by_role) < len(tags_by_role)
    return CheckpointRef(
        path=f"_actor/{name}",
        locations=list(by_role.values()),
        open=partial(detect.read_roles, by_role),
        find_step=partial(parse_step, name),
        value=partial(read_tag_value, by_role["actor"]),
        missing_marker=f"_critic/{name}" if lacks_critic else None,
    )


def find_verl_run(folder: Folder) -> Run | None:
    """Return the run in verl's folder, where a save has finished once the marker file names it."""
    checkpoints = find_subfolders(folder, _VERL_CHECKPOINT)
    if not checkpoints:
        return None
    latest = read_latest(folder, ITERATION_MARKER)
    finished_step = parse_step(latest or "") or 0
    # Other trainers name their folders in the same way, and never write the marker.
    expects_marker = latest is not None or all(map(_looks_like_verl, checkpoints.values()))

    saved = []
    for name, checkpoint in checkpoints.items():
        step = parse_step(name) or 0
        is_pruned = step < finished_step and _lacks_actor(checkpoint)
        read = _refuse_pruned if is_pruned else _read_verl_step
        ref = detect.make_step_ref(checkpoint, step, read)
        ref.is_pruned = is_pruned
        if expects_marker and step > finished_step:
            ref.missing_marker = ITERATION_MARKER
        saved.append(ref)
    run = Run(kind="verl", folder=folder, trials=[Trial(id="", folder=folder, saved=saved)])
    if latest:
        mark_latest(run, f"global_step_{latest}")
    return run


def _lacks_actor(step: Folder) -> bool:
    """Return whether a step has its dataloader state but no actor.

    max_actor_ckpt_to_keep leaves old steps like that.
    """
    actor = step.folders.get("actor")
    return _VERL_DATALOADER in step.files and not (actor and any(actor.walk()))


def _refuse_pruned(step: Folder) -> Checkpoint:
    raise IncompleteError(
        f"{step.label} has no actor any more: the trainer has pruned it. Choose a later step."
    )


def _read_verl_step(step: Folder) -> Checkpoint:
    if _lacks_actor(step) and not detect.find_loose_checkpoints(step):
        raise IncompleteError(f"{step.label} has no actor yet. Wait until the save has finished.")
    return detect.read_unless_empty(step)


def _looks_like_verl(checkpoint: Folder) -> bool:
    return "actor" in checkpoint.folders or not checkpoint.files
