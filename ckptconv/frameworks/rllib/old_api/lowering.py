"""The lowering of old-API policies: the heads that each algorithm adds to a built-in model."""

from __future__ import annotations

from ckptconv.frameworks.rllib.action_scaling import scale_action
from ckptconv.frameworks.rllib.example_spaces import guess_widths
from ckptconv.frameworks.rllib.old_api import tf_policies, tf_unnamed
from ckptconv.frameworks.rllib.old_api.model_settings import (
    SAC_FAMILY,
    get_sac_actor_settings,
    get_sac_critic_settings,
    require_noise_disabled,
)
from ckptconv.frameworks.rllib.old_api.torch_networks import LAYER_NORM_EPS, StockModel, dense
from ckptconv.frameworks.rllib.q_values import append_greedy_action, compute_q_values
from ckptconv.policy.graph import Graph, Value
from ckptconv.policy.lowering import layers
from ckptconv.policy.lowering.actions import (
    DETERMINISTIC,
    GAUSSIAN,
    SQUASHED,
    Distribution,
    Outputs,
)
from ckptconv.policy.lowering.context import Builder, Context, Lowering
from ckptconv.policy.lowering.settings import Settings
from ckptconv.policy.refusals import CannotRun

_ACTOR_CRITIC = ("PPO", "APPO", "IMPALA", "A2C", "PG", "MARWIL")
_STOCK_MODEL_PREFIXES = ("_hidden_layers.", "_convs.", "_logits.", "post_fc_stack.")


def _get_distribution(algorithm: str, settings: Settings) -> Distribution:
    custom = settings.peek_value("custom_action_dist")
    if custom:
        raise CannotRun(f"the action distribution {custom} is code that we don't run")
    if algorithm in SAC_FAMILY and settings.switch("normalize_actions", True):
        if settings.is_set("_use_beta_distribution"):
            raise CannotRun("SAC's Beta distribution is not implemented")
        return SQUASHED
    return DETERMINISTIC if algorithm == "DDPG" else GAUSSIAN


def _lower(context: Context) -> Outputs:
    distribution = _get_distribution(context.algorithm, context.settings)
    if _is_tensorflow(context):
        return tf_policies.lower(context, distribution)
    if context.algorithm in _ACTOR_CRITIC:
        return _lower_actor_critic(context)
    if context.algorithm == "DQN":
        return _lower_dqn(context)
    if context.algorithm == "DDPG":
        return _lower_ddpg(context)
    return _lower_sac(context, distribution)


def _is_tensorflow(context: Context) -> bool:
    has_kernels = any(name.endswith("/kernel") for name in context.graph.available)
    if has_kernels or context.graph.has(tf_unnamed.FIRST_KEY):
        return True
    return not context.settings.policy_spec.is_torch


def _lower_actor_critic(context: Context) -> Outputs:
    model = StockModel(context)
    dist_inputs = model.output()
    return Outputs(dist_inputs, value=model.value() if context.with_value else None)


def _lower_dqn(context: Context) -> Outputs:
    """Lower a built-in model, then an advantage head and, in a dueling network, a value head."""
    graph = context.graph
    trunk = StockModel(context).output()
    if not layers.has_prefix(graph, "advantage_module."):
        return _lower_dqn_without_head_weights(context, trunk)

    advantages = _apply_dqn_head(context, trunk, module="advantage_module", letter="A")
    value = None
    if graph.has("value_module.V._model.0.weight") or graph.has("value_module.V.w"):
        value = _apply_dqn_head(context, trunk, module="value_module", letter="V")
    return Outputs(compute_q_values(context, advantages, value))


def _lower_dqn_without_head_weights(context: Context, trunk: Value) -> Outputs:
    """Lower a DQN with hiddens=[], whose heads are both the identity, or a SimpleQ.

    SimpleQ has no `hiddens` setting, and no heads at all.
    """
    has_heads = context.settings.peek("hiddens") is not None
    if not context.settings.switch("dueling", default=has_heads):
        return Outputs(trunk)
    return Outputs(context.graph.add(context.graph.subtract_mean(trunk), trunk))


def _apply_dqn_head(context: Context, x: Value, *, module: str, letter: str) -> Value:
    """Apply the advantage head, whose layers' names have the letter A, or the value head (V)."""
    graph = context.graph
    for index in layers.list_layer_indexes(graph, f"{module}.dueling_{letter}_"):
        x = _apply_dqn_layer(context, x, f"{module}.dueling_{letter}_{index}")
        x = graph.op("relu", x)
        x = _layer_norm_if_saved(graph, x, f"{module}.LayerNorm_{letter}_{index}")
    return _apply_dqn_layer(context, x, f"{module}.{letter}")


def _apply_dqn_layer(context: Context, x: Value, name: str) -> Value:
    """Apply a dense layer, or a noisy one without its noise if the user has asked for that."""
    graph = context.graph
    is_noisy = graph.has(f"{name}.sigma_w")
    if not is_noisy:
        return dense(graph, x, name)
    require_noise_disabled(context.settings)
    return layers.affine(graph, x, f"{name}.w", f"{name}.b", transposed=True)


def _layer_norm_if_saved(graph: Graph, x: Value, name: str) -> Value:
    """Apply the LayerNorm that parameter noise adds after an activation, if there is one."""
    if not graph.has(f"{name}.weight"):
        return x
    return layers.layer_norm(graph, x, name, LAYER_NORM_EPS)


