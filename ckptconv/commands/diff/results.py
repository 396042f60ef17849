"""What a comparison finds."""

from __future__ import annotations

from dataclasses import dataclass, field

from ckptconv.engine.difference import ValueDifference
from ckptconv.pipeline.accounting import Omission
from ckptconv.warning_kinds import WarningText


@dataclass(frozen=True)
class Difference:
    """A tensor, a setting or an action in which the two sides don't agree."""

    name: str
    kind: str  # setting, only_in_a, only_in_b, shape, empty, dtype or values
    a: str | None  # a tensor's dtype and shape, or a setting's value
    b: str | None
    elements: int | None = None  # how many are outside the tolerance
    max_abs: float | None = None
    max_rel: float | None = None
    relative_norm: float | None = None  # of a - b, to that of b
    cosine: float | None = None


@dataclass
class Comparison:
    """The differences between two inputs. `gap` covers all the `compared` tensors or steps."""

    warnings: list[WarningText] = field(default_factory=list)
    left_out: list[Omission] = field(default_factory=list)
    compared: int = 0
    gap: ValueDifference = field(default_factory=ValueDifference)
    differences: list[Difference] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)  # settings that only one side can have
