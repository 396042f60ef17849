"""Convolutional layers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ckptconv.policy.graph import Graph, Value
from ckptconv.policy.refusals import CannotRun


@dataclass(frozen=True)
class _Layer:
    label: str
    weight: Value  # [out, in, height, width]
    bias_name: str
    strides: list[int]


def channels_first(graph: Graph, image: Value) -> Value:
    """Turn an image of [height, width, channels] into [channels, height, width]."""
    if len(image.shape) != 3:
        raise CannotRun(f"its network is convolutional, and its input has the shape {image.shape}")
    return graph.transpose(image, 2, 0, 1)


def channels_last(graph: Graph, image: Value) -> Value:
    """Turn an image of [channels, height, width] into [height, width, channels]."""
    return graph.transpose(image, 1, 2, 0)


def conv(graph: Graph, image: Value, prefix: str, *, stride: Any, is_padded: bool) -> Value:
    """Apply the torch.nn.Conv2d at `prefix` to an image of [channels, height, width]."""
    weight = graph.weight(f"{prefix}.weight", None, image.shape[0], None, None)
    layer = _Layer(prefix, weight, f"{prefix}.bias", _parse_strides(stride, prefix))
    return _add_conv(graph, image, layer, is_padded, may_crop=True)


def keras_conv(
    graph: Graph, image: Value, kernel: str, bias: str, *, stride: Any, is_padded: bool
) -> Value:
    """Apply a Keras Conv2D, whose kernel is [height, width, in, out], as conv() does."""
    saved = graph.weight(kernel, None, None, image.shape[0], None)
    axes = [3, 2, 0, 1]
    shape = tuple(saved.shape[axis] for axis in axes)
    weight = graph.op("transpose", saved, shape=shape, options={"axes": axes})
    layer = _Layer(kernel, weight, bias, _parse_strides(stride, kernel))
    return _add_conv(graph, image, layer, is_padded, may_crop=False)


def _add_conv(graph: Graph, image: Value, layer: _Layer, is_padded: bool, may_crop: bool) -> Value:
    """Add a convolution. With `may_crop`, a stride larger than the kernel can pad negatively."""
    out_channels, _, *kernel_sizes = layer.weight.shape
    inputs = [image, layer.weight]
    if graph.has(layer.bias_name):
        inputs.append(graph.weight(layer.bias_name, out_channels))
    sizes, before, after = [], [], []
    for size, kernel, stride in zip(image.shape[1:], kernel_sizes, layer.strides, strict=True):
        # This is TensorFlow's SAME padding, which puts an odd pixel at the far end.
        padding = (math.ceil(size / stride) - 1) * stride + kernel - size if is_padded else 0
        if not may_crop:
            padding = max(padding, 0)
        sizes.append((size + padding - kernel) // stride + 1)
        before.append(padding // 2)
        after.append(padding - padding // 2)
    if min(sizes) < 1:
        raise CannotRun(f"the kernel of {layer.label} is larger than its input")
    options = {"stride": layer.strides, "pads": before + after}
    return graph.op("conv", *inputs, shape=(out_channels, *sizes), options=options)


def _parse_strides(stride: Any, prefix: str) -> list[int]:
    """Return a stride as two positive integers, one for each axis."""
    strides = list(stride) if isinstance(stride, list | tuple) else [stride, stride]
    if len(strides) != 2 or not all(type(step) is int and step > 0 for step in strides):
        raise CannotRun(f"the stride of {prefix} in conv_filters is malformed")
    return strides
