"""Stable-Baselines3's MLP policies."""

from __future__ import annotations

from ckptconv.policy.graph import Value
from ckptconv.policy.lowering import layers
from ckptconv.policy.lowering.actions import (
    DETERMINISTIC,
    GAUSSIAN,
    HIGHEST_LOG_STD,
    LOWEST_LOG_STD,
    SQUASHED,
    Distribution,
    Outputs,
)
from ckptconv.policy.lowering.context import Context, Networks
from ckptconv.policy.lowering.settings import Settings
from ckptconv.policy.refusals import CannotRun

_ACTOR_CRITIC = ("PPO", "A2C")


def _distribution(algorithm: str, settings: Settings) -> Distribution:
    if settings.is_set("use_sde"):
        raise CannotRun("its state-dependent exploration (use_sde) is not implemented")
    if algorithm == "SAC":
        return SQUASHED
    if algorithm == "TD3":
        return DETERMINISTIC
    return GAUSSIAN


def _lower(context: Context) -> Outputs:
    obs = context.observation.single_array()
    if context.algorithm in _ACTOR_CRITIC:
        return _actor_critic(context, obs)
    if context.algorithm == "DQN":
        return Outputs(_mlp(context, obs, "q_net.q_net.", has_output_layer=True))
    if context.algorithm == "TD3":
        return _td3(context, obs)
    return _sac(context, obs)


def _actor_critic(context: Context, obs: Value) -> Outputs:
    graph = context.graph
    features = _mlp(context, obs, "mlp_extractor.policy_net.", has_output_layer=False)
    output = layers.linear(graph, features, "action_net")
    dist_inputs = layers.with_free_log_std(graph, output, "log_std")
    if not context.with_value:
        return Outputs(dist_inputs)
    value_features = _mlp(context, obs, "mlp_extractor.value_net.", has_output_layer=False)
    value = layers.linear(graph, value_features, "value_net")
    return Outputs(dist_inputs, value=graph.reshape(value, ()))


def _td3(context: Context, obs: Value) -> Outputs:
    output = _mlp(context, obs, "actor.mu.", has_output_layer=True)
    action = context.graph.op("tanh", output)
    if not context.with_value:
        return Outputs(action, DETERMINISTIC)
    return Outputs(action, DETERMINISTIC, value=_q_values(context, obs, action))


def _sac(context: Context, obs: Value) -> Outputs:
    graph = context.graph
    features = _mlp(context, obs, "actor.latent_pi.", has_output_layer=False)
    mean = layers.linear(graph, features, "actor.mu")
    log_std = layers.linear(graph, features, "actor.log_std")
    log_std = graph.clip(log_std, LOWEST_LOG_STD, HIGHEST_LOG_STD)
    dist_inputs = graph.concat([mean, log_std])
    if not context.with_value:
        return Outputs(dist_inputs, SQUASHED)
    greedy_action = graph.op("tanh", mean)
    return Outputs(dist_inputs, SQUASHED, value=_q_values(context, obs, greedy_action))


def _q_values(context: Context, obs: Value, action: Value) -> Value | None:
    """Join each critic's value of the action, or return None if no critic was saved."""
    graph = context.graph
    q_values = []
    for index in layers.indexes_after(graph, "critic.qf"):
        inputs = graph.concat([obs, action])
        q_values.append(_mlp(context, inputs, f"critic.qf{index}.", has_output_layer=True))
    return graph.concat(q_values) if q_values else None


def _mlp(context: Context, x: Value, prefix: str, *, has_output_layer: bool) -> Value:
    """Apply the linear layers under `prefix`. All but an output layer have an activation."""
    graph = context.graph
    default_activation = "tanh" if context.algorithm in _ACTOR_CRITIC else "relu"
    indexes = layers.indexes_after(graph, prefix)
    for index in indexes:
        x = layers.linear(graph, x, f"{prefix}{index}")
        is_output_layer = has_output_layer and index == indexes[-1]
        if not is_output_layer:
            activation = context.settings.get("activation_fn", default_activation)
            x = layers.activate(graph, x, activation)
    return x


NETWORKS = Networks(
    algorithms=(*_ACTOR_CRITIC, "SAC", "TD3", "DQN"),
    algorithm_by_prefix={"q_net.": "DQN", "actor.log_std": "SAC", "actor.": "TD3"},
    distribution=_distribution,
    lower=_lower,
    unused_weights=(
        r"(mlp_extractor\.value_net|value_net|critic)\..*",  # value functions
        r"\w+_target\..*",  # target networks
    ),
)
