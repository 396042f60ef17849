"""From whatever level the user points at, to a run or a checkpoint."""

from __future__ import annotations

import re

from ckptconv.readers import detect
from ckptconv.runs import trainers, tune
from ckptconv.runs.run import Run
from ckptconv.storage.tree import File, Folder

# Files that hold no weights and stand for the folder that they are in.
_COMPANION = re.compile(
    r"latest(_universal|_checkpointed_iteration\.txt)?|zero_to_fp32\.py|\.is_checkpoint"
    r"|.*\.tune_metadata|(\w*config|rllib_checkpoint|metadata|params|result|trainer_state"
    r"|rl_module_metadata|experiment_state-.*|policy)\.json|progress\.csv|algorithm_state\.\w+"
    r"|(params|tuner|class_and_ctor_args|state)\.pkl"
)
_RLLIB_COMPONENT = re.compile(
    r"(eval_)?env_runner|\w+_connector|MeanStdFilter|learner(_group)?|optimizer_state"
)


def place_meant_by(place: File | Folder) -> File | Folder:
    if isinstance(place, File):
        if not _COMPANION.fullmatch(place.name):
            return place
        if place.name == "state.pkl" and not _RLLIB_COMPONENT.fullmatch(place.parent.name):
            return place
        place = place.parent
    for folder in (place, *place.ancestors(3)):
        if detect.find(folder):
            return folder
        if not _RLLIB_COMPONENT.fullmatch(folder.name):
            break
    return place


def find_run(place: File | Folder) -> Run | None:
    if isinstance(place, File):
        return None
    return trainers.find(place) or (None if detect.find(place) else tune.find(place))
