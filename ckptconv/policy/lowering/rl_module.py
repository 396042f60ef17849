"""The stock RLModules of RLlib's new API."""

from __future__ import annotations

import numpy as np

from ckptconv.core.arrays import to_numpy
from ckptconv.policy.graph import Graph, Value
from ckptconv.policy.lowering import layers
from ckptconv.policy.lowering.actions import GAUSSIAN, Distribution, Outputs
from ckptconv.policy.lowering.context import Context, Networks
from ckptconv.policy.lowering.settings import Settings
from ckptconv.policy.refusals import CannotRun

_LAYER_NORM_EPS = 1e-3
_MASKING = "PPO with action masking"


def _algorithm_of(g: Graph) -> str:
    marks = {"af.": "DQN", "pi_encoder.": "SAC", "_pi_head.": "BC"}
    return next((name for mark, name in marks.items() if layers.has_prefix(g, mark)), "PPO")


def _distribution(algorithm: str, settings: Settings) -> Distribution:
    """RLlib's greedy SAC skips the tanh that sampling applies."""
    return Distribution(tanh_when_sampling=True) if algorithm in ("SAC", "CQL") else GAUSSIAN


def _lower(c: Context) -> Outputs:
    if c.algorithm == "DQN":
        return _dqn(c)
    if c.algorithm in ("SAC", "CQL"):
        return _sac(c)
    g, seen = c.graph, c.observation
    if c.algorithm == "BC" and layers.has_prefix(g, "_pi_head."):
        return Outputs(_policy_head(c, _encoder(c, seen.only, "_encoder."), "_pi_head."))
    if c.algorithm == _MASKING and seen.values.keys() != {("observations",), ("action_mask",)}:
        raise CannotRun(f"action masking needs observations and action_mask, not {seen.space}")
    x = seen.values["observations",] if c.algorithm == _MASKING else seen.only
    is_shared = layers.has_prefix(g, "encoder.encoder.")
    features = _encoder(c, x, "encoder.encoder." if is_shared else "encoder.actor_encoder.")
    logits = _policy_head(c, features, "pi.")
    if c.algorithm == _MASKING:
        mask = g.reshape(seen.values["action_mask",], logits.shape)
        logits = g.add(logits, g.clip(g.op("log", mask), -3.4e38, np.inf))
    if not c.with_value or not layers.has_prefix(g, "vf."):
        return Outputs(logits)
    if not is_shared:
        features = _encoder(c, x, "encoder.critic_encoder.", "critic_")
    return Outputs(logits, value=g.reshape(_head(c, features, "vf."), ()))


def _mlp(c: Context, x: Value, prefix: str, setting: tuple[str, str], is_head: bool) -> Value:
    """The indexes count activations too. A weight with one dimension is a LayerNorm's."""
    g, names = c.graph, [f"{prefix}{index}" for index in layers.numbers(c.graph, prefix)]
    is_norm = [g.has(f"{n}.weight") and len(g.available[f"{n}.weight"].shape) == 1 for n in names]
    if not names:
        raise CannotRun(f"its weights lack {prefix}0.weight")
    for index, name in enumerate(names):
        x = (
            layers.layer_norm(g, x, name, _LAYER_NORM_EPS)
            if is_norm[index]
            else layers.linear(g, x, name)
        )
        is_last = index + 1 == len(names)
        if not (is_head if is_last else is_norm[index + 1]):
            x = layers.activate(g, x, c.settings.get(*setting))
    return x


def _head(c: Context, x: Value, prefix: str) -> Value:
    return _mlp(c, x, f"{prefix}net.mlp.", ("head_fcnet_activation", "relu"), is_head=True)


