"""What the lowering of one framework's networks is given, and what it provides."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ckptconv.core.spaces import Space
from ckptconv.policy.graph import Graph, Value
from ckptconv.policy.lowering import actions
from ckptconv.policy.lowering.actions import Distribution, Outputs
from ckptconv.policy.lowering.observations import Observation
from ckptconv.policy.lowering.settings import Settings


@dataclass(frozen=True)
class Context:
    """All that is known of a policy by the time that its network is added to the graph."""

    graph: Graph
    settings: Settings
    algorithm: str
    observation: Observation  # already preprocessed
    actions: Space
    with_value: bool  # whether the value function is wanted as well


class Networks(NamedTuple):
    """How to lower the stock networks of one framework, or of one of RLlib's two APIs."""

    algorithms: tuple[str, ...]
    # For a checkpoint that names no algorithm: the first prefix that some weight has tells which.
    algorithm_by_prefix: Mapping[str, str]
    distribution: Callable[[str, Settings], Distribution]  # of an algorithm's actions
    lower: Callable[[Context], Outputs]  # adds the network to the graph
    # Patterns for the whole names of weights that acting may leave out, such as a critic's.
    unused_weights: tuple[str, ...]
    # Turns the chosen action for one Box into what the environment is given.
    scale: Callable[[Context, Value, Space], Value]


def scale_as_rllib(context: Context, action: Value, box: Space) -> Value:
    return actions.scale_as_rllib(context.graph, action, box, context.settings)
