"""Lowering rsl_rl's networks: an optional LSTM or GRU, an MLP, and the action's distribution."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ckptconv.errors import UsageError
from ckptconv.frameworks.isaac_lab.lowering import clip_action, compute_beta_mean
from ckptconv.policy.graph import Graph, Value
from ckptconv.policy.lowering import layers, vectors
from ckptconv.policy.lowering.actions import (
    DETERMINISTIC,
    GAUSSIAN,
    SQUASHED,
    Distribution,
    Outputs,
)
from ckptconv.policy.lowering.context import Builder, Context, Lowering
from ckptconv.policy.lowering.settings import Settings

DEVIATIONS = ("std", "log_std", "distribution.std_param", "distribution.log_std_param")
SCALE, OFFSET = "distribution.range_scale", "distribution.range_offset"  # SAC's

_DISTRIBUTIONS = ("std", "log_std", "beta", "none")
_DISTRIBUTION_EXPLANATION = (
    "The second half of its last layer may be deviations (std), their logarithms (log_std), a Beta "
    "distribution's (beta), or more actions (none)"
)
_SPARE_WEIGHTS = (
    r"(critic|teacher|memory_[ct]|(actor_|student_)?obs_normalizer)[._].*|(log_)?std"
    r"|distribution\.(log_)?std_param"
)
_Range = tuple[float, float]
_STD_RANGE = (1e-6, 1e6)
_SAC_STD_RANGE = (math.exp(-5), math.exp(2))


@dataclass(frozen=True)
class Names:
    """The prefixes of the acting network's weights. The defaults are those since release 4."""

    mlp: str = "mlp"
    rnn: str = "rnn.rnn"
    normalizer: str = "obs_normalizer"

    @classmethod
    def of_joint_model(cls, role: str) -> Names:
        return cls(role, f"memory_{role[0]}.rnn", f"{role}_obs_normalizer")


def make_lowering(names: Names) -> Lowering:
    return Lowering(
        algorithms=("PPO", "SAC", "Distillation"),
        distribution=_get_distribution,
        lower=partial(_lower, names),
        unused_weights=(r"(?!mlp\.|actor\.|student\.|memory_[as]\.|rnn\.).*",),
        scale=clip_action,
        builder=Builder("rsl_rl_forks", may_be_forked=True, spare_weights=_SPARE_WEIGHTS),
    )


def _get_distribution(algorithm: str, settings: Settings) -> Distribution:
    return replace(SQUASHED, fills_bounds=True) if algorithm == "SAC" else GAUSSIAN


def _lower(names: Names, context: Context) -> Outputs:
    graph, settings = context.graph, context.settings
    x = context.observation.require_single_array()
    if layers.has_prefix(graph, f"{names.rnn}."):
        x = layers.recur(graph, x, names.rnn)
    activation = settings.get("activation", "elu", required=True)
    if activation == "crelu":
        raise UsageError("crelu is relu in rsl_rl 1, and celu since. Give --set activation that.")
    x = layers.sequential(graph, x, names.mlp, activation, activates_last=False)

    if name := next(filter(graph.has, DEVIATIONS), None):
        saved = vectors.read_vector(graph, name, x.size)
        std = np.clip(np.exp(saved) if "log" in name else saved, *_get_std_range(settings))
        return Outputs(layers.append_log_std(graph, x, np.log(std)))
    if graph.has(SCALE):
        return _lower_squashed(graph, x, settings)
    kind = settings.ask("distribution", _DISTRIBUTIONS, _DISTRIBUTION_EXPLANATION)
    return Outputs(x, DETERMINISTIC) if kind == "none" else _lower_halves(graph, x, kind, settings)


def _get_std_range(settings: Settings, default: _Range = _STD_RANGE) -> _Range:
    low, high = vectors.as_range(settings.peek_value("std_range"), default)
    return max(low, _STD_RANGE[0]), max(high, _STD_RANGE[0])


def _lower_squashed(graph: Graph, x: Value, settings: Settings) -> Outputs:
    means, raw = vectors.split_in_two(graph, x)
    low, high = np.log(_get_std_range(settings, _SAC_STD_RANGE))
    log_stds = graph.add(graph.mul(graph.op("tanh", raw), (high - low) / 2), (high + low) / 2)
    return Outputs(graph.concat([means, log_stds]), replace(SQUASHED, fills_bounds=True))


def _lower_halves(graph: Graph, x: Value, kind: str, settings: Settings) -> Outputs:
    first, second = vectors.split_in_two(graph, x)
    if kind == "beta":  # its mean, on [-1, 1]
        mean = graph.sub(graph.mul(compute_beta_mean(graph, first, second), 2), 1)
        return Outputs(mean, replace(DETERMINISTIC, fills_bounds=True))
    std_range = _get_std_range(settings)
    if kind == "log_std":
        log_stds = graph.clip(second, *np.log(std_range))
    else:
        log_stds = graph.op("log", graph.clip(second, *std_range))
    return Outputs(graph.concat([first, log_stds]))
