"""What every report has. `as_dict()` is what --json prints."""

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
