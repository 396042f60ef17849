"""`inspect --check`: checksums, NaN and infinity, placeholders, and statistics."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckptconv.commands.inspect_report import Check, Statistics
from ckptconv.commands.output import Progress
from ckptconv.commands.reports import Checksums
from ckptconv.commands.scanning import scan
from ckptconv.commands.source import Source
from ckptconv.core.arrays import values
from ckptconv.core.model import Model
from ckptconv.core.tensor import Tensor
from ckptconv.errors import DamagedError, UnsupportedError
from ckptconv.transforms.completeness import placeholders


@dataclass
class _Running:
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # of the deviations
    low: float = math.inf
    high: float = -math.inf
    nan: int = 0
    inf: int = 0

    def absorb(self, other: _Running) -> None:
        count, gap = self.count + other.count, other.mean - self.mean
        if other.count:
            self.squares += other.squares + gap * gap * self.count * other.count / count
            self.mean += gap * other.count / count
        self.count, self.nan, self.inf = count, self.nan + other.nan, self.inf + other.inf
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)

    def result(self) -> Statistics:
        if not self.count:
            return Statistics(None, None, None, None, self.nan, self.inf)
        return Statistics(
            self.low, self.high, self.mean, math.sqrt(self.squares / self.count), self.nan, self.inf
        )


@np.errstate(all="ignore")
def _measured(array: Any) -> _Running:
    array = (abs(array) if array.dtype.kind == "c" else array).astype(np.float64)
    nan = inf = 0
    if not np.isfinite(array.sum()):
        nan, inf = int(np.isnan(array).sum()), int(np.isinf(array).sum())
        array = array[np.isfinite(array)]
    if not array.size:
        return _Running(nan=nan, inf=inf)
    low, high, mean = float(array.min()), float(array.max()), float(array.mean())
    array -= mean
    return _Running(array.size, mean, float(np.square(array, out=array).sum()), low, high, nan, inf)


def check_weights(
    source: Source, models: Mapping[str, Model], progress: Progress | None
) -> tuple[Check, dict[Tensor, Statistics]]:
    running = {tensor: _Running() for model in models.values() for tensor in model.distinct}
    lock = threading.Lock()

    def visit(tensor: Tensor, data: list[Any]) -> None:
        piece = _measured(values(data[0], tensor.dtype))
        with lock:
            running[tensor].absorb(piece)

    try:
        checksums = scan(
            {tensor: [tensor] for tensor in running}, visit, [source.place.store], progress
        )
        for model in models.values():
            _read_filter(model)
    except DamagedError as error:
        return Check([str(error)], Checksums([], [])), {}
    problems = []
    for model in models.values():
        problems += [
            f"{model.label}: {name} is an empty placeholder." for name in placeholders(model)
        ]
        for name, tensor in model.tensors.items():
            counts = {"NaN": running[tensor].nan, "infinite": running[tensor].inf}
            found = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
            if found and not name.endswith("log_std_clip_param_const"):  # inf means no limit
                problems.append(f"{model.label}: {name} has {found} among {tensor.numel:,} values.")
    return Check(problems, checksums), {tensor: one.result() for tensor, one in running.items()}


def _read_filter(model: Model) -> None:
    """A policy whose filter or config is damaged is not sound either."""
    try:
        if model.agent and model.tensors:
            model.agent()
    except UnsupportedError:
        pass
