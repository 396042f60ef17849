"""The lowering of the new API's built-in RLModules: an encoder, then a head for each output."""

from __future__ import annotations

import numpy as np

from ckptconv.core.arrays import to_numpy
from ckptconv.errors import UsageError
from ckptconv.frameworks.rllib.action_scaling import scale_action
from ckptconv.frameworks.rllib.conv_filters import read_filters
from ckptconv.frameworks.rllib.example_spaces import guess_widths
from ckptconv.frameworks.rllib.q_values import compute_q_values
from ckptconv.policy.graph import Graph, Value
from ckptconv.policy.lowering import convolutions, layers
from ckptconv.policy.lowering.actions import GAUSSIAN, Distribution, Outputs
from ckptconv.policy.lowering.context import Builder, Context, Lowering
from ckptconv.policy.lowering.settings import Settings
from ckptconv.policy.refusals import CannotRun

_LAYER_NORM_EPS = 1e-3
MASKED_PPO = "PPO with action masking"
_MASKED_LOGIT = -3.4e38  # about the lowest float32, which RLlib adds in place of minus infinity
_LAST_VERSION_CENTRING_OVER_ACTIONS = (2, 40)
_SAC_FAMILY = ("SAC", "CQL")


def _get_distribution(algorithm: str, settings: Settings) -> Distribution:
    if algorithm in _SAC_FAMILY:  # RLlib's greedy SAC skips the tanh that sampling applies
        return Distribution(tanh_when_sampling=True)
    return GAUSSIAN


def _lower(context: Context) -> Outputs:
    if context.algorithm == "DQN":
        return _lower_dqn(context)
    if context.algorithm in _SAC_FAMILY:
        return _lower_sac(context)
    if context.algorithm == MASKED_PPO:
        return _lower_masked_actor_critic(context)
    obs = context.observation.require_single_array()
    if context.algorithm == "BC" and layers.has_prefix(context.graph, "_pi_head."):
        features = _apply_encoder(context, obs, "_encoder.")
        return Outputs(_apply_policy_head(context, features, "_pi_head."))
    return _lower_actor_critic(context, obs, action_mask=None)


def _lower_masked_actor_critic(context: Context) -> Outputs:
    observation = context.observation
    obs_path, mask_path = ("observations",), ("action_mask",)
    if observation.values.keys() != {obs_path, mask_path}:
        raise CannotRun(
            f"action masking needs observations and action_mask, not {observation.space}"
        )
    obs, mask = observation.values[obs_path], observation.values[mask_path]
    return _lower_actor_critic(context, obs, action_mask=mask)


def _lower_actor_critic(context: Context, obs: Value, action_mask: Value | None) -> Outputs:
    """Lower a policy head and a value head, which share an encoder or have one each."""
    graph = context.graph
    is_shared = layers.has_prefix(graph, "encoder.encoder.")
    encoder_prefix = "encoder.encoder." if is_shared else "encoder.actor_encoder."
    features = _apply_encoder(context, obs, encoder_prefix)
    dist_inputs = _apply_policy_head(context, features, "pi.")
    if action_mask is not None:
        dist_inputs = _mask_logits(graph, dist_inputs, action_mask)
    if not context.with_value or not layers.has_prefix(graph, "vf."):
        return Outputs(dist_inputs)
    if not is_shared:
        features = _apply_encoder(context, obs, "encoder.critic_encoder.", state_prefix="critic_")
    value = _apply_head(context, features, "vf.")
    return Outputs(dist_inputs, value=graph.reshape(value, ()))


def _mask_logits(graph: Graph, logits: Value, mask: Value) -> Value:
    """Mask out the actions whose mask is 0, by adding the mask's logarithm to the logits."""
    log_mask = graph.op("log", graph.reshape(mask, logits.shape))
    return graph.add(logits, graph.clip(log_mask, _MASKED_LOGIT, np.inf))


