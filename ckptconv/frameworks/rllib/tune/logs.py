"""A Tune trial's logs, result.json and progress.csv. Either may be truncated or still growing.

Both have a row for each result. result.json has every field, as nested objects. progress.csv is
a tenth of the size, but has columns only for the metrics of the first result.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from ckptconv.formats.records import get_fields
from ckptconv.runs.csv_log import CsvLog
from ckptconv.runs.run import Curve, as_metric
from ckptconv.runs.step_folders import read_optional_log
from ckptconv.storage.tree import Folder
from ckptconv.warning_kinds import Warn, WarningText

ITERATION = "training_iteration"
ResultRow = dict[str, Any]  # one object of result.json

_JSON_LOG = "result.json"
_CSV_LOG = "progress.csv"
_MAX_LOOKUP_DEPTH = 20
_MAX_LISTING_DEPTH = 6


def get_metric(result: Any, metric: str, depth: int = 0) -> Any:
    """Return the value of a metric in a nested result, or None.

    The name is a path with slashes. A key may have slashes of its own, so "a/b/c" may be
    result["a"]["b/c"] or result["a/b"]["c"], and each slash is tried in turn.
    """
    entries = get_fields(result)
    if metric in entries or depth > _MAX_LOOKUP_DEPTH:
        return entries.get(metric)
    for slash in re.finditer("/", metric):
        inner = entries.get(metric[: slash.start()])
        if inner is None:
            continue
        found = get_metric(inner, metric[slash.end() :], depth + 1)
        if found is not None:
            return found
    return None


def _iter_metric_names(result: Any, prefix: str = "") -> Iterator[str]:
    """Yield the path of each number in a nested result, leaving out its config."""
    for key, value in get_fields(result).items():
        if isinstance(value, dict):
            if key != "config" and prefix.count("/") < _MAX_LISTING_DEPTH:
                yield from _iter_metric_names(value, f"{prefix}{key}/")
        elif as_metric(value) is not None:
            yield f"{prefix}{key}"


class Logs:
    """The two logs of one trial. A log that cannot be read adds a warning, and counts as empty."""

    def __init__(self, folder: Folder, warnings: list[WarningText]) -> None:
        self.folder = folder
        self.warnings = warnings
        self._csv = CsvLog(folder.files.get(_CSV_LOG), ITERATION)
        self._curves: dict[str, Curve] = {}

    def metric_names(self) -> set[str]:
        """Return the names of all metrics in either log."""
        names = set(self._csv.columns)
        for row in self.rows():
            names.update(_iter_metric_names(row))
        return names

    def has_column(self, metric: str) -> bool:
        """Return whether progress.csv has a column for `metric`."""
        return metric in self._csv.columns

    def curve(self, metric: str) -> Curve:
        """Return a metric's (iteration, value) pairs, from the smaller log if that has any."""
        if metric not in self._curves:
            self._curves[metric] = self._csv.read_curve(metric) or self.read_json_curve(metric)
        return self._curves[metric]

    def read_json_curve(self, metric: str) -> Curve:
        """Return a metric's (iteration, value) pairs from result.json."""
        curve = []
        for row in self.rows(with_word=re.split(r"[^\w]", metric, flags=re.ASCII)[-1]):
            value = as_metric(get_metric(row, metric))
            if value is not None:
                curve.append((row[ITERATION], value))
        return curve

    def rows(self, with_word: str = "") -> Iterator[ResultRow]:
        """Yield each result in result.json that has an iteration, unless the log lacks a word.

        Parsing is by object and not by line, so a file that an editor has indented works too.
        """
        text = read_optional_log(self.folder, _JSON_LOG)
        decoder = json.JSONDecoder()
        has_broken_lines = False
        start = text.find("{") if with_word in text else -1
        while start >= 0:
            try:
                row, end = decoder.raw_decode(text, start)
            except (ValueError, RecursionError):
                end = text.find("\n{", start)
                if end < 0:
                    break  # a truncated last line is not an error
                has_broken_lines = True
            else:
                if type(row.get(ITERATION)) is int:
                    yield row
            start = text.find("{", end)
        if has_broken_lines:
            label = self.folder.files[_JSON_LOG].label
            problem = "has lines that are not JSON, and they were skipped"
            self.warnings.append(Warn.BROKEN_LOG(file=label, problem=problem))
