"""A Ray Tune experiment or trial. A folder's number counts saves, and is not its iteration."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

from ckptconv.errors import CkptconvError
from ckptconv.formats.document import Document
from ckptconv.formats.records import dig, fields
from ckptconv.formats.text import read_log
from ckptconv.readers import detect
from ckptconv.readers.rllib.old_api import SINGLE_FILE
from ckptconv.readers.rllib.weights import recorded_iteration
from ckptconv.runs import tune_records
from ckptconv.runs.run import Run, Saved, Trial, as_metric, read_saved
from ckptconv.runs.tune_logs import ITERATION, Logs, lookup
from ckptconv.runs.tune_records import TrialRecord
from ckptconv.storage.tree import File, Folder

_CHECKPOINT = re.compile(r"checkpoint_[0-9]{1,18}")
_TRIAL_ID = re.compile(r"_([0-9a-f]{5}_[0-9]{5}|[0-9a-f]{8})_([0-9]+)_")
_DELETED = "Could not recover from checkpoint as it does not exist"


def _is_trial(folder: Folder) -> bool:
    has_checkpoints = any(map(_CHECKPOINT.fullmatch, folder.folders))
    has_logs = bool(folder.first("result.json", "progress.csv", "params.pkl"))
    return has_checkpoints or (has_logs and not detect.loose_parts(folder))


def find(folder: Folder) -> Run | None:
    if _is_trial(folder):
        experiment, folders = folder.parent, {"": folder}
    else:
        experiment, folders = (
            folder,
            {f"{n}/": f for n, f in folder.folders.items() if _is_trial(f)},
        )
        if not folders and not any(folder.matching(tune_records.STATE_FILE)):
            return None
    run = Run("tune", folder, [])
    records, run.metric = tune_records.read_records(experiment, run.warnings)
    numbers = {}
    for prefix, inner in folders.items():
        record, named = records.get(inner.name), _TRIAL_ID.search(inner.name)
        trial = _TrialReader(inner, record, run.warnings).trial(prefix)
        trial.id = (record and record.text("trial_id")) or (named[1] if named else inner.name)
        tag = (record and record.text("experiment_tag")) or (named and named[2])
        numbers[tune_records.tag_number(tag)] = trial
        run.trials.append(trial)
    for donor, clone, iteration in tune_records.read_exploits(experiment):
        if clone in numbers:
            numbers[clone].exploits.append(
                (iteration, numbers[donor].id if donor in numbers else donor)
            )
    return run


def _state_file(checkpoint: Folder) -> File | None:
    return checkpoint.first(
        "algorithm_state.pkl", "algorithm_state.msgpack", "algorithm_state.msgpck"
    )


class _TrialReader:
    def __init__(self, folder: Folder, record: TrialRecord | None, warnings: list[str]) -> None:
        self.folder, self.record, self.warnings = folder, record, warnings
        self.logs, self.saved = Logs(folder, warnings), list[Saved]()

    def trial(self, prefix: str) -> Trial:
        for name, inner in self.folder.folders.items():
            if _CHECKPOINT.fullmatch(name):
                saved = Saved(
                    prefix + name, [inner], partial(read_saved, inner), partial(self._step, inner)
                )
                saved.value = partial(self._value, saved)
                self.saved.append(saved)
        failure = self._failure()
        status = (self.record and self.record.text("status")) or ("ERROR" if failure else None)
        return Trial(
            "",
            self.folder,
            self.saved,
            self.logs.curve,
            self.logs.metric_names,
            status,
            failure=failure,
        )

    def _failure(self) -> str | None:
        try:
            text = read_log(self.folder.files["error.txt"])
        except (KeyError, CkptconvError):
            return None
        if _DELETED in text:
            return (
                "PBT had it restore another trial's checkpoint, which num_to_keep had already "
                "deleted. Raise num_to_keep, or pass synch=True"
            )
        return text.strip().rpartition("\n")[2][:200] or None

    def _step(self, checkpoint: Folder) -> int | None:
        for match, _ in checkpoint.matching(SINGLE_FILE):
            return int(match[1])
        if self.record and (step := self.record.value(checkpoint.name, ITERATION)) is not None:
            return int(step) if abs(step) < 1e18 else None
        if (
            own := recorded_iteration(_state_file(checkpoint) or checkpoint.first(".tune_metadata"))
        ) is not None:
            return own
        rows = (
            row for row in self.logs.rows() if row.get("checkpoint_dir_name") == checkpoint.name
        )
        return next((row[ITERATION] for row in rows), None)

    def _value(self, saved: Saved, metric: str) -> float | None:
        if self.record and self.record.knows(saved.name):
            return self.record.value(saved.name, metric)
        values = [value for step, value in self.logs.curve(metric) if step == saved.step]
        if not values and self.logs.has_column(metric):  # progress.csv may be the shorter
            values = [value for step, value in self.logs.from_json(metric) if step == saved.step]
        if len(values) > 1:
            rows = self._likely_rows(saved)
            values = [
                v for row in rows if (v := as_metric(lookup(row, metric))) is not None
            ] or values
        if len(set(map(repr, values))) > 1:
            self.warnings.append(
                f"{saved.folders[0].label} is from one of {len(values)} results of iteration "
                f"{saved.step}, and nothing tells which. The last one's {metric} is used."
            )
        return values[-1] if values else None

    def _likely_rows(self, saved: Saved) -> list[dict[str, Any]]:
        """An exploit sets the iteration back. Saves follow the rows' order, and their config."""
        rows, position = list(self.logs.rows()), self.saved.index(saved)
        steps, low, high = [row[ITERATION] for row in rows], 0, len(rows) - 1
        for other in self.saved[:position]:
            low = next((i for i in range(low, high + 1) if steps[i] == other.step), low)
        for other in self.saved[:position:-1]:
            high = next((i for i in range(high, low - 1, -1) if steps[i] == other.step), high)
        rows = [row for row in rows[low : high + 1] if row[ITERATION] == saved.step]
        try:
            state = Document(file) if (file := _state_file(saved.folders[0])) else None
        except CkptconvError:
            state = None
        own = state.plain(fields(dig(state.root, "config")), 1) if state else {}

        def agreement(row: dict[str, Any]) -> int:
            return sum(
                type(v) is float and own.get(k) == v for k, v in fields(row.get("config")).items()
            )

        most = max(map(agreement, rows), default=0)
        return [row for row in rows if agreement(row) == most]