def _lower_dqn(context: Context) -> Outputs:
    """Lower the advantage head (af) and, in a dueling network, the value head (vf)."""
    features = _apply_encoder(context, context.observation.require_single_array(), "encoder.")
    advantages = _apply_head(context, features, "af.")
    is_distributional = advantages.size > sum(context.actions.sizes)
    is_dueling = layers.has_prefix(context.graph, "vf.")
    if is_dueling and is_distributional and not _is_centred_over_actions(context.settings):
        is_dueling = False  # V and the mean then shift all atoms alike, and so they cancel
    value = _apply_head(context, features, "vf.") if is_dueling else None
    return Outputs(compute_q_values(context, advantages, value))


def _is_centred_over_actions(settings: Settings) -> bool:
    """Return whether a distributional network centres advantages over actions, not over atoms."""
    version = settings.policy_spec.version
    if version and "dueling_mean" not in settings.overrides:
        return version <= _LAST_VERSION_CENTRING_OVER_ACTIONS
    axis = settings.get("dueling_mean", "atoms", required=True)
    if axis not in ("actions", "atoms"):
        raise UsageError("--set dueling_mean takes actions (up to Ray 2.40) or atoms.")
    return bool(axis == "actions")


def _lower_sac(context: Context) -> Outputs:
    obs = context.observation.require_single_array()
    features = _apply_encoder(context, obs, "pi_encoder.")
    dist_inputs = _apply_policy_head(context, features, "pi.")
    distribution = _get_distribution(context.algorithm, context.settings)
    values = _lower_sac_q_values(context, obs, dist_inputs) if context.with_value else None
    return Outputs(dist_inputs, distribution, value=values)


