"""Convolutional layers, and RLlib's conv_filters setting, which gives their strides."""

from __future__ import annotations

from typing import Any, NamedTuple

from ckptconv.policy.graph import Graph, Value
from ckptconv.policy.refusals import CannotRun

# RLlib's default stride for each layer, by an image's height and width.
_DEFAULT_STRIDES: dict[tuple[int, ...], list[int | tuple[int, int]]] = {
    (480, 640): [(14, 18), 4, 1],
    (240, 320): [(7, 9), 4, 1],
    (96, 96): [4, 2, 2],
    (84, 84): [4, 2, 1],
    (64, 64): [2, 2, 2, 2],
    (42, 42): [2, 2, 1],
    (10, 10): [2, 2],
}


class ConvFilter(NamedTuple):
    """What conv_filters says of one layer, beyond the channels and kernel that its weight shows."""

    stride: Any  # one number, or one for each axis; conv() checks it
    is_padded: bool


class _Layer(NamedTuple):
    label: str
    weight: Value  # [out, in, height, width]
    bias_name: str
    strides: list[int]


class _ConvAxis(NamedTuple):
    """What a convolution does to the height or to the width of an image."""

    pad_before: int
    pad_after: int
    output_size: int


def read_filters(setting: Any, image: Value, count: int) -> list[ConvFilter]:
    """Read the conv_filters of `count` layers. An empty setting means the default for the image.

    The setting has [channels, kernel, stride] for each layer, and then "valid" for no padding.
    """
    height_and_width = image.shape[:2]
    if not setting and height_and_width in _DEFAULT_STRIDES:
        setting = [[None, None, stride] for stride in _DEFAULT_STRIDES[height_and_width]]
    if not _describes_layers(setting, count):
        raise CannotRun(f"its conv_filters don't describe the {count} convolutions in its weights")
    filters = []
    for _channels, _kernel, stride, *rest in setting:
        padding = rest[0] if rest else "same"
        filters.append(ConvFilter(stride, is_padded=padding != "valid"))
    return filters


def filter_count(setting: Any, image: Value) -> int:
    """How many layers conv_filters describes. An empty setting means the default for the image."""
    if setting and isinstance(setting, list | tuple):
        return len(setting)
    return len(_DEFAULT_STRIDES.get(image.shape[:2], ()))


def _describes_layers(setting: Any, count: int) -> bool:
    if not isinstance(setting, list | tuple) or len(setting) != count:
        return False
    return all(isinstance(layer, list | tuple) and len(layer) >= 3 for layer in setting)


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
    layer = _Layer(prefix, weight, f"{prefix}.bias", _checked_strides(stride, prefix))
    return _convolved(graph, image, layer, is_padded, may_crop=True)


def keras_conv(
    graph: Graph, image: Value, kernel: str, bias: str, *, stride: Any, is_padded: bool
) -> Value:
    """The same for a Keras layer, whose kernel is [height, width, in, out]."""
    saved = graph.weight(kernel, None, None, image.shape[0], None)
    axes = [3, 2, 0, 1]
    shape = tuple(saved.shape[axis] for axis in axes)
    weight = graph.op("transpose", saved, shape=shape, options={"axes": axes})
    layer = _Layer(kernel, weight, bias, _checked_strides(stride, kernel))
    return _convolved(graph, image, layer, is_padded, may_crop=False)


def _convolved(graph: Graph, image: Value, layer: _Layer, is_padded: bool, may_crop: bool) -> Value:
    """Where the stride passes the kernel, RLlib's padding on torch is negative, and crops."""
    prefix, weight, bias_name, strides = layer
    out_channels, _, *kernel_sizes = weight.shape
    inputs = [image, weight]
    if graph.has(bias_name):
        inputs.append(graph.weight(bias_name, out_channels))
    rows, columns = [
        _along_axis(size, kernel, step, is_padded, may_crop)
        for size, kernel, step in zip(image.shape[1:], kernel_sizes, strides, strict=True)
    ]
    if rows.output_size < 1 or columns.output_size < 1:
        raise CannotRun(f"the kernel of {prefix} is larger than its input")
    shape = (out_channels, rows.output_size, columns.output_size)
    pads = [rows.pad_before, columns.pad_before, rows.pad_after, columns.pad_after]
    return graph.op("conv", *inputs, shape=shape, options={"stride": strides, "pads": pads})


def _checked_strides(stride: Any, prefix: str) -> list[int]:
    """Return a stride as two positive integers, one for each axis."""
    strides = list(stride) if isinstance(stride, list | tuple) else [stride, stride]
    if len(strides) != 2 or not all(type(step) is int and step > 0 for step in strides):
        raise CannotRun(f"the stride of {prefix} in conv_filters is malformed")
    return strides


def _along_axis(size: int, kernel: int, stride: int, is_padded: bool, may_crop: bool) -> _ConvAxis:
    """Work out one axis. Padding is TensorFlow's SAME, which puts an odd pixel at the far end."""
    padding = 0
    if is_padded:
        positions = (size + stride - 1) // stride  # size / stride, rounded up
        padding = (positions - 1) * stride + kernel - size
    if not may_crop:
        padding = max(padding, 0)
    before = padding // 2
    output_size = (size + padding - kernel) // stride + 1
    return _ConvAxis(pad_before=before, pad_after=padding - before, output_size=output_size)
