"""The trial records in a Tune experiment's own files.

experiment_state-*.json has a record of each trial. pbt_global.txt lists the exploits of
population-based training (PBT), in which a trial takes over the state of a better one, its donor.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ckptconv.errors import CkptconvError
from ckptconv.formats.document import Document
from ckptconv.formats.records import get_nested
from ckptconv.formats.text import parse_json, read_log
from ckptconv.frameworks.rllib.tune.logs import get_metric
from ckptconv.runs.run import Modes, as_metric
from ckptconv.runs.step_folders import read_optional_log
from ckptconv.storage.sources import MemorySource
from ckptconv.storage.tree import Folder
from ckptconv.warning_kinds import Warn, WarningText

STATE_FILE = re.compile(r"experiment_state-.*\.json")

_KEPT_KEYS = ("trial_id", "status", "experiment_tag", "checkpoint_manager")  # the rest is large
_RESULTS_ATTRIBUTE = "_checkpoint_results"
_MAX_TEXT_LENGTH = 200
# Where tuner.pkl records a metric: the path to an object, and its fields for the name and the mode.
_MODE_FIELDS = (
    (("_tune_config",), "metric", "mode"),
    (("_tune_config", "scheduler"), "_metric", "_mode"),
    (("_run_config", "checkpoint_config"), "checkpoint_score_attribute", "checkpoint_score_order"),
)


@dataclass(frozen=True)
class _CheckpointResults:
    """The metrics at each of a trial's checkpoints, and the pickle that they refer to."""

    document: Document
    by_checkpoint: dict[str, Any]  # by the checkpoint's folder name


@dataclass
class TrialRecord:
    """One trial's entry in an experiment_state file."""

    label: str  # that file's name in messages
    values: dict[str, Any]
    warnings: list[WarningText]  # the run's list, which this appends to

    def text(self, key: str) -> str | None:
        """Return the string recorded under `key`, truncated for display, unless it is empty."""
        value = self.values.get(key)
        return value[:_MAX_TEXT_LENGTH] if value and isinstance(value, str) else None

    def has_checkpoint(self, checkpoint: str) -> bool:
        """Return whether the record has metrics for the checkpoint folder of this name."""
        return self._results is not None and bool(self._results.by_checkpoint.get(checkpoint))

    def value(self, checkpoint: str, metric: str) -> float | None:
        """Return a metric's value when the checkpoint folder of this name was saved."""
        if self._results is None:
            return None
        recorded = get_metric(self._results.by_checkpoint.get(checkpoint), metric)
        return as_metric(self._results.document.number(recorded))  # it may be a NumPy scalar

    @cached_property
    def _results(self) -> _CheckpointResults | None:
        """The exact result at each checkpoint. From Ray 2.7 these are in a hex-encoded pickle."""
        pickled = get_nested(self.values, "checkpoint_manager", "value")
        if not isinstance(pickled, str) or _RESULTS_ATTRIBUTE.encode().hex() not in pickled:
            return None
        try:
            document = Document(MemorySource(bytes.fromhex(pickled), self.label))
        except (CkptconvError, ValueError):
            self.warnings.append(
                Warn.BROKEN_LOG(file=self.label, problem="has a trial's record that cannot be read")
            )
            return None
        by_checkpoint = {}
        results = get_nested(document.root, _RESULTS_ATTRIBUTE)
        if isinstance(results, list):
            for result in results:
                name = _get_basename(get_nested(result, "checkpoint", "path"))
                by_checkpoint[name] = get_nested(result, "metrics")
        return _CheckpointResults(document, by_checkpoint)


def read_records(
    folder: Folder, warnings: list[WarningText]
) -> tuple[dict[str, TrialRecord], str | None]:
    """Return each trial's record by its folder's name, and the metric that the run optimised.

    A resumed run has several state files. A later one wins, but may list fewer trials.
    """
    records = {}
    metric = None
    for _, file in folder.matching(STATE_FILE):
        try:
            state = parse_json(read_log(file), file.label)
            for values in _iter_trial_entries(state, file.label):
                name = _get_basename(values.get("relative_logdir") or values.get("logdir"))
                kept = {key: values[key] for key in _KEPT_KEYS if key in values}
                records[name] = TrialRecord(label=file.label, values=kept, warnings=warnings)
        except CkptconvError:
            problem = "cannot be read, so the trials' own logs are used"
            warnings.append(Warn.BROKEN_LOG(file=file.label, problem=problem))
            continue
        metric = get_nested(state, "runner_data", "_metric") or metric
    return records, metric if isinstance(metric, str) else None


def read_modes(folder: Folder, metric: str | None) -> Modes:
    """Return the metrics by which the Tuner, its scheduler and its checkpoints were ranked."""
    modes: dict[str, str | None] = {metric: None} if metric else {}
    if file := folder.files.get("tuner.pkl"):
        with suppress(CkptconvError), file.peek():  # without it, --best asks for --mode
            tuner = Document(file).root
            for path, metric_key, mode_key in _MODE_FIELDS:
                name, mode = (get_nested(tuner, *path, key) for key in (metric_key, mode_key))
                if isinstance(name, str) and mode in ("max", "min") and not modes.get(name):
                    modes[name] = mode
    return modes


def _iter_trial_entries(state: Any, label: str) -> Iterator[dict[str, Any]]:
    """Yield each trial's entry in a state file as one dict.

    Depending on Ray's version an entry is one part or a list of parts, and a part is an object or
    a string that holds more JSON.
    """
    entries = get_nested(state, "trial_data") or get_nested(state, "checkpoints")
    if not isinstance(entries, list):
        return
    for entry in entries:
        parts = entry if isinstance(entry, list) else [entry]
        values: dict[str, Any] = {}
        for part in parts:
            parsed = parse_json(part, label) if isinstance(part, str) else part
            if isinstance(parsed, dict):
                values |= parsed
        yield values


def _get_basename(path: Any) -> str:
    """Return the last part of a path that the training machine recorded, perhaps on Windows."""
    if not isinstance(path, str):
        return ""
    parts = re.split(r"[/\\]", path.rstrip("/\\"))
    return parts[-1]


@dataclass(frozen=True)
class LoggedExploit:
    """One line of pbt_global.txt. A trial is identified by the number that starts its tag."""

    donor: str
    clone: str
    iteration: int  # the clone's


def read_exploits(folder: Folder) -> list[LoggedExploit]:
    """Read pbt_global.txt if it exists, skipping lines that cannot be parsed."""
    exploits = []
    for line in read_optional_log(folder, "pbt_global.txt").splitlines():
        try:
            clone_tag, donor_tag, iteration, _ = json.loads(line)[:4]  # two configs follow
            exploit = LoggedExploit(
                donor=parse_tag_number(donor_tag),
                clone=parse_tag_number(clone_tag),
                iteration=int(iteration),
            )
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            continue
        exploits.append(exploit)
    return exploits


def parse_tag_number(tag: Any) -> str:
    """Return the digits that start a trial's experiment tag: "2" for "2_lr=0.0003"."""
    return re.split(r"\D", str(tag))[0]
