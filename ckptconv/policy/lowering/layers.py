"""Layers and activations, made of primitives. Each takes its input `x` and returns its output."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

from ckptconv.policy.graph import Graph, Value
from ckptconv.policy.outline import format_activation
from ckptconv.policy.refusals import CannotRun, CustomNetwork

_LEAKY_RELU_SLOPE = 0.01
_SELU_SCALE = 1.0507009873554805
_SELU_ALPHA = 1.6732632423543772
_LSTM_GATES = 4
_GRU_GATES = 3
_TORCH_MODULE_PREFIX = re.compile(r"^torch\.nn\.modules\.(activation|linear)\.")


def _silu(graph: Graph, x: Value) -> Value:
    return graph.mul(x, graph.op("sigmoid", x))


def _gelu(graph: Graph, x: Value) -> Value:
    half = graph.mul(x, 0.5)
    erf = graph.op("erf", graph.mul(x, math.sqrt(0.5)))
    return graph.mul(half, graph.add(erf, 1))


def _mish(graph: Graph, x: Value) -> Value:
    return graph.mul(x, graph.op("tanh", graph.op("softplus", x)))


def _hard_sigmoid(graph: Graph, x: Value) -> Value:
    return graph.div(graph.clip(graph.add(x, 3), 0, 6), 6)


def _softsign(graph: Graph, x: Value) -> Value:
    magnitude = graph.add(graph.op("relu", x), graph.op("relu", graph.mul(x, -1)))
    return graph.div(x, graph.add(magnitude, 1))


def _leaky_relu(graph: Graph, x: Value) -> Value:
    return _scale_negative_side(graph, x, activated=x, factor=_LEAKY_RELU_SLOPE)


def _selu(graph: Graph, x: Value) -> Value:
    elu = graph.op("elu", x)
    with_alpha = _scale_negative_side(graph, x, activated=elu, factor=_SELU_ALPHA)
    return graph.mul(with_alpha, _SELU_SCALE)


def _scale_negative_side(graph: Graph, x: Value, activated: Value, factor: float) -> Value:
    """Multiply `activated` by `factor` where `x` is negative. Elsewhere it must equal `x`."""
    positive_side = graph.op("relu", x)
    negative_side = graph.sub(activated, positive_side)
    return graph.add(positive_side, graph.mul(negative_side, factor))


_NO_ACTIVATION = ("none", "linear", "identity")
_PRIMITIVE_ACTIVATIONS = ("tanh", "relu", "elu", "sigmoid", "softplus")
_COMPOSED_ACTIVATIONS: dict[str, Callable[[Graph, Value], Value]] = {
    "silu": _silu,
    "swish": _silu,
    "gelu": _gelu,
    "mish": _mish,
    "leakyrelu": _leaky_relu,
    "lrelu": _leaky_relu,
    "selu": _selu,
    "relu6": lambda graph, x: graph.clip(x, 0, 6),
    "celu": lambda graph, x: graph.op("elu", x),
    "hardsigmoid": _hard_sigmoid,
    "hardswish": lambda graph, x: graph.mul(x, _hard_sigmoid(graph, x)),
    "logsigmoid": lambda graph, x: graph.mul(graph.op("softplus", graph.mul(x, -1)), -1),
    "softsign": _softsign,
    "tanhshrink": lambda graph, x: graph.sub(x, graph.op("tanh", x)),
    "hardtanh": lambda graph, x: graph.clip(x, -1, 1),
}


def activate(graph: Graph, x: Value, activation: Any) -> Value:
    """Apply an activation, given its short name, its class's plain or qualified name, or None."""
    name = _TORCH_MODULE_PREFIX.sub("", str(activation)).lower().replace("_", "")
    if name in _NO_ACTIVATION:
        return x
    if name in _PRIMITIVE_ACTIVATIONS:
        return graph.op(name, x)
    if name in _COMPOSED_ACTIVATIONS:
        with graph.in_layer(format_activation(name)):
            return _COMPOSED_ACTIVATIONS[name](graph, x)
    raise CannotRun(f"the activation {str(activation)[:100]} is not implemented")


