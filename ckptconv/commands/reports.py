"""What the commands return. `as_dict()` is what --json prints."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None  # JSON has no NaN
    if is_dataclass(value) or isinstance(value, Mapping):
        entries = value if isinstance(value, Mapping) else vars(value)
        return {key: _plain(item) for key, item in entries.items()}
    return [_plain(item) for item in value]


class Report:
    def as_dict(self) -> dict[str, Any]:
        return dict(_plain(self))


@dataclass(frozen=True)
class Selected:
    checkpoint: str  # relative to the run
    training_iteration: int | None
    trial: str | None
    metric: str | None
    value: float | None


@dataclass(frozen=True)
class Checksums:
    """The input files that weights were read from."""

    verified: list[str]
    unchecked: list[str]  # these have no checksum


@dataclass(frozen=True)
class WrittenModel:
    path: str
    tensors: int
    parameters: int
    dtypes: list[str]


@dataclass(frozen=True)
class OutputReport(Report):
    """From `convert` and `extract_policy`."""

    source: str
    destination: str
    format: str  # the source's
    layout: str  # pt, safetensors, hf or policy
    dry_run: bool
    selected: Selected | None
    models: dict[str, WrittenModel]
    files: dict[str, int]  # each with its size in bytes
    checksums: Checksums
    notes: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class Statistics:
    """Of the finite values. None where there are none."""

    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    nan: int
    inf: int


@dataclass(frozen=True)
class TensorInfo:
    dtype: str
    shape: tuple[int, ...]
    tied_to: str | None
    statistics: Statistics | None


@dataclass(frozen=True)
class PolicyInfo:
    algorithm: str | None
    observation_space: str | None
    action_space: str | None
    extractable: bool
    reason: str | None


@dataclass(frozen=True)
class ModelInfo:
    step: int | None
    parameters: int
    bytes: int
    dtypes: list[str]
    policy: PolicyInfo | None
    tensors: dict[str, TensorInfo]


@dataclass(frozen=True)
class SavedInfo:
    checkpoint: str
    training_iteration: int | None
    value: float | None
    bytes: int
    complete: bool


@dataclass(frozen=True)
class Exploit:
    training_iteration: int
    donor: str


@dataclass(frozen=True)
class TrialInfo:
    trial: str | None
    status: str | None
    failure: str | None
    checkpoints: list[SavedInfo]
    curve: list[tuple[int, float]]  # (iteration, value), thinned to at most 100 points
    exploits: list[Exploit]


@dataclass(frozen=True)
class Best:
    trial: str | None
    checkpoint: str | None
    training_iteration: int | None
    value: float


@dataclass(frozen=True)
class RunInfo:
    kind: str
    metric: str | None
    mode: str | None
    trials: list[TrialInfo]
    best_on_disk: Best | None
    best_ever: Best | None


@dataclass(frozen=True)
class Check:
    problems: list[str]
    checksums: Checksums


@dataclass(frozen=True)
class InspectReport(Report):
    source: str
    format: str
    producer: str | None
    models: dict[str, ModelInfo]
    run: RunInfo | None
    selected: Selected | None
    check: Check | None
    next: list[str]  # commands to run
    warnings: list[str]


@dataclass(frozen=True)
class Difference:
    name: str
    kind: str  # only_in_a, only_in_b, shape, dtype or values
    a: str | None  # dtype and shape
    b: str | None
    elements: int | None = None  # how many are outside the tolerance
    max_abs: float | None = None
    max_rel: float | None = None


@dataclass(frozen=True)
class DiffReport(Report):
    a: str
    b: str
    equal: bool
    compared: int
    max_abs: float
    max_rel: float
    differences: list[Difference]  # worst first
    warnings: list[str]
