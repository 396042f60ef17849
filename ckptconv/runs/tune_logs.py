"""A trial's result.json and progress.csv. Either may be cut off, or still growing."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from ckptconv.errors import CkptconvError
from ckptconv.formats.records import fields
from ckptconv.formats.text import read_log
from ckptconv.runs.run import Curve, as_metric
from ckptconv.storage.tree import Folder

ITERATION = "training_iteration"
_HEADER_BYTES = 1 << 18


def lookup(result: Any, metric: str, depth: int = 0) -> Any:
    """A metric's name is a path with slashes, and a key may have slashes of its own."""
    entries = fields(result)
    if metric in entries or depth > 20:
        return entries.get(metric)
    for slash in re.finditer("/", metric):
        inner = entries.get(metric[: slash.start()])
        if (
            inner is not None
            and (found := lookup(inner, metric[slash.end() :], depth + 1)) is not None
        ):
            return found
    return None


def names_in(result: Any, prefix: str = "") -> Iterator[str]:
    for key, value in fields(result).items():
        if isinstance(value, dict) and key != "config" and prefix.count("/") < 6:
            yield from names_in(value, f"{prefix}{key}/")
        elif as_metric(value) is not None:
            yield f"{prefix}{key}"


class Logs:
    def __init__(self, folder: Folder, warnings: list[str]) -> None:
        self.folder, self.warnings = folder, warnings
        self._curves: dict[str, Curve] = {}

    def _text(self, name: str) -> str:
        try:
            return read_log(self.folder.files[name]) if name in self.folder.files else ""
        except CkptconvError as error:
            self.warnings.append(str(error))
            return ""

    def rows(self) -> Iterator[dict[str, Any]]:
        """Objects are taken one after another, so a file that an editor indented reads too."""
        text, position, decoder, broken = self._text("result.json"), 0, json.JSONDecoder(), 0
        while (position := text.find("{", position)) >= 0:
            try:
                row, position = decoder.raw_decode(text, position)
            except (ValueError, RecursionError):
                position = text.find("\n{", position)
                if position < 0:
                    break  # the last line is cut off
                broken += 1
                continue
            if type(row.get(ITERATION)) is int:
                yield row
        if broken:
            label = self.folder.files["result.json"].label
            self.warnings.append(f"{label} has lines that are not JSON, and they were skipped.")

    @cached_property
    def _columns(self) -> tuple[list[str], str]:
        """A spreadsheet may have saved it with another delimiter."""
        file = self.folder.files.get("progress.csv")
        try:
            head = file.store.snapshot(file.path, _HEADER_BYTES) if file else b""
        except CkptconvError:
            head = b""
        line = re.split("[\r\n]", head.decode(json.detect_encoding(head), "ignore"), maxsplit=1)[0]
        delimiter = max(",;\t", key=line.count)
        names = [name.strip('"') for name in line.split(delimiter)]
        if file and head and ITERATION not in names:
            self.warnings.append(f"{file.label} has no {ITERATION} column, so it was not used.")
        return names if ITERATION in names else [], delimiter

    def metric_names(self) -> set[str]:
        return {*self._columns[0], *(name for row in self.rows() for name in names_in(row))}

    def has_column(self, metric: str) -> bool:
        return metric in self._columns[0]

    def curve(self, metric: str) -> Curve:
        """progress.csv is a tenth of the size, but only has the metrics of the first result."""
        if metric not in self._curves:
            curve = self._from_csv(metric) if self.has_column(metric) else []
            self._curves[metric] = curve or self.from_json(metric)
        return self._curves[metric]

    def from_json(self, metric: str) -> Curve:
        pairs = ((row[ITERATION], as_metric(lookup(row, metric))) for row in self.rows())
        return [(iteration, value) for iteration, value in pairs if value is not None]

    def _from_csv(self, metric: str) -> Curve:
        (names, delimiter), curve = self._columns, []
        step_at, value_at = names.index(ITERATION), names.index(metric)
        last, text = max(step_at, value_at), self._text("progress.csv")
        lines = text.split("\n" if "\n" in text else "\r")
        for line in lines[1:]:
            cells = line.split(delimiter, last + 1)  # five times the csv module's speed
            try:
                if line.find('"', 0, len(line) - len(cells[-1]) + (len(cells) <= last + 1)) >= 0:
                    cells = next(csv.reader(io.StringIO(line), delimiter=delimiter))
                if line is lines[-1] and last + 1 < len(names) and len(cells) <= last + 1:
                    break  # cut off, perhaps in the middle of the number
                curve.append((int(float(cells[step_at])), float(cells[value_at].replace(",", "."))))
            except (ValueError, IndexError, OverflowError, csv.Error):
                continue  # an empty cell, or the header again after a resume
        return curve
