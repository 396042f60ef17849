"""Layers and activations, made of primitives."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from ckptconv.policy.graph import Graph, Value
from ckptconv.policy.refusals import CannotRun

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _leaky(g: Graph, x: Value, negative: Value, slope: float) -> Value:
    positive = g.op("relu", x)
    return g.add(positive, g.mul(g.sub(negative, positive), slope))


_COMPOSED: dict[str, Callable[[Graph, Value], Value]] = {
    "silu": lambda g, x: g.mul(x, g.op("sigmoid", x)),
    "gelu": lambda g, x: g.mul(g.mul(x, 0.5), g.add(g.op("erf", g.mul(x, math.sqrt(0.5))), 1)),
    "mish": lambda g, x: g.mul(x, g.op("tanh", g.op("softplus", x))),
    "leakyrelu": lambda g, x: _leaky(g, x, x, 0.01),
    "selu": lambda g, x: g.mul(_leaky(g, x, g.op("elu", x), _SELU_ALPHA), _SELU_SCALE),
    "relu6": lambda g, x: g.clip(x, 0, 6),
    "hardtanh": lambda g, x: g.clip(x, -1, 1),
}


def activate(g: Graph, x: Value, activation: Any) -> Value:
    """By RLlib's name, torch.nn's, or the class's qualified name."""
    name = str(activation).removeprefix("torch.nn.modules.activation.").lower()
    name = {"swish": "silu"}.get(name, name)
    if name in ("none", "linear", "identity"):
        return x
    if name in ("tanh", "relu", "elu", "sigmoid", "softplus"):
        return g.op(name, x)
    if name not in _COMPOSED:
        raise CannotRun(f"the activation {str(activation)[:100]} is not implemented")
    return _COMPOSED[name](g, x)


def numbers(g: Graph, prefix: str) -> list[int]:
    """The indexes that follow `prefix` in the weights' names, in order."""
    pattern = re.compile(re.escape(prefix) + r"([0-9]{1,6})[./]")
    return sorted({int(match[1]) for name in g.available if (match := pattern.match(name))})


def has_prefix(g: Graph, prefix: str | tuple[str, ...]) -> bool:
    return any(name.startswith(prefix) for name in g.available)


def linear(g: Graph, x: Value, prefix: str) -> Value:
    return affine(g, x, f"{prefix}.weight", f"{prefix}.bias")


def affine(g: Graph, x: Value, weight_name: str, bias_name: str, transposed: bool = False) -> Value:
    """`transposed` is for a weight stored as [in, out]."""
    x = g.flat(x)
    weight = g.weight(weight_name, *((x.size, None) if transposed else (None, x.size)))
    outputs = weight.shape[transposed]
    bias = [g.weight(bias_name, outputs)] if g.has(bias_name) else []
    options: dict[str, Any] = {"transposed": True} if transposed else {}
    return g.op("linear", x, weight, *bias, to=(outputs,), **options)


def layer_norm(g: Graph, x: Value, prefix: str, eps: float) -> Value:
    weight, bias = (g.weight(f"{prefix}.{part}", x.size) for part in ("weight", "bias"))
    return g.op("layer_norm", x, weight, bias, eps=eps)


def channels_first(g: Graph, x: Value) -> Value:
    if len(x.shape) != 3:
        raise CannotRun(f"its network is convolutional, and its input has the shape {x.shape}")
    return g.transpose(x, 2, 0, 1)


def conv(g: Graph, x: Value, prefix: str, stride: Any, is_padded: bool) -> Value:
    """Padding is TensorFlow's SAME, with the odd pixel at the bottom and on the right."""
    weight = g.weight(f"{prefix}.weight", None, x.shape[0], None, None)
    bias = [g.weight(f"{prefix}.bias", weight.shape[0])] if g.has(f"{prefix}.bias") else []
    strides = list(stride) if isinstance(stride, list | tuple) else [stride] * 2
    if len(strides) != 2 or not all(type(step) is int and step > 0 for step in strides):
        raise CannotRun(f"the stride of {prefix} in conv_filters is malformed")
    axes = list(zip(x.shape[1:], weight.shape[2:], strides, strict=True))
    totals = [
        (-(-n // step) - 1) * step + kernel - n if is_padded else 0 for n, kernel, step in axes
    ]
    sizes = [
        (n + total - kernel) // step + 1
        for (n, kernel, step), total in zip(axes, totals, strict=True)
    ]
    if min(sizes) < 1:
        raise CannotRun(f"the kernel of {prefix} is larger than its input")
    pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    return g.op("conv", x, weight, *bias, to=(weight.shape[0], *sizes), stride=strides, pads=pads)


def lstm(g: Graph, x: Value, prefix: str, state_name: str) -> Value:
    """One step of torch's LSTM, whose gates are input, forget, cell and output."""
    layer = 0
    while not layer or g.has(f"{prefix}.weight_hh_l{layer}"):
        size = g.weight(f"{prefix}.weight_hh_l{layer}", None, None).shape[1]
        h, c = (g.new_state(f"{state_name}{part}{layer or ''}", (size,)) for part in "hc")
        from_input, from_state = (
            g.reshape(
                affine(g, v, f"{prefix}.weight_{side}_l{layer}", f"{prefix}.bias_{side}_l{layer}"),
                (4 * size,),
            )
            for v, side in ((x, "ih"), (h, "hh"))
        )
        enter, forget, cell, leave = g.split(g.add(from_input, from_state), [size] * 4)
        kept = g.mul(g.op("sigmoid", forget), c)
        g.state[c] = g.add(kept, g.mul(g.op("sigmoid", enter), g.op("tanh", cell)))
        g.state[h] = x = g.mul(g.op("sigmoid", leave), g.op("tanh", g.state[c]))
        layer += 1
    return x


def with_free_log_std(g: Graph, means: Value, name: str) -> Value:
    if not g.has(name):
        return means
    return g.concat([means, g.add(g.mul(means, 0), g.weight(name, means.size))])


def expected_values(g: Graph, logits: Value, low: float, high: float) -> Value:
    """Distributional Q-learning: [actions, atoms] to the mean of each action's distribution."""
    actions, atoms = logits.shape
    support = [low + (high - low) * index / (atoms - 1) for index in range(atoms)]
    return g.reshape(g.sum(g.mul(g.op("softmax", logits), support), 1), (actions,))


# RLlib's default strides by an image's height and width. Channels and kernels are in the weights.
_DEFAULT_STRIDES: dict[tuple[int, ...], Sequence[int]] = {
    (480, 640): (0, 4, 1), (240, 320): (0, 4, 1), (96, 96): (4, 2, 2), (84, 84): (4, 2, 1),
    (64, 64): (2, 2, 2, 2), (42, 42): (2, 2, 1), (10, 10): (2, 2),
}  # fmt: skip
_FIRST_STRIDES: dict[tuple[int, ...], list[int]] = {(480, 640): [14, 18], (240, 320): [7, 9]}


def conv_filters(filters: Any, image: Value, count: int) -> list[list[Any]]:
    """[channels, kernel, stride] and perhaps "valid", for each of `count` layers."""
    size = image.shape[:2]
    if not filters and size in _DEFAULT_STRIDES:
        filters = [[0, 0, stride or _FIRST_STRIDES[size]] for stride in _DEFAULT_STRIDES[size]]
    is_list = isinstance(filters, list | tuple) and len(filters) == count
    if not is_list or not all(
        isinstance(layer, list | tuple) and len(layer) > 2 for layer in filters
    ):
        raise CannotRun(f"its conv_filters don't describe the {count} convolutions in its weights")
    return [list(layer) for layer in filters]