def _lower_sac(context: Context, distribution: Distribution) -> Outputs:
    actor = StockModel(context, "action_model.", get_sac_actor_settings(context.settings))
    dist_inputs = actor.output()
    values = _lower_sac_q_values(context, dist_inputs, distribution) if context.with_value else None
    return Outputs(dist_inputs, distribution, value=values)


def _lower_sac_q_values(
    context: Context, dist_inputs: Value, distribution: Distribution
) -> Value | None:
    """Concatenate each Q-network's value of the greedy action. Return None if none was saved."""
    graph = context.graph
    prefixes = [name for name in ("q_net.", "twin_q_net.") if layers.has_prefix(graph, name)]
    if not prefixes:
        return None
    obs = graph.flatten(context.observation.require_single_array())
    inputs = append_greedy_action(context, obs, dist_inputs, distribution)
    if not graph.has("q_net._logits._model.0.weight"):
        raise CannotRun("its Q-networks are not fully connected: leave out --with-value")

    settings = get_sac_critic_settings(context.settings)
    critics = [StockModel(context, prefix, settings) for prefix in prefixes]
    return graph.concat([critic.fully_connected(inputs) for critic in critics])


def _lower_ddpg(context: Context) -> Outputs:
    """Lower DDPG or TD3, whose actor and Q-networks may share a built-in model as their trunk."""
    graph = context.graph
    if layers.has_prefix(graph, _STOCK_MODEL_PREFIXES):
        trunk = StockModel(context).output()
    else:
        trunk = graph.flatten(context.observation.require_single_array())
    action = _lower_ddpg_actor(context, trunk)
    values = _lower_ddpg_q_values(context, trunk, action) if context.with_value else None
    return Outputs(action, DETERMINISTIC, value=values)


def _lower_ddpg_actor(context: Context, x: Value) -> Value:
    graph = context.graph
    for index in layers.list_layer_indexes(graph, "policy_model.action_"):
        activation = context.settings.get("actor_hidden_activation", "relu")
        x = dense(graph, x, f"policy_model.action_{index}", activation)
        x = _layer_norm_if_saved(graph, x, f"policy_model.LayerNorm_A_{index}")
    x = dense(graph, x, "policy_model.action_out")

    squash_prefix = "policy_model.action_out_squashed."
    if not layers.has_prefix(graph, squash_prefix):
        return x
    action_range = graph.weight(f"{squash_prefix}action_range", x.size)
    low = graph.weight(f"{squash_prefix}low_action", x.size)
    fraction = graph.op("sigmoid", graph.mul(x, 2))
    return graph.add(graph.mul(fraction, action_range), low)


def _lower_ddpg_q_values(context: Context, trunk: Value, action: Value) -> Value | None:
    """Concatenate each Q-network's value of the action. Return None if none was saved."""
    graph = context.graph
    values = []
    for name in ("q", "twin_q"):
        if not layers.has_prefix(graph, f"{name}_model."):
            continue
        x = graph.concat([trunk, action])
        hidden_prefix = f"{name}_model.{name}_hidden_"
        for index in layers.list_layer_indexes(graph, hidden_prefix):
            activation = context.settings.get("critic_hidden_activation", "relu")
            x = dense(graph, x, f"{hidden_prefix}{index}", activation)
        values.append(dense(graph, x, f"{name}_model.{name}_out"))
    return graph.concat(values) if values else None


LOWERING = Lowering(
    algorithms=(*_ACTOR_CRITIC, "DQN", *SAC_FAMILY, "DDPG"),
    algorithm_by_prefix={
        "advantage_module.": "DQN",
        "action_model.": "SAC",
        "policy_model.": "DDPG",
    },
    distribution=_get_distribution,
    lower=_lower,
    scale=scale_action,
    builder=Builder(
        "rllib_models",
        ("ray.rllib",),
        "rllib_pickles",
        takes_original_space=True,
        policy_class_picks_action=True,
    ),
    guess_widths=guess_widths,
    unused_weights=(
        # Value functions and Q-networks.
        r".*(_value_branch|value_layer|value_module\.).*",
        r"(.*/)?(fc_value_\w+|conv_value_\w+|value_out\w*|values|(twin_)?q_(hidden_\w+|out))/.*",
        r".*/(fc_\w+|conv\w+|post_fcnet_\w+|dense\w*|logits_[0-9]+)/(kernel|bias)",
        r"(twin_)?q_(net|model)\..*",
        r".*/(actor_hidden_[0-9]+|actor_out|LayerNorm_[0-9]+)_1/.*",  # DDPG's target network
        # Exploration: curiosity, the noise of noisy layers, and SAC's temperature.
        r".*(_curiosity_|[._]sigma_[wb]$).*",
        r"(.*/)?log_alpha|target_entropy",
        r".*\.inverse_freq",  # attention's positional encoding, which becomes a constant
        # TensorFlow's optimizer state and schedules.
        r".*/(Adam|beta[12]_power|RMSProp|kl_coeff|lr|entropy_coeff|timestep).*",
        # The submodels of a ComplexInputNetwork, listed by their position.
        r"(.*\.)?(cnns|one_hot|flatten)\.[0-9]+\..*",
        # tf2's unnamed weights, which include the value function's.
        r"weights\.[0-9]+",
    ),
)
