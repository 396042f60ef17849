"""What a checkpoint says about how a model acts in an environment, apart from its weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ckptconv.core.spaces import Space


@dataclass(frozen=True)
class Flatten:
    """One float32 vector: discrete values one-hot, the rest ravelled."""

    sort_keys: bool = True
    without: tuple[Any, ...] = ()  # Dict keys that are left out
    scales_atari_ram: bool = False  # the old API takes any 128 values for a console's memory


class Moments(NamedTuple):
    mean: Any
    scale: Any  # the divisor, with its epsilon


@dataclass(frozen=True)
class Normalize:
    moments: tuple[Moments | None, ...]  # for each leaf of the observation, keys sorted
    clip: float | None
    source: str
    keeps_dtype: bool = True  # an integer observation is truncated after the division
    warning: str | None = None


@dataclass(frozen=True)
class StackFrames:
    count: int | None  # None where only the network's input size tells


@dataclass(frozen=True)
class AddHistory:
    """Makes a Dict of the observation and the last few actions and rewards."""

    actions: int | None  # None where the checkpoint doesn't record it
    rewards: int | None


@dataclass(frozen=True)
class Unknown:
    """A step that we cannot run, so the policy cannot be extracted."""

    why: str


ObservationStep = Flatten | Normalize | StackFrames | AddHistory | Unknown


@dataclass(frozen=True)
class Observer:
    """The way from the environment's observation to the network's input."""

    space: Space | None
    steps: tuple[ObservationStep, ...] = ()


class SavedConfig(NamedTuple):
    source: str  # a file's name, never a path: it is quoted in the output
    values: Mapping[str, Any]


@dataclass(frozen=True)
class Agent:
    api: Literal["RLModule", "ModelV2", "SB3"]
    algorithm: str | None  # None where only the weights' names can tell
    action_space: Space | None
    # By agent id, where several agents with their own spaces or filters may feed this model.
    observers: Mapping[Any, Observer]
    configs: tuple[SavedConfig, ...] = ()  # the first that has a key wins
    network_space: Space | None = None  # what the network was built for, if that is recorded
    unknown_class: str | None = None  # a policy or module class that isn't the framework's own
    custom_network: str | None = None
    framework: str = "torch"
    version: tuple[int, ...] = ()
    assumed: frozenset[str] = frozenset()  # settings whose absence means lost, not default
    required: frozenset[str] = frozenset()  # the same, where a default would be a blind guess
    warnings: tuple[str, ...] = ()
    code: Mapping[str, str] = field(default_factory=dict)  # what --trust needs to rebuild it

    @property
    def observation_space(self) -> Space | None:
        return next(iter(self.observers.values())).space if len(self.observers) == 1 else None
