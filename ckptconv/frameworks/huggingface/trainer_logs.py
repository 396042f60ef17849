"""The metrics in the trainer_state.json of transformers' Trainer, and OpenRLHF's metric.json."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ckptconv.formats.text import read_json_record
from ckptconv.hf.trainer_state import read_trainer_state, read_trainer_step
from ckptconv.runs.run import Curve, as_metric, list_metric_names
from ckptconv.storage.tree import Folder

_METRIC_FILE = "metric.json"  # {"metric_key": a name, "metric_value": a number}


def list_logged_rows(state: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the dicts in a trainer_state.json's `log_history` that have a step."""
    rows = state.get("log_history")
    if not isinstance(rows, list):
        return []
    return [row for row in rows if isinstance(row, dict) and type(row.get("step")) is int]


class TrainerHistory:
    """The `log_history` of a folder's trainer_state.json. It is empty if there is no such file."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    @cached_property
    def _rows(self) -> list[dict[str, Any]]:
        return list_logged_rows(read_trainer_state(self.folder))

    def curve(self, metric: str) -> Curve:
        """Return each (step, value) that was logged for `metric`."""
        points = [(row["step"], as_metric(row.get(metric))) for row in self._rows]
        return [(step, value) for step, value in points if value is not None]

    def metric_names(self) -> set[str]:
        return {name for row in self._rows for name in list_metric_names(row)}


def read_logged_value(checkpoint: Folder, metric: str) -> float | None:
    """Return the value that the Trainer logged at a checkpoint's own step, if it logged one."""
    step = read_trainer_step(checkpoint)
    if not step:
        return None
    by_step = dict(TrainerHistory(checkpoint).curve(metric))
    return by_step.get(step)


def read_tag_value(tag: Folder, metric: str) -> float | None:
    """Return a metric's value for a DeepSpeed tag folder.

    It comes from OpenRLHF's metric.json, or else from the Trainer checkpoint around the tag.
    """
    if _METRIC_FILE not in tag.files:
        return read_logged_value(tag.parent, metric)
    recorded = read_json_record(tag, _METRIC_FILE)
    if recorded.get("metric_key") != metric:
        return None
    return as_metric(recorded.get("metric_value"))


def list_tag_metric_names(tags: list[Folder]) -> set[str]:
    """Return the names of the metrics that OpenRLHF recorded in these DeepSpeed tag folders."""
    records = [read_json_record(tag, _METRIC_FILE) for tag in tags]
    return {str(recorded.get("metric_key")) for recorded in records if recorded}