def _encoder(c: Context, x: Value, prefix: str, state_name: str = "") -> Value:
    g = c.graph
    if layers.has_prefix(g, f"{prefix}lstm."):
        if layers.has_prefix(g, f"{prefix}tokenizer."):
            x = _encoder(c, x, f"{prefix}tokenizer.")
        return layers.lstm(g, x, f"{prefix}lstm", state_name)
    if indexes := layers.numbers(g, f"{prefix}net.0.cnn."):
        filters = layers.conv_filters(c.settings.get("conv_filters", None), x, len(indexes))
        x = layers.channels_first(g, x)
        for index, layer in zip(indexes, filters, strict=True):
            x = layers.conv(g, x, f"{prefix}net.0.cnn.{index}", layer[2], layer[3:4] != ["valid"])
            x = layers.activate(g, x, c.settings.get("conv_activation", "relu"))
        return g.flat(g.transpose(x, 1, 2, 0))
    return _mlp(c, x, f"{prefix}net.mlp.", ("fcnet_activation", "tanh"), is_head=False)


def _policy_head(c: Context, features: Value, prefix: str) -> Value:
    g, constant = c.graph, f"{prefix}log_std_clip_param_const"
    output = layers.with_free_log_std(g, _head(c, features, prefix), f"{prefix}log_std")
    clamps = c.actions.kind == "Box" and c.algorithm not in ("SAC", "CQL") and g.has(constant)
    if not clamps or output.size % 2 or g.available[constant].numel != 1:
        return output
    limit = c.settings.record(
        "log_std_clip_param", to_numpy(g.available[constant]).item(), "the weights"
    )
    bounds = np.repeat([np.inf, limit], output.size // 2)
    return g.clip(output, -bounds, bounds)


def _dqn(c: Context) -> Outputs:
    g, count = c.graph, sum(c.actions.sizes) or 1
    features = _encoder(c, c.observation.only, "encoder.")
    q = _head(c, features, "af.")
    if q.size > count:  # with dueling, V and the mean shift all atoms alike, and so cancel
        bounds = c.settings.number("v_min", -10.0), c.settings.number("v_max", 10.0)
        q = layers.expected_values(g, g.reshape(q, (count, max(2, q.size // count))), *bounds)
    elif layers.has_prefix(g, "vf."):
        q = g.add(g.centred(q), g.reshape(_head(c, features, "vf."), (1,)))
    return Outputs(q)


def _sac(c: Context) -> Outputs:
    g, x = c.graph, c.observation.only
    output = _policy_head(c, _encoder(c, x, "pi_encoder."), "pi.")
    distribution = _distribution(c.algorithm, c.settings)
    critics = [
        name for name in ("qf", "qf_twin") if c.with_value and layers.has_prefix(g, f"{name}.")
    ]
    if not critics:
        return Outputs(output, distribution)
    action = None if c.actions.sizes else g.clip(g.slice(output, 0, output.size // 2), -1, 1)
    values = [
        _head(c, _q_encoder(c, x, action, f"{name}_encoder."), f"{name}.") for name in critics
    ]
    return Outputs(output, distribution, g.concat(values))


def _q_encoder(c: Context, x: Value, action: Value | None, prefix: str) -> Value:
    g = c.graph
    if not layers.has_prefix(g, f"{prefix}base_encoders."):
        return _encoder(c, g.concat([g.flat(x), action]) if action else x, prefix)
    # Later releases encode each input on its own, and feed both to every layer after that.
    streams = {"actions": action, "obs": x}
    joined = g.concat(
        [_encoder(c, v, f"{prefix}base_encoders.{k}.") for k, v in streams.items() if v]
    )
    activation, hidden = c.settings.get("fusionnet_activation", "relu"), None
    for index in layers.numbers(g, f"{prefix}fusion_layers."):
        inputs = g.concat([hidden, joined]) if hidden else joined
        hidden = layers.activate(
            g, layers.linear(g, inputs, f"{prefix}fusion_layers.{index}"), activation
        )
    output = layers.linear(
        g, g.concat([hidden, joined]) if hidden else joined, f"{prefix}output_layer"
    )
    return layers.activate(g, output, activation)


NETWORKS = Networks(
    ("PPO", "APPO", "BC", "DQN", "SAC", "CQL", _MASKING),
    _algorithm_of,
    _distribution,
    _lower,
    r"(encoder\.critic_encoder\.|vf\.|qf|_?target_|_old_|old_).*|.*log_std_clip_param_const",
)
