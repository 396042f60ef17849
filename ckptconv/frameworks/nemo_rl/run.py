"""NeMo-RL's output folder. Each step_N is renamed from tmp_step_N once it is complete.

A job that is started in a used folder resumes from its highest step, so it holds one training.
"""

from __future__ import annotations

import re
from functools import partial

from ckptconv.formats.records import get_nested
from ckptconv.formats.text import read_json_record
from ckptconv.formats.yaml_files import read_yaml
from ckptconv.frameworks.detect import make_step_ref
from ckptconv.frameworks.nemo_rl import reader
from ckptconv.runs.run import Modes, Run, Trial, as_metric, as_modes, list_metric_names, list_points
from ckptconv.runs.step_folders import find_subfolders, parse_step
from ckptconv.storage.tree import Folder

_STEP = re.compile(r"step_[0-9]{1,18}")
_METRICS = "training_info.json"
_BOOLEANS = {"true": True, "false": False}


def find(folder: Folder) -> Run | None:
    steps = list(find_subfolders(folder, _STEP).values())
    if not any(map(reader.find, steps)):
        return None
    saved = [make_step_ref(step, parse_step(step.name)) for step in steps]
    for ref, step in zip(saved, steps, strict=True):
        ref.value = partial(_read_metric, step)
    trial = Trial("", folder, saved, partial(list_points, saved), partial(_list_metrics, steps[-1]))
    return Run("nemo-rl", folder, [trial], find_modes=partial(_read_modes, steps[-1]))


def _read_metric(step: Folder, name: str) -> float | None:
    return as_metric(read_json_record(step, _METRICS).get(name))


def _list_metrics(step: Folder) -> list[str]:
    return list_metric_names(read_json_record(step, _METRICS))


def _read_modes(step: Folder) -> Modes:
    if file := step.files.get("config.yaml"):
        with file.warn_if_unreadable(), file.peek():
            settings = get_nested(read_yaml(file), "checkpointing")
            is_higher = get_nested(settings, "higher_is_better")
            if isinstance(is_higher, str):
                return as_modes(get_nested(settings, "metric_name"), _BOOLEANS.get(is_higher))
    return {}