def _lower_sac_q_values(context: Context, obs: Value, dist_inputs: Value) -> Value | None:
    """Concatenate each Q-network's value of the greedy action. Return None if none was saved."""
    graph = context.graph
    critics = [name for name in ("qf", "qf_twin") if layers.has_prefix(graph, f"{name}.")]
    if not critics:
        return None
    action = None  # a discrete Q-network takes no action, and outputs a value for each one
    if not context.actions.sizes:
        mean = graph.slice(dist_inputs, 0, dist_inputs.size // 2)
        action = graph.clip(mean, -1, 1)
    values = []
    for name in critics:
        features = _apply_q_encoder(context, obs, action, f"{name}_encoder.")
        values.append(_apply_head(context, features, f"{name}."))
    return graph.concat(values)


def _apply_q_encoder(context: Context, obs: Value, action: Value | None, prefix: str) -> Value:
    graph = context.graph
    if layers.has_prefix(graph, f"{prefix}base_encoders."):
        return _apply_fusion_encoder(context, obs, action, prefix)
    if action is None:
        return _apply_encoder(context, obs, prefix)
    return _apply_encoder(context, graph.concat([graph.flatten(obs), action]), prefix)


def _apply_fusion_encoder(context: Context, obs: Value, action: Value | None, prefix: str) -> Value:
    """Encode each input separately and feed both to every later layer, as newer Ray does."""
    graph = context.graph
    encoded = []
    if action is not None:
        encoded.append(_apply_encoder(context, action, f"{prefix}base_encoders.actions."))
    encoded.append(_apply_encoder(context, obs, f"{prefix}base_encoders.obs."))
    joined = graph.concat(encoded)

    activation = context.settings.get("fusionnet_activation", "tanh")
    inputs = joined
    for index in layers.list_layer_indexes(graph, f"{prefix}fusion_layers."):
        hidden = layers.linear(graph, inputs, f"{prefix}fusion_layers.{index}")
        hidden = layers.activate(graph, hidden, activation)
        inputs = graph.concat([hidden, joined])
    output = layers.linear(graph, inputs, f"{prefix}output_layer")
    return layers.activate(graph, output, activation)


def _apply_encoder(context: Context, x: Value, prefix: str, state_prefix: str = "") -> Value:
    """Apply the encoder at `prefix`: an LSTM, CNN or MLP, depending on its weights' names."""
    graph = context.graph
    if layers.has_prefix(graph, f"{prefix}lstm."):
        if layers.has_prefix(graph, f"{prefix}tokenizer."):
            x = _apply_encoder(context, x, f"{prefix}tokenizer.")
        return layers.lstm(graph, x, f"{prefix}lstm", state_prefix)
    if layers.list_layer_indexes(graph, f"{prefix}net.0.cnn."):
        return _apply_cnn(context, x, f"{prefix}net.0.cnn.")
    return _apply_mlp(context, x, f"{prefix}net.mlp.", is_head=False)


def _apply_cnn(context: Context, image: Value, prefix: str) -> Value:
    """Apply the convolutions under `prefix`, and flatten the result with its channels last."""
    graph, settings = context.graph, context.settings
    indexes = layers.list_layer_indexes(graph, prefix)
    filters = read_filters(settings.get("conv_filters", None), image, len(indexes))
    x = convolutions.channels_first(graph, image)
    for index, layer in zip(indexes, filters, strict=True):
        name = f"{prefix}{index}"
        x = convolutions.conv(graph, x, name, stride=layer.stride, is_padded=layer.is_padded)
        x = layers.activate(graph, x, settings.get("conv_activation", "relu"))
    return graph.flatten(convolutions.channels_last(graph, x))


def _apply_policy_head(context: Context, features: Value, prefix: str) -> Value:
    """Apply the head that outputs dist_inputs, and clip log standard deviations as RLlib does."""
    graph = context.graph
    output = _apply_head(context, features, prefix)
    output = layers.append_free_log_std(graph, output, f"{prefix}log_std")

    is_gaussian = context.actions.kind == "Box" and context.algorithm not in _SAC_FAMILY
    has_two_halves = output.size % 2 == 0  # means, and then log standard deviations
    if not is_gaussian or not has_two_halves:
        return output
    saved_limit = graph.available.get(f"{prefix}log_std_clip_param_const")
    if saved_limit is None or saved_limit.numel != 1:
        return output
    limit = to_numpy(saved_limit).item()
    context.settings.record("log_std_clip_param", limit, "the weights")
    bounds = np.repeat([np.inf, limit], output.size // 2)  # the means have no limit
    return graph.clip(output, -bounds, bounds)


def _apply_head(context: Context, features: Value, prefix: str) -> Value:
    return _apply_mlp(context, features, f"{prefix}net.mlp.", is_head=True)


def _apply_mlp(context: Context, x: Value, prefix: str, *, is_head: bool) -> Value:
    """Apply the linear layers and LayerNorms under `prefix`, with their activations.

    An activation follows each linear layer, or its LayerNorm if it has one, except at the end of
    a head. Activations have no weights but do take up an index, so the indexes have gaps.
    """
    graph = context.graph
    names = [f"{prefix}{index}" for index in layers.list_layer_indexes(graph, prefix)]
    if not names:
        raise CannotRun(f"its weights lack {prefix}0.weight")
    for name, next_name in zip(names, [*names[1:], None], strict=True):
        if _is_layer_norm(graph, name):
            x = layers.layer_norm(graph, x, name, _LAYER_NORM_EPS)
        else:
            x = layers.linear(graph, x, name)
        is_head_output = is_head and next_name is None
        precedes_norm = next_name is not None and _is_layer_norm(graph, next_name)
        if not is_head_output and not precedes_norm:
            x = layers.activate(graph, x, _get_mlp_activation(context.settings, is_head))
    return x


def _is_layer_norm(graph: Graph, name: str) -> bool:
    """Return whether a layer is a LayerNorm, the only kind whose weight has one dimension."""
    weight = graph.available.get(f"{name}.weight")
    return weight is not None and len(weight.shape) == 1


def _get_mlp_activation(settings: Settings, is_head: bool) -> object:
    if is_head:
        return settings.get("head_fcnet_activation", "relu")
    return settings.get("fcnet_activation", "tanh")


LOWERING = Lowering(
    algorithms=("PPO", "APPO", "BC", "DQN", *_SAC_FAMILY, MASKED_PPO),
    algorithm_by_prefix={"af.": "DQN", "pi_encoder.": "SAC", "_pi_head.": "BC"},
    distribution=_get_distribution,
    lower=_lower,
    scale=scale_action,
    builder=Builder("rllib_modules", ("ray.rllib",), "rllib_pickles"),
    guess_widths=guess_widths,
    unused_weights=(
        r"(encoder\.critic_encoder\.|vf\.|qf).*",  # value functions
        r"(_?target_|_old_|old_).*",  # target networks
        r".*log_std_clip_param_const",  # it becomes a constant, where it applies
    ),
)
