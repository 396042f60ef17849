"""The interface between the shared lowering code and each framework."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ckptconv.core.policy_spec import ObservationStep
from ckptconv.core.spaces import Space
from ckptconv.policy.graph import Graph, Value
from ckptconv.policy.lowering.actions import Distribution, Outputs
from ckptconv.policy.lowering.fallbacks import NetworkWidths
from ckptconv.policy.lowering.observations import Observation
from ckptconv.policy.lowering.settings import Settings
from ckptconv.warning_kinds import WarningText


@dataclass(frozen=True)
class Context:
    """Everything known about a policy when its network is added to the graph."""

    graph: Graph
    settings: Settings
    algorithm: str
    observation: Observation  # already preprocessed
    actions: Space
    with_value: bool  # whether the value function is wanted as well
    is_external: bool  # whether the network is exported or is the user's, and not a stock one
    warnings: tuple[WarningText, ...]


@dataclass(frozen=True)
class Builder:
    """How the child process of --code and --trust rebuilds a framework's custom networks."""

    module: str  # a module in trust/child that has a `build` function
    packages: tuple[str, ...] = ("gymnasium",)  # required besides torch
    unpickling_module: str | None = None  # the module that --trust uses instead
    takes_any_module: bool = False  # if so, a normalizer may be saved beside the weights
    may_be_forked: bool = False  # if so, --code is used even where the weights look stock
    # A pattern for the weights that the user's class may lack, such as a critic's.
    spare_weights: str = ""
    takes_original_space: bool = False  # the network is built for the space before preprocessing
    # Whether the policy class, which --code doesn't run, turns the network's output into an action.
    policy_class_picks_action: bool = False
    # Whether a preprocessing step is a part of the network, and so is exported with it.
    is_in_network: Callable[[ObservationStep], bool] = lambda step: False


@dataclass(frozen=True)
class Lowering:
    """How to lower the policies of one framework."""

    algorithms: tuple[str, ...]
    distribution: Callable[[str, Settings], Distribution]  # an algorithm's action distribution
    lower: Callable[[Context], Outputs]  # adds a stock network to the graph
    # Patterns that fully match the names of weights that inference may skip, such as a critic's.
    unused_weights: tuple[str, ...]
    # Scales the chosen action of one Box for the environment.
    scale: Callable[[Context, Value, Space], Value]
    builder: Builder
    # For a checkpoint that names no algorithm: the first prefix that matches a weight decides it.
    algorithm_by_prefix: Mapping[str, str] = field(default_factory=dict)
    # Whether to flatten a nested or discrete observation whose preprocessing wasn't saved.
    flattens_by_default: bool = True
    guess_widths: Callable[[Graph, Settings], NetworkWidths] | None = None
