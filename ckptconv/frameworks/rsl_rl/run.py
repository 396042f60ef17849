"""rsl_rl's log folder: model_0.pt, model_50.pt and so on, beside TensorBoard's events."""

from __future__ import annotations

from functools import partial

from ckptconv.frameworks.rsl_rl import REWARDS, reader
from ckptconv.frameworks.torch.file_runs import has_own_file, make_file_ref, make_logged_trial
from ckptconv.runs.event_log import EventLog
from ckptconv.runs.run import Run
from ckptconv.storage.tree import Folder


def find(folder: Folder) -> Run | None:
    by_step = {int(match["step"]): file for match, file in folder.matching(reader.FILE_NAME)}
    steps = sorted(by_step)
    if not has_own_file((by_step[step] for step in reversed(steps)), reader.find_by_content):
        return None
    log = EventLog(folder)
    saved = [make_file_ref(folder, by_step[step], step, log) for step in steps]
    saved[-1].value = partial(_find_final_value, log, steps[-1])
    trial = make_logged_trial(folder, saved, log, REWARDS)
    trial.keeps_every_save = True
    modes = dict.fromkeys(REWARDS, "max")
    return Run("rsl-rl", folder, [trial], trains_policies=True, find_modes=modes.copy)


def _find_final_value(log: EventLog, step: int, metric: str) -> float | None:
    """Release 1 numbers the save after its last iteration one past that iteration."""
    values = log.read_values(metric)
    return values.get(step - 1 if max(values, default=None) == step - 1 else step)
