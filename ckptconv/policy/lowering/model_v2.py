"""The policies of RLlib's old API: what each algorithm puts on top of a stock model."""

from __future__ import annotations

from typing import Any

from ckptconv.formats.records import dig
from ckptconv.policy.graph import Graph, Value
from ckptconv.policy.lowering import layers, model_v2_tf
from ckptconv.policy.lowering.actions import (
    DETERMINISTIC,
    GAUSSIAN,
    SQUASHED,
    Distribution,
    Outputs,
)
from ckptconv.policy.lowering.context import Context, Networks
from ckptconv.policy.lowering.model_v2_nets import Net, dense
from ckptconv.policy.lowering.settings import Settings
from ckptconv.policy.refusals import CannotRun, CustomNetwork, NeedsSettings

_LAYER_NORM_EPS = 1e-5
_ACTOR_CRITIC = ("PPO", "APPO", "IMPALA", "A2C", "PG", "MARWIL")


def _algorithm_of(g: Graph) -> str:
    marks = {"advantage_module.": "DQN", "action_model.": "SAC", "policy_model.": "DDPG"}
    return next((name for mark, name in marks.items() if layers.has_prefix(g, mark)), "PPO")


def _distribution(algorithm: str, settings: Settings) -> Distribution:
    if (custom := settings.peek("custom_action_dist")) and custom.value:
        raise CannotRun(f"the action distribution {custom.value} is code that we don't run")
    if algorithm in ("SAC", "CQL") and settings.switch("normalize_actions", True):
        if settings.is_set("_use_beta_distribution"):
            raise CannotRun("SAC's Beta distribution is not implemented")
        return SQUASHED
    return DETERMINISTIC if algorithm == "DDPG" else GAUSSIAN


def _lower(c: Context) -> Outputs:
    if c.settings.is_set("use_attention"):
        raise CustomNetwork("its attention network is not implemented")
    has_kernels = any(name.endswith("/kernel") for name in c.graph.available)
    if has_kernels or c.settings.agent.framework == "tf":
        if c.algorithm not in _ACTOR_CRITIC:
            raise CannotRun(f"{c.algorithm} on TensorFlow is not implemented")
        return model_v2_tf.fully_connected(c)
    if c.algorithm in _ACTOR_CRITIC:
        net = Net(c)
        return Outputs(net.output(), value=net.value() if c.with_value else None)
    return {"DQN": _dqn, "DDPG": _ddpg}.get(c.algorithm, _sac)(c)


