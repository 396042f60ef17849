"""What the lowering of one framework's networks is given, and what it provides."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ckptconv.core.spaces import Space
from ckptconv.policy.graph import Graph
from ckptconv.policy.lowering.actions import Distribution, Outputs
from ckptconv.policy.lowering.observations import Observation
from ckptconv.policy.lowering.settings import Settings


@dataclass(frozen=True)
class Context:
    graph: Graph
    settings: Settings
    algorithm: str
    observation: Observation
    actions: Space
    with_value: bool


class Networks(NamedTuple):
    algorithms: tuple[str, ...]
    algorithm_of: Callable[[Graph], str]  # going by the weights' names
    distribution: Callable[[str, Settings], Distribution]
    lower: Callable[[Context], Outputs]
    unused: str  # a pattern for the weights that acting may leave out
