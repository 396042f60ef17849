"""TensorFlow's default fully connected network, whose kernels are [in, out]."""

from __future__ import annotations

import re

from ckptconv.policy.graph import Value
from ckptconv.policy.lowering import layers
from ckptconv.policy.lowering.actions import Outputs
from ckptconv.policy.lowering.context import Context
from ckptconv.policy.refusals import CannotRun

_VARIABLE = re.compile(r"(?:.*/)?(?P<layer>fc_(value_)?[0-9]{1,4}|fc_out|value_out)/kernel")
_OTHER_NETWORK = "on TensorFlow, only the default fully connected network is implemented"

Layers = dict[str, tuple[str, str]]  # a layer: its kernel's and its bias's names


def fully_connected(c: Context) -> Outputs:
    g, settings = c.graph, c.settings
    if settings.is_set("use_lstm"):
        raise CannotRun(_OTHER_NETWORK)
    found, log_std = _nameless(c) if g.has("weights.0") else _named(c)
    if "fc_out" not in found or len(c.observation.only.shape) == 3:
        raise CannotRun(_OTHER_NETWORK)
    sizes = settings.peek("fcnet_hiddens")
    key = (
        ("post_fcnet_activation", "relu")
        if sizes and sizes.value == []
        else ("fcnet_activation", "tanh")
    )

    def layer(x: Value, name: str, is_activated: bool) -> Value:
        x = layers.affine(g, x, *found[name], transposed=True)
        return layers.activate(g, x, settings.get(*key)) if is_activated else x

    def stack(prefix: str) -> Value:
        x, index = c.observation.only, 1
        while f"{prefix}{index}" in found:
            x, index = layer(x, f"{prefix}{index}", True), index + 1
        return x

    features = stack("fc_")
    output = layer(features, "fc_out", settings.is_set("no_final_linear"))
    output = layers.with_free_log_std(g, output, log_std)
    if not c.with_value or "value_out" not in found:
        return Outputs(output)
    features = stack("fc_value_") if "fc_value_1" in found else features
    return Outputs(output, value=g.reshape(layer(features, "value_out", False), ()))


def _named(c: Context) -> tuple[Layers, str]:
    names = c.graph.available
    matches = [match for name in names if (match := _VARIABLE.fullmatch(name))]
    found = {m["layer"]: (m[0], m[0].removesuffix("kernel") + "bias") for m in matches}
    if len(found) != len(matches):
        raise CannotRun(_OTHER_NETWORK)
    return found, next((name for name in names if name.rpartition("/")[2] == "log_std"), "")


def _nameless(c: Context) -> tuple[Layers, str]:
    """tf2 saves a list. Keras orders layers by depth, so the two stacks alternate."""
    names, log_std = list(c.graph.available), ""
    if len(names) % 2:
        log_std = names.pop(0 if len(c.graph.available[names[0]].shape) == 1 else -1)
    pairs = list(zip(names[::2], names[1::2], strict=True))
    is_shared = c.settings.switch("vf_share_layers", c.algorithm != "PPO")
    stacks = ("fc_",) if is_shared else ("fc_", "fc_value_")
    depth, odd = divmod(len(pairs) - 2, len(stacks))
    if odd or depth < 0 or c.settings.is_set("no_final_linear"):
        raise CannotRun(_OTHER_NETWORK)
    order = [f"{stack}{index + 1}" for index in range(depth) for stack in stacks]
    return dict(zip([*order, "fc_out", "value_out"], pairs, strict=True)), log_std