def _dqn(c: Context) -> Outputs:
    g, count = c.graph, sum(c.actions.sizes) or 1
    trunk = Net(c).output()
    if not layers.has_prefix(g, "advantage_module."):
        # With hiddens=[] both heads are the identity. SimpleQ has no such setting, and no heads.
        has_heads = c.settings.peek("hiddens") is not None
        is_dueling = c.settings.switch("dueling", has_heads)
        return Outputs(g.add(g.centred(trunk), trunk) if is_dueling else trunk)
    scores = _dqn_head(c, trunk, "advantage_module", "A")
    atoms = max(1, scores.size // count)
    if atoms > 1:
        scores = g.reshape(scores, (count, atoms))
    if g.has("value_module.V._model.0.weight") or g.has("value_module.V.w"):
        value = _dqn_head(c, trunk, "value_module", "V")
        scores = g.add(g.centred(scores), g.reshape(value, (1, atoms) if atoms > 1 else (1,)))
    if atoms == 1:
        return Outputs(scores)
    bounds = c.settings.number("v_min", -10.0), c.settings.number("v_max", 10.0)
    return Outputs(layers.expected_values(g, scores, *bounds))


def _dqn_head(c: Context, x: Value, module: str, letter: str) -> Value:
    g = c.graph

    def layer(x: Value, name: str) -> Value:
        if not g.has(f"{name}.sigma_w"):
            return dense(g, x, name)
        if not c.settings.peek("noisy_layers") or c.settings.get("noisy_layers", "") != "mean":
            why = "its noisy layers draw new weights at every step, even when RLlib evaluates"
            raise NeedsSettings({"noisy_layers": "mean"}, why)
        return layers.affine(g, x, f"{name}.w", f"{name}.b", transposed=True)

    for index in layers.numbers(g, f"{module}.dueling_{letter}_"):
        x = g.op("relu", layer(x, f"{module}.dueling_{letter}_{index}"))
        x = _normed(g, x, f"{module}.LayerNorm_{letter}_{index}")
    return layer(x, f"{module}.{letter}")


def _normed(g: Graph, x: Value, name: str) -> Value:
    """Parameter noise adds these, after the activation."""
    return layers.layer_norm(g, x, name, _LAYER_NORM_EPS) if g.has(f"{name}.weight") else x


def _sac(c: Context) -> Outputs:
    g, distribution = c.graph, _distribution(c.algorithm, c.settings)
    output = Net(c, "action_model.", _sac_config(c, "policy_model_config", "policy_model")).output()
    critics = [n for n in ("q_net.", "twin_q_net.") if c.with_value and layers.has_prefix(g, n)]
    if not critics:
        return Outputs(output, distribution)
    x = g.flat(c.observation.only)
    if not c.actions.sizes:
        mean = g.slice(output, 0, output.size // 2)
        x = g.concat([x, g.op("tanh", mean) if distribution.tanh_when_greedy else mean])
    if not g.has("q_net._logits._model.0.weight"):
        raise CannotRun("its Q-networks are not fully connected: leave out --with-value")
    config = _sac_config(c, "q_model_config", "Q_model")
    values = [Net(c, prefix, config, "q_activation").fully_connected(x) for prefix in critics]
    return Outputs(output, distribution, g.concat(values))


def _sac_config(c: Context, *keys: str) -> tuple[dict[str, Any], str] | None:
    """SAC's own default is relu, but a dict that replaced it falls back to the general tanh."""
    found = next(filter(None, map(c.settings.peek, keys)), None)
    agent = c.settings.agent
    if not found and agent.required:
        return None
    values = dict(found.value) if found and isinstance(found.value, dict) else {}
    is_partial = agent.version[:1] == (1,) and not c.settings.peek(
        "twin_q"
    )  # only what the user set
    if is_partial or not found:
        values = {"fcnet_activation": "relu"} | values
    elif agent.version >= (2, 6):  # from here on it falls back to `model`
        values = {k: v for config in agent.configs[::-1] for k, v in config.values.items()} | values
    return values, f"{keys[0]} in {found.origin}" if found and dig(
        values, "fcnet_activation"
    ) else "the framework's default"


def _ddpg(c: Context) -> Outputs:
    g = c.graph
    has_trunk = layers.has_prefix(g, ("_hidden_layers.", "_convs.", "_logits.", "post_fc_stack."))
    x = trunk = Net(c).output() if has_trunk else g.flat(c.observation.only)
    for index in layers.numbers(g, "policy_model.action_"):
        x = dense(
            g, x, f"policy_model.action_{index}", c.settings.get("actor_hidden_activation", "relu")
        )
        x = _normed(g, x, f"policy_model.LayerNorm_A_{index}")
    x = dense(g, x, "policy_model.action_out")
    if layers.has_prefix(g, squash := "policy_model.action_out_squashed."):
        spread, low = (g.weight(squash + name, x.size) for name in ("action_range", "low_action"))
        x = g.add(g.mul(g.op("sigmoid", g.mul(x, 2)), spread), low)
    values = []
    for name in ("q", "twin_q"):
        if c.with_value and layers.has_prefix(g, f"{name}_model."):
            q = g.concat([trunk, x])
            for index in layers.numbers(g, f"{name}_model.{name}_hidden_"):
                activation = c.settings.get("critic_hidden_activation", "relu")
                q = dense(g, q, f"{name}_model.{name}_hidden_{index}", activation)
            values.append(dense(g, q, f"{name}_model.{name}_out"))
    return Outputs(x, DETERMINISTIC, g.concat(values) if values else None)


NETWORKS = Networks(
    (*_ACTOR_CRITIC, "DQN", "SAC", "CQL", "DDPG"),
    _algorithm_of,
    _distribution,
    _lower,
    r".*(_value_branch|value_layer|value_module\.|_curiosity_|\.sigma_[wb]$|/fc_value_|/value_out/"
    r"|/Adam|/beta[12]_power|/RMSProp|/kl_coeff|/lr|/entropy_coeff|/timestep).*"
    r"|(twin_)?q_(net|model)\..*|log_alpha|target_entropy|(.*\.)?(cnns|one_hot|flatten)\.[0-9]+\..*"
    r"|weights\.[0-9]+",
)