def list_layer_indexes(graph: Graph, prefix: str) -> list[int]:
    """Return the sorted, distinct numbers that follow `prefix` in the weights' names."""
    pattern = re.compile(re.escape(prefix) + r"(?P<index>[0-9]{1,6})[./]")
    matches = map(pattern.match, graph.available)
    return sorted({int(match["index"]) for match in matches if match})


def has_prefix(graph: Graph, prefix: str | tuple[str, ...]) -> bool:
    """Return whether any weight's name starts with the prefix, or with one of several."""
    return any(name.startswith(prefix) for name in graph.available)


def linear(graph: Graph, x: Value, prefix: str) -> Value:
    """Apply the torch.nn.Linear whose weights' names start with `prefix`."""
    return affine(graph, x, f"{prefix}.weight", f"{prefix}.bias")


def affine(
    graph: Graph, x: Value, weight_name: str, bias_name: str | None, transposed: bool = False
) -> Value:
    """Flatten `x`, multiply it by a weight, and add the bias if the checkpoint has it."""
    return linear_on_last_axis(graph, graph.flatten(x), weight_name, bias_name, transposed)


def linear_on_last_axis(
    graph: Graph, x: Value, weight_name: str, bias_name: str | None, transposed: bool = False
) -> Value:
    """Apply a linear layer, whose weight is [out, in], or [in, out] if it is `transposed`."""
    if transposed:
        weight = graph.weight(weight_name, x.shape[-1], None)
        _, width = weight.shape
        options = {"transposed": True}
    else:
        weight = graph.weight(weight_name, None, x.shape[-1])
        width, _ = weight.shape
        options = {}
    inputs = [x, weight]
    if bias_name and graph.has(bias_name):
        inputs.append(graph.weight(bias_name, width))
    return graph.op("linear", *inputs, shape=(*x.shape[:-1], width), options=options)


def layer_norm(graph: Graph, x: Value, prefix: str, eps: float) -> Value:
    weight = graph.weight(f"{prefix}.weight", x.shape[-1])
    bias = graph.weight(f"{prefix}.bias", x.shape[-1])
    return graph.op("layer_norm", x, weight, bias, options={"eps": eps})


def lstm(graph: Graph, x: Value, prefix: str, state_prefix: str = "") -> Value:
    """Run one time step of a torch.nn.LSTM, through as many layers as it has weights for.

    Its states are named h and c, then h1 and c1 and so on, each prefixed by `state_prefix`.
    """
    for layer in range(_count_rnn_layers(graph, prefix)):
        x = _lstm_layer(graph, x, prefix, layer, state_prefix)
    return x


def _count_rnn_layers(graph: Graph, prefix: str) -> int:
    depth = 1
    while graph.has(f"{prefix}.weight_hh_l{depth}"):
        depth += 1
    return depth


def _project_gates(graph: Graph, x: Value, prefix: str, ending: str, width: int) -> Value:
    """Apply one of an RNN layer's two matrices, whose name ends in the like of ih_l0 or hh_l0."""
    gates = affine(graph, x, f"{prefix}.weight_{ending}", f"{prefix}.bias_{ending}")
    return graph.reshape(gates, (width,))


def _lstm_layer(graph: Graph, x: Value, prefix: str, layer: int, state_prefix: str) -> Value:
    _, size = graph.weight(f"{prefix}.weight_hh_l{layer}", None, None).shape
    suffix = str(layer) if layer else ""

    def gates(hidden: Value) -> Value:
        from_input = _project_gates(graph, x, prefix, f"ih_l{layer}", _LSTM_GATES * size)
        from_state = _project_gates(graph, hidden, prefix, f"hh_l{layer}", _LSTM_GATES * size)
        return graph.add(from_input, from_state)

    return lstm_cell(graph, gates, size, (f"{state_prefix}h{suffix}", f"{state_prefix}c{suffix}"))


