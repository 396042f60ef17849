"""The old API's default fully connected network on TensorFlow, whose kernels are [in, out].

RLlib names its layers like this. The value function may share the policy's hidden layers instead.

    observation -> fc_1       -> fc_2       -> ... -> fc_out
                -> fc_value_1 -> fc_value_2 -> ... -> value_out
"""

from __future__ import annotations

import re
from typing import NamedTuple

from ckptconv.policy.graph import Graph, Value
from ckptconv.policy.lowering import layers
from ckptconv.policy.lowering.actions import Outputs
from ckptconv.policy.lowering.context import Context
from ckptconv.policy.refusals import CannotRun

_KERNEL = re.compile(r"(?:.*/)?(?P<layer>fc_(value_)?[0-9]{1,4}|fc_out|value_out)/kernel")
_OUTPUT_LAYERS = ("fc_out", "value_out")
_OTHER_NETWORK = "on TensorFlow, only the default fully connected network is implemented"


class _DenseNames(NamedTuple):
    """The names that one layer's weights have in the checkpoint."""

    kernel: str
    bias: str


class _TfVariables(NamedTuple):
    """Which of the checkpoint's weights plays which part in the network."""

    layers: dict[str, _DenseNames]  # by RLlib's name for the layer, such as fc_1
    log_std: str | None  # the log standard deviations, if they are a weight of their own


def fully_connected(context: Context) -> Outputs:
    """Add the network to the graph, or refuse it if it is not the default one."""
    graph, settings = context.graph, context.settings
    if settings.is_set("use_lstm"):
        raise CannotRun(_OTHER_NETWORK)
    variables = _find_by_position(context) if graph.has("weights.0") else _find_by_name(graph)
    if "fc_out" not in variables.layers:
        raise CannotRun(_OTHER_NETWORK)
    obs = context.observation.single_array()
    is_image = len(obs.shape) == 3
    if is_image:
        raise CannotRun(_OTHER_NETWORK)

    features = _hidden_layers(context, obs, variables, "fc_")
    output = _dense(graph, features, variables.layers["fc_out"])
    if settings.is_set("no_final_linear"):
        output = _activate(context, output)
    if variables.log_std is not None:
        output = layers.with_free_log_std(graph, output, variables.log_std)

    if not context.with_value or "value_out" not in variables.layers:
        return Outputs(output)
    if "fc_value_1" in variables.layers:
        features = _hidden_layers(context, obs, variables, "fc_value_")
    value = _dense(graph, features, variables.layers["value_out"])
    return Outputs(output, value=graph.reshape(value, ()))


def _hidden_layers(context: Context, x: Value, variables: _TfVariables, prefix: str) -> Value:
    """Apply the layers PREFIX1, PREFIX2 and so on, each with its activation."""
    number = 1
    while f"{prefix}{number}" in variables.layers:
        x = _dense(context.graph, x, variables.layers[f"{prefix}{number}"])
        x = _activate(context, x)
        number += 1
    return x


def _dense(graph: Graph, x: Value, names: _DenseNames) -> Value:
    return layers.affine(graph, x, names.kernel, names.bias, transposed=True)


def _activate(context: Context, x: Value) -> Value:
    """Apply fcnet_activation, or post_fcnet_activation if fcnet_hiddens is empty, as RLlib does."""
    settings = context.settings
    if settings.peek_value("fcnet_hiddens") == []:
        activation = settings.get("post_fcnet_activation", "relu")
    else:
        activation = settings.get("fcnet_activation", "tanh")
    return layers.activate(context.graph, x, activation)


def _find_by_name(graph: Graph) -> _TfVariables:
    """Find the layers among weights with names such as default_policy/fc_1/kernel."""
    found: dict[str, _DenseNames] = {}
    for name in graph.available:
        match = _KERNEL.fullmatch(name)
        if not match:
            continue
        if match["layer"] in found:  # there are several networks
            raise CannotRun(_OTHER_NETWORK)
        found[match["layer"]] = _DenseNames(kernel=name, bias=name.removesuffix("kernel") + "bias")
    log_stds = [name for name in graph.available if name.split("/")[-1] == "log_std"]
    return _TfVariables(found, log_std=log_stds[0] if log_stds else None)


def _find_by_position(context: Context) -> _TfVariables:
    """Find the layers in the nameless list that tf2 saves: a kernel, its bias, a kernel...

    Keras orders layers by depth, so the two stacks alternate: fc_1, fc_value_1, fc_2 and so on.
    """
    weights = context.graph.available
    names = list(weights)
    log_std = None
    if len(names) % 2 == 1:  # the odd one out is at one end of the list
        starts_with_vector = len(weights[names[0]].shape) == 1
        log_std = names.pop(0) if starts_with_vector else names.pop()
    kernels, biases = names[0::2], names[1::2]
    saved = [_DenseNames(kernel, bias) for kernel, bias in zip(kernels, biases, strict=True)]

    is_shared = context.settings.switch("vf_share_layers", default=context.algorithm != "PPO")
    stacks = ("fc_",) if is_shared else ("fc_", "fc_value_")
    depth, left_over = divmod(len(saved) - len(_OUTPUT_LAYERS), len(stacks))
    if left_over or depth < 0 or context.settings.is_set("no_final_linear"):
        raise CannotRun(_OTHER_NETWORK)
    hidden = [f"{stack}{number}" for number in range(1, depth + 1) for stack in stacks]
    found = dict(zip([*hidden, *_OUTPUT_LAYERS], saved, strict=True))
    return _TfVariables(found, log_std)
