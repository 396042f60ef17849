"""Stable-Baselines3's MLP policies."""

from __future__ import annotations

from ckptconv.policy.graph import Graph, Value
from ckptconv.policy.lowering import layers
from ckptconv.policy.lowering.actions import (
    DETERMINISTIC,
    GAUSSIAN,
    SQUASHED,
    Distribution,
    Outputs,
)
from ckptconv.policy.lowering.context import Context, Networks
from ckptconv.policy.lowering.settings import Settings
from ckptconv.policy.refusals import CannotRun


def _algorithm_of(g: Graph) -> str:
    marks = {"q_net.": "DQN", "actor.log_std": "SAC", "actor.": "TD3"}
    return next((name for mark, name in marks.items() if layers.has_prefix(g, mark)), "PPO")


def _distribution(algorithm: str, settings: Settings) -> Distribution:
    if settings.is_set("use_sde"):
        raise CannotRun("its state-dependent exploration (use_sde) is not implemented")
    return {"SAC": SQUASHED, "TD3": DETERMINISTIC}.get(algorithm, GAUSSIAN)


def _mlp(c: Context, x: Value, prefix: str, has_output_layer: bool) -> Value:
    default = "tanh" if c.algorithm in ("PPO", "A2C") else "relu"
    indexes = layers.numbers(c.graph, prefix)
    for index in indexes:
        x = layers.linear(c.graph, x, f"{prefix}{index}")
        if not has_output_layer or index != indexes[-1]:
            x = layers.activate(c.graph, x, c.settings.get("activation_fn", default))
    return x


def _lower(c: Context) -> Outputs:
    g, x = c.graph, c.observation.only
    if c.algorithm == "DQN":
        return Outputs(_mlp(c, x, "q_net.q_net.", True))
    if c.algorithm in ("PPO", "A2C"):
        output = layers.linear(g, _mlp(c, x, "mlp_extractor.policy_net.", False), "action_net")
        output = layers.with_free_log_std(g, output, "log_std")
        if not c.with_value:
            return Outputs(output)
        value = layers.linear(g, _mlp(c, x, "mlp_extractor.value_net.", False), "value_net")
        return Outputs(output, value=g.reshape(value, ()))
    if c.algorithm == "TD3":
        output = action = g.op("tanh", _mlp(c, x, "actor.mu.", True))
    else:
        features = _mlp(c, x, "actor.latent_pi.", False)
        mean, log_std = (layers.linear(g, features, f"actor.{name}") for name in ("mu", "log_std"))
        output = g.concat([mean, g.clip(log_std, -20, 2)])
        action = g.op("tanh", mean) if c.with_value else mean
    critics = layers.numbers(g, "critic.qf") if c.with_value else []
    values = [_mlp(c, g.concat([x, action]), f"critic.qf{index}.", True) for index in critics]
    return Outputs(
        output, _distribution(c.algorithm, c.settings), g.concat(values) if values else None
    )


NETWORKS = Networks(
    ("PPO", "A2C", "SAC", "TD3", "DQN"),
    _algorithm_of,
    _distribution,
    _lower,
    r"(mlp_extractor\.value_net|value_net|critic|\w+_target)\..*",
)
