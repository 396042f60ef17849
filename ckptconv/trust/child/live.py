"""The common interface of a live network: one that its own framework has built and runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from . import spaces
from .errors import CannotBuild

Tensors = list[Any]  # each with the batch as its first axis

_MAX_NAMES = 3
_DOMINANT_LOGIT = 1e8  # a logit so large that the other actions have zero probability


@dataclass(frozen=True)
class LiveStep:
    """What the framework itself computes for one batch."""

    dist_inputs: Any
    state: list[Any]  # for the next step
    actions: Any  # a row per greedy action, its leaves concatenated; None if it chooses none


class LiveNetwork:
    """The user's real torch network in eval mode, driven with three lists of batched tensors.

        leaves     the arrays of the observation, with keys sorted
        previous   the last action and reward, or nothing unless `takes_previous`
        state      the recurrent state, or nothing

    forward() is what gets exported, and reference() is what the export is compared with.
    """

    takes_previous = False
    gives_actions = False  # a Box's part of dist_inputs is the action itself
    scales_actions = False  # reference() returns actions already scaled for the environment
    algorithm: str | None = None  # set if only the live classes reveal it
    prefix = ""  # of the network's weights in the checkpoint

    def __init__(self, network: Any, observation_space: Any, action_space: Any) -> None:
        self.network = network.eval()
        self.observation_space = observation_space
        self.action_space = action_space
        self.initial_state: list[Any] = []  # without a batch axis
        self.settings = {"class": type(network).__name__}  # the choices made in building it
        self.unused: list[str] = []  # the checkpoint's weights that the network doesn't have

    def name_in_checkpoint(self, exported_name: str) -> str:
        return self.prefix + exported_name.removeprefix("network.")

    def make_initial_state(self, rows: int) -> list[Any]:
        return [value.expand(rows, *value.shape).clone() for value in self.initial_state]

    def draw_observation(self) -> list[Any]:
        return spaces.flatten(self.observation_space, self.observation_space.sample())

    def forward(self, leaves: Tensors, previous: Tensors, state: Tensors) -> tuple[Any, Tensors]:
        """Return dist_inputs and the next state."""
        raise NotImplementedError

    def reference(self, leaves: Tensors, previous: Tensors, state: Tensors) -> LiveStep:
        dist_inputs, next_state = self.forward(leaves, previous, state)
        return LiveStep(dist_inputs, next_state, actions=None)

    def as_dist_inputs(self, actions: Any) -> Any:
        """Return dist_inputs that yield exactly `actions`, for a network that picks its own."""
        parts = []
        leaves = spaces.flatten(self.action_space, actions)
        for leaf, space in zip(leaves, spaces.list_leaves(self.action_space)):
            entries = leaf.reshape(leaf.shape[0], -1)
            counts = spaces.count_choices(space)
            for column, count in enumerate(counts):
                parts.append((entries[:, column, None] == torch.arange(count)) * _DOMINANT_LOGIT)
            if not counts:
                parts.append(entries.float())
        return torch.cat(parts, dim=1)


def get_dist_inputs(distribution: Any) -> Any:
    """Return a torch distribution's dist_inputs: logits, or means and log standard deviations."""
    distribution = getattr(distribution, "base_dist", distribution)
    if isinstance(distribution, torch.distributions.Normal):
        parts = [distribution.loc, distribution.scale.log()]
    else:
        parts = [distribution.logits]
    return torch.cat([part.reshape(part.shape[0], -1) for part in parts], dim=1)


def concat_leaves(leaves: list[Any], rows: int) -> Any:
    """Concatenate the leaves of a batch of actions into one array, with a row for each action."""
    return np.concatenate([np.asarray(leaf).reshape(rows, -1) for leaf in leaves], axis=1)


def load_strictly(network: Any, weights: Mapping[str, Any], optional: tuple[str, ...] = ()) -> None:
    """Load the weights, or raise if they don't match the network.

    A key that ends with one of `optional` may be missing from either side.
    """
    if problem := describe_mismatch(network, weights, optional):
        raise CannotBuild(
            f"the weights don't fit {type(network).__name__}: {problem}. Pass the file as it was "
            "when the checkpoint was trained, and name the class as FILE.py:Class."
        )
    network.load_state_dict(weights, strict=False)


def describe_mismatch(
    network: Any, weights: Mapping[str, Any], optional: tuple[str, ...] = ()
) -> str | None:
    """Describe how a network's state dict differs from the weights, or return None."""
    state_dict = network.state_dict()
    missing = [name for name in state_dict if name not in weights and not name.endswith(optional)]
    extra = [name for name in weights if name not in state_dict and not name.endswith(optional)]
    if missing:
        return f"the checkpoint lacks {format_names(missing)}"
    if extra:
        return f"the checkpoint also has {format_names(extra)}"
    for name in state_dict.keys() & weights.keys():
        is_lazy = torch.nn.parameter.is_lazy(state_dict[name])
        if not is_lazy and state_dict[name].shape != weights[name].shape:
            shapes = list(weights[name].shape), list(state_dict[name].shape)
            return f"{name} is {shapes[0]} in the checkpoint, and {shapes[1]} in the network"
    return None


def format_names(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(names[:_MAX_NAMES]) + more
