"""What `inspect` returns."""

from __future__ import annotations

from dataclasses import dataclass

from ckptconv.commands.reports import Checksums, Report, Selected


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
