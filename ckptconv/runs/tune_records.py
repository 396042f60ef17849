"""What an experiment's own files say of its trials: experiment_state-*.json and pbt_global.txt."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ckptconv.errors import CkptconvError
from ckptconv.formats.document import Document
from ckptconv.formats.records import dig
from ckptconv.formats.text import parse_json, read_log
from ckptconv.runs.run import as_metric
from ckptconv.runs.tune_logs import lookup
from ckptconv.storage.sources import Memory
from ckptconv.storage.tree import Folder

STATE_FILE = re.compile(r"experiment_state-.*\.json")


def _last_part(path: Any) -> str:
    """A recorded path is the writer's own, and may be from Windows."""
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1] if isinstance(path, str) else ""


@dataclass
class TrialRecord:
    label: str
    values: dict[str, Any]
    warnings: list[str]

    def text(self, key: str) -> str | None:
        value = self.values.get(key)
        return value[:200] if isinstance(value, str) else None

    @cached_property
    def _results(self) -> tuple[Document, dict[str, Any]] | None:
        """From Ray 2.7: the exact result at each save, by the checkpoint's folder name."""
        pickled = dig(self.values, "checkpoint_manager", "value")
        if not isinstance(pickled, str) or b"_checkpoint_results".hex() not in pickled:
            return None
        try:
            document = Document(Memory(bytes.fromhex(pickled), self.label))
        except (CkptconvError, ValueError):
            self.warnings.append(f"{self.label} has a trial's record that cannot be read.")
            return None
        results = dig(document.root, "_checkpoint_results")
        listed = results if isinstance(results, list) else []
        return document, {
            _last_part(dig(r, "checkpoint", "path")): dig(r, "metrics") for r in listed
        }

    def knows(self, checkpoint: str) -> bool:
        return self._results is not None and bool(self._results[1].get(checkpoint))

    def value(self, checkpoint: str, metric: str) -> float | None:
        if self._results is None:
            return None
        document, results = self._results
        return as_metric(document.number(lookup(results.get(checkpoint), metric)))


def read_records(folder: Folder, warnings: list[str]) -> tuple[dict[str, TrialRecord], str | None]:
    """By the trial's folder name, and the run's metric. A later file wins, but may know fewer."""
    records, metric = {}, None
    for _, file in folder.matching(STATE_FILE):
        try:
            state = parse_json(read_log(file), file.label)
            entries = dig(state, "trial_data") or dig(state, "checkpoints")
            for entry in entries if isinstance(entries, list) else ():
                values: dict[str, Any] = {}
                for part in entry if isinstance(entry, list) else [entry]:
                    part = parse_json(part, file.label) if isinstance(part, str) else part
                    values |= part if isinstance(part, dict) else {}
                kept = {key: value for key, value in values.items() if key in _KEPT}
                name = _last_part(values.get("relative_logdir") or values.get("logdir"))
                records[name] = TrialRecord(file.label, kept, warnings)
        except CkptconvError:
            warnings.append(f"{file.label} cannot be read, so the trials' own logs are used.")
            continue
        metric = dig(state, "runner_data", "_metric") or metric
    return records, metric if isinstance(metric, str) else None


_KEPT = ("trial_id", "status", "experiment_tag", "checkpoint_manager")


def read_exploits(folder: Folder) -> list[tuple[str, str, int]]:
    """(donor, clone, the clone's iteration), each trial by the number that starts its tag."""
    try:
        lines = read_log(folder.files["pbt_global.txt"]).splitlines()
    except (KeyError, CkptconvError):
        return []
    exploits = []
    for line in lines:
        try:
            donor, clone, _, iteration = json.loads(line)[:4]
            exploits.append((tag_number(donor), tag_number(clone), int(iteration)))
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            continue
    return exploits


def tag_number(tag: Any) -> str:
    return re.split(r"\D", str(tag))[0]
