"""The folder of a Ray Train run, whose index lists the checkpoints and their metrics.

Those folders are named by the time, or by the user. The index is sorted by score where there is
one, so their order comes from the number of the report that saved each.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from ckptconv.formats.records import get_fields, get_nested
from ckptconv.formats.text import parse_json, read_log
from ckptconv.frameworks.detect import make_step_ref
from ckptconv.runs.run import CheckpointRef, Run, Trial, as_metric, list_metric_names, list_points
from ckptconv.runs.step_folders import mark_latest
from ckptconv.storage.tree import Folder

_SNAPSHOT = "checkpoint_manager_snapshot.json"
_STEP_KEYS = ("step", "global_step", "training_iteration", "iteration", "epoch")


def find(folder: Folder) -> Run | None:
    file = folder.files.get(_SNAPSHOT)
    if file is None:
        return None
    snapshot = parse_json(read_log(file), file.label)
    saved = []
    metric_names: set[str] = set()
    for number, result in _list_reports(snapshot):
        name, metrics = get_nested(result, "checkpoint_dir_name"), get_fields(result.get("metrics"))
        checkpoint = folder.find_subfolder(*name.split("/")) if isinstance(name, str) else None
        if checkpoint:
            saved.append(_make_checkpoint_ref(checkpoint, name, number, metrics))
            metric_names.update(list_metric_names(metrics))
    trial = Trial("", folder, saved, partial(list_points, saved), lambda: metric_names)
    run = Run("ray-train", folder, [trial])
    latest = get_nested(snapshot, "latest_checkpoint_result", "checkpoint_dir_name")
    mark_latest(run, latest.rpartition("/")[2] if isinstance(latest, str) else None)
    return run


def _list_reports(snapshot: Any) -> list[tuple[int | None, dict[str, Any]]]:
    """List each checkpoint's entry with the number of its report, oldest first."""
    results = get_nested(snapshot, "checkpoint_results")
    reports = []
    for position, result in enumerate(results if isinstance(results, list) else ()):
        number = get_nested(snapshot, "checkpoint_report_indices", position)
        reports.append((number if type(number) is int else None, get_fields(result)))
    # Earlier releases record no numbers, and always name the folders by the time.
    return sorted(reports, key=lambda pair: (pair[0] or 0, str(pair[1].get("checkpoint_dir_name"))))


def _make_checkpoint_ref(
    folder: Folder, path: str, report_number: int | None, metrics: Mapping[str, Any]
) -> CheckpointRef:
    steps = (metrics[key] for key in _STEP_KEYS if type(metrics.get(key)) is int)
    ref = make_step_ref(folder, next(steps, report_number))
    ref.path = path
    ref.value = lambda metric: as_metric(metrics.get(metric))
    return ref
