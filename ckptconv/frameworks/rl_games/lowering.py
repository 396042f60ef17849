"""Lowering rl_games' actor_critic network: an MLP with an optional LSTM or GRU, and its heads."""

from __future__ import annotations

from ckptconv.core.spaces import Space
from ckptconv.policy.graph import Graph, Value
from ckptconv.policy.lowering import layers, vectors
from ckptconv.policy.lowering.actions import GAUSSIAN, Outputs, rescale_to_bounds
from ckptconv.policy.lowering.context import Builder, Context, Lowering
from ckptconv.policy.lowering.fallbacks import NetworkWidths
from ckptconv.policy.lowering.settings import Settings
from ckptconv.policy.refusals import CustomNetwork, NeedsSettings

NETWORK = "a2c_network"
MLP = f"{NETWORK}.actor_mlp"
RNNS = (f"{NETWORK}.rnn.rnn", f"{NETWORK}.a_rnn.rnn")  # the second where the critic is separate

_LAYER_NORM_EPSILON = 1e-5
_MIN_STD = 1e-6
_SPARE_WEIGHTS = r"(_orig_mod\.)?(\w+_mean_std\..*|a2c_network\.(value|critic_|c_|_disc_).*)"


def _lower(context: Context) -> Outputs:
    graph, settings = context.graph, context.settings
    x = observation = context.observation.require_single_array()
    rnn = next((name for name in RNNS if layers.has_prefix(graph, f"{name}.")), None)
    if rnn is None:
        return _add_heads(graph, _add_mlp(graph, x, settings), settings)

    is_first = _is_rnn_first(graph, rnn, observation.size, settings)
    if not is_first:
        x = _add_mlp(graph, x, settings)
        if settings.switch("concat_input", False):
            x = graph.concat([x, observation])
    x = layers.recur(graph, x, rnn)
    for name in (f"{NETWORK}.layer_norm", f"{NETWORK}.a_layer_norm"):
        if graph.has(f"{name}.weight"):
            x = layers.layer_norm(graph, x, name, _LAYER_NORM_EPSILON)
    if settings.switch("concat_output", False):
        x = graph.concat([x, observation])
    return _add_heads(graph, _add_mlp(graph, x, settings) if is_first else x, settings)


def _is_rnn_first(graph: Graph, rnn: str, size: int, settings: Settings) -> bool:
    """Return whether the RNN comes before the MLP: as stated, or else as only one order fits."""
    rnn_fits = vectors.get_size(graph.available, -1, f"{rnn}.weight_ih_l0") == size
    mlp_fits = vectors.get_size(graph.available, -1, f"{MLP}.0.weight") == size
    # Without a normalizer, the observation's size was itself taken from one of the two.
    is_proven = rnn_fits != mlp_fits and graph.has("running_mean_std.running_mean")
    if settings.peek("before_mlp") is None and is_proven:
        return bool(settings.record("before_mlp", rnn_fits, "the weights' shapes"))
    return bool(settings.get("before_mlp", False, required=True))


def _add_mlp(graph: Graph, x: Value, settings: Settings) -> Value:
    """Add the MLP, every layer of which is activated."""
    if not layers.has_prefix(graph, f"{MLP}."):
        return x
    activation = settings.get("activation", "elu", required=True)
    if layers.has_prefix(graph, f"{MLP}.linears."):  # D2RL feeds the input to every layer
        start = x
        for index in layers.list_layer_indexes(graph, f"{MLP}.linears."):
            inputs = graph.concat([x, start]) if index else x
            x = layers.linear(graph, inputs, f"{MLP}.linears.{index}")
            x = layers.activate(graph, x, activation)
        return x
    position = 0
    for index in layers.list_layer_indexes(graph, f"{MLP}."):
        name = f"{MLP}.{index}"
        if index != position:
            raise CustomNetwork(f"its {MLP} has layers that rl_games doesn't build")
        weight = graph.available.get(f"{name}.weight")
        if weight is not None and len(weight.shape) == 1:
            x = layers.layer_norm(graph, x, name, _LAYER_NORM_EPSILON)
            position += 1
        else:
            x = layers.activate(graph, layers.linear(graph, x, name), activation)
            position += 2  # the activation has a number too
    return x


def _add_heads(graph: Graph, x: Value, settings: Settings) -> Outputs:
    if graph.has(f"{NETWORK}.logits.weight"):
        return Outputs(layers.linear(graph, x, f"{NETWORK}.logits"))
    if heads := layers.list_layer_indexes(graph, f"{NETWORK}.logits."):
        logits = [layers.linear(graph, x, f"{NETWORK}.logits.{index}") for index in heads]
        return Outputs(graph.concat(logits))
    means = layers.linear(graph, x, f"{NETWORK}.mu")
    means = layers.activate(graph, means, settings.get("mu_activation", "None"))
    if graph.has(f"{NETWORK}.sigma"):
        sigma = graph.add(graph.mul(means, 0), graph.weight(f"{NETWORK}.sigma", means.size))
    else:
        sigma = layers.linear(graph, x, f"{NETWORK}.sigma")
    sigma = layers.activate(graph, sigma, settings.peek_value("sigma_activation"))
    if settings.peek_value("model") == "continuous_a2c":  # where it is no logarithm
        sigma = graph.op("log", graph.clip(sigma, _MIN_STD, 1 / _MIN_STD))
    return Outputs(graph.concat([means, sigma]))


def _scale(context: Context, action: Value, box: Space) -> Value:
    """Stretch [-1, 1] to the bounds as the player does, or clip as Isaac Lab's wrapper does."""
    graph = context.graph
    if not context.settings.switch("clip_actions", True):
        return graph.clip(action, box.low, box.high)
    if not box.is_bounded:
        example = {"action_space": f"Box(-1, 1, {box.shape})"}
        raise NeedsSettings(example, "it stretches its actions to bounds that no file records")
    return rescale_to_bounds(graph, graph.clip(action, -1, 1), box)


def _guess_widths(graph: Graph, settings: Settings) -> NetworkWidths:
    inputs = vectors.get_size(graph.available, -1, f"{MLP}.0.weight")
    outputs = vectors.get_size(graph.available, 0, f"{NETWORK}.mu.weight")
    return NetworkWidths(inputs or 1, outputs or 1, action_range=1)


LOWERING = Lowering(
    algorithms=("PPO",),
    distribution=lambda algorithm, settings: GAUSSIAN,
    lower=_lower,
    unused_weights=(_SPARE_WEIGHTS,),
    scale=_scale,
    builder=Builder("plain_modules", may_be_forked=True, spare_weights=_SPARE_WEIGHTS),
    guess_widths=_guess_widths,
)