def lstm_cell(
    graph: Graph, compute_gates: Callable[[Value], Value], size: int, state_names: tuple[str, str]
) -> Value:
    """Run one LSTM step. `compute_gates` maps the last hidden state to the four gates' inputs."""
    hidden, cell = (graph.new_state(name, (size,)) for name in state_names)
    with graph.in_layer(f"LSTM of {size}"):
        gates = graph.reshape(compute_gates(hidden), (_LSTM_GATES * size,))
        input_gate, forget_gate, cell_gate, output_gate = graph.split(gates, [size] * _LSTM_GATES)
        kept = graph.mul(graph.op("sigmoid", forget_gate), cell)
        added = graph.mul(graph.op("sigmoid", input_gate), graph.op("tanh", cell_gate))
        next_cell = graph.add(kept, added)
        next_hidden = graph.mul(graph.op("sigmoid", output_gate), graph.op("tanh", next_cell))
    graph.state[cell] = next_cell
    graph.state[hidden] = next_hidden
    return next_hidden


def recur(graph: Graph, x: Value, prefix: str) -> Value:
    """Run one time step of a torch.nn.LSTM or GRU, whichever the weights' shapes show."""
    rows, size = graph.weight(f"{prefix}.weight_hh_l0", None, None).shape
    if rows == _LSTM_GATES * size:
        return lstm(graph, x, prefix)
    if rows != _GRU_GATES * size:
        raise CannotRun(f"its {prefix} is neither an LSTM nor a GRU")
    for layer in range(_count_rnn_layers(graph, prefix)):
        x = _gru_layer(graph, x, prefix, layer, size)
    return x


def _gru_layer(graph: Graph, x: Value, prefix: str, layer: int, size: int) -> Value:
    hidden = graph.new_state(f"h{layer or ''}", (size,))

    def project(source: Value, kind: str) -> list[Value]:
        gates = _project_gates(graph, source, prefix, f"{kind}_l{layer}", _GRU_GATES * size)
        return graph.split(gates, [size] * _GRU_GATES)

    with graph.in_layer(f"GRU of {size}"):
        x_reset, x_update, x_new = project(x, "ih")
        h_reset, h_update, h_new = project(hidden, "hh")
        reset = graph.op("sigmoid", graph.add(x_reset, h_reset))
        update = graph.op("sigmoid", graph.add(x_update, h_update))
        new = graph.op("tanh", graph.add(x_new, graph.mul(reset, h_new)))
        graph.state[hidden] = graph.add(new, graph.mul(update, graph.sub(hidden, new)))
    return graph.state[hidden]


def sequential(graph: Graph, x: Value, prefix: str, activation: Any, activates_last: bool) -> Value:
    """Apply a torch.nn.Sequential in which linear layers and one activation take turns."""
    indexes = list_layer_indexes(graph, f"{prefix}.")
    if indexes != list(range(0, 2 * len(indexes), 2)):
        raise CustomNetwork(f"its {prefix} has other layers than linear ones and activations")
    for index in indexes:
        x = linear(graph, x, f"{prefix}.{index}")
        if activates_last or index != indexes[-1]:
            x = activate(graph, x, activation)
    return x


def append_log_std(graph: Graph, means: Value, log_stds: Any) -> Value:
    """Append log standard deviations that don't depend on the state: a value, or an array."""
    zeros = graph.mul(means, 0)  # adding these broadcasts them over the batch
    return graph.concat([means, graph.add(zeros, log_stds)])


def append_free_log_std(graph: Graph, means: Value, name: str) -> Value:
    """Append state-independent log standard deviations from the weight `name`, if it exists."""
    if not graph.has(name):
        return means
    return append_log_std(graph, means, graph.weight(name, means.size))
