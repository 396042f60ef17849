"""ATen's matrix products, convolutions and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ckptconv.policy.aten.arrays import Array, strip_leading_ones
from ckptconv.policy.aten.calls import Call, OpLowering, Results
from ckptconv.policy.aten.reductions import align_to_channels


def _matmul(x: Array, other: Array, bias: Array | None = None) -> Array:
    """Return x @ other + bias, for two matrices or two equally large batches of them."""
    *batch_shape, inner, columns = other.shape
    if other.is_known and math.prod(batch_shape) == 1:
        return _linear(x, other.reshaped((inner, columns)), bias)
    graph = x.builder.graph
    batch_shape = list(strip_leading_ones(batch_shape))
    rows = x.shape[-2]
    left = _as_matmul_operand(x, (*batch_shape, rows, inner))
    right = _as_matmul_operand(other, (*batch_shape, inner, columns))
    value = graph.op("matmul", left, right, shape=(*batch_shape, rows, columns))
    result = x.builder.computed(value, (*x.shape[:-1], columns))
    return result if bias is None else result + bias


def _as_matmul_operand(x: Array, shape: Sequence[int]) -> Any:
    return x.reshaped(shape).as_stored() if x.is_known else x.as_value(shape)


def _linear(x: Array, matrix: Array, bias: Array | None) -> Array:
    """Apply a constant `matrix` of [in, out]. For nn.Linear it is the weight's transpose."""
    inputs, outputs = matrix.shape
    if matrix.weight and matrix.is_transposed:
        weight, options = x.builder.graph.weight(matrix.weight, outputs, inputs), {}
    else:
        weight, options = matrix.as_stored(), {"transposed": True}
    if bias is not None and bias.is_known and bias.shape == (outputs,):
        return x.apply_on_last_axis("linear", weight, bias.as_stored(), length=outputs, **options)
    result = x.apply_on_last_axis("linear", weight, length=outputs, **options)
    return result if bias is None else result + bias


def _addmm(call: Call) -> Array:
    alpha, beta = float(call["alpha"]), float(call["beta"])
    if alpha == beta == 1:
        return _matmul(call["mat1"], call["mat2"], bias=call.x)
    return _matmul(call["mat1"], call["mat2"]) * alpha + call.x * beta


def _convolution(call: Call) -> Array:
    x, weight, bias = call.x, call["weight"], call["bias"]
    is_plain = call["groups"] == 1 and not call["transposed"] and set(call["dilation"]) == {1}
    is_one_image = len(x.shape) == 4 and x.shape[0] == 1
    if is_plain and is_one_image and weight.is_known and (bias is None or bias.is_known):
        return _plain_convolution(call)
    result = _general_convolution(call)
    return result if bias is None else result + align_to_channels(bias, x)


def _plain_convolution(call: Call) -> Array:
    image = call.x.as_value(call.x.shape[1:])
    stored = [part.as_stored() for part in (call["weight"], call["bias"]) if part is not None]
    options = {"stride": call.per_axis("stride", 2), "pads": call.per_axis("padding", 2) * 2}
    value = call.builder.graph.op("conv", image, *stored, shape=call.shape[1:], options=options)
    return call.builder.computed(value)


def _general_convolution(call: Call) -> Array:
    """Convolve by im2col: make each window a row, and multiply by each group's kernels."""
    weight, groups = call["weight"], call["groups"]
    batch_size, channels, *_ = call.x.shape
    _, out_channels, *out_sizes = call.shape
    kernel = weight.shape[2:]
    x = call.x
    for axis in range(len(kernel)):
        x = _take_padded_windows(x, 2 + axis, _compute_conv_indexes(call, axis, kernel[axis]))

    sizes_and_kernel = [length for pair in zip(out_sizes, kernel, strict=True) for length in pair]
    x = x.reshaped((batch_size, groups, channels // groups, *sizes_and_kernel))
    x = x.permuted([1, 0, *range(3, len(x.shape), 2), 2, *range(4, len(x.shape), 2)])
    row_length = channels // groups * math.prod(kernel)
    rows = x.reshaped((groups, batch_size * math.prod(out_sizes), row_length))

    if call["transposed"]:  # its weight is [in, out / groups, *kernel]
        by_group = (groups, channels // groups, out_channels // groups, math.prod(kernel))
        weight = weight.reshaped(by_group).movedim(2, 1)
    kernels = weight.reshaped((groups, out_channels // groups, row_length)).movedim(1, 2)
    result_shape = (groups, batch_size, math.prod(out_sizes), kernels.shape[2])
    result = _matmul(rows, kernels).reshaped(result_shape)
    return result.permuted([1, 0, 3, 2]).reshaped(call.shape)


def _compute_conv_indexes(call: Call, axis: int, kernel: int) -> Any:
    """Return the input indexes of each output position along one axis. -1 stands for a zero."""
    ndim = len(call.shape) - 2
    stride = call.per_axis("stride", ndim)[axis]
    padding = call.per_axis("padding", ndim)[axis]
    dilation = call.per_axis("dilation", ndim)[axis]
    positions = np.arange(call.shape[2 + axis])[:, None]
    offsets = np.arange(kernel) * dilation - padding
    if not call["transposed"]:
        return positions * stride + offsets
    indexes, remainder = np.divmod(positions - offsets, stride)
    return np.where(remainder == 0, indexes, -1)


def _take_padded_windows(x: Array, axis: int, indexes: Any) -> Array:
    length = x.shape[axis]
    is_inside = (indexes >= 0) & (indexes < length)
    if not is_inside.all():
        zeros = np.zeros((*x.shape[:axis], 1, *x.shape[axis + 1 :]))
        x = x.builder.concat([x, x.builder.array(zeros)], axis)
    return x.taken(axis, np.where(is_inside, indexes, length))


def _compute_window_indexes(call: Call, ndim: int, dim: int) -> Any:
    """Return each window's indexes along one spatial axis. They may be in or past the padding."""
    if call["kernel_size"] is None:
        return _compute_adaptive_indexes(call.x.shape[dim - ndim], call.shape[dim - ndim])
    kernel = call.per_axis("kernel_size", ndim)[dim]
    stride = (call.per_axis("stride", ndim) or call.per_axis("kernel_size", ndim))[dim]
    dilation = (call.per_axis("dilation", ndim) or [1] * ndim)[dim]
    starts = np.arange(call.shape[dim - ndim]) * stride - call.per_axis("padding", ndim)[dim]
    return starts[:, None] + np.arange(kernel) * dilation


def _compute_adaptive_indexes(length: int, count: int) -> Any:
    """Return the indexes of `count` windows that cover an axis. Short ones are padded with -1."""
    numbers = np.arange(count)
    starts = numbers * length // count
    stops = -(-(numbers + 1) * length // count)  # rounded up
    indexes = starts[:, None] + np.arange((stops - starts).max())
    return np.where(indexes < stops[:, None], indexes, -1)


def _max_pool(call: Call, ndim: int) -> Results:
    """Max-pool one spatial axis at a time.

    An out-of-range index is replaced by another from the same window.
    """

    def pool() -> Array:
        x = call.x
        for dim in range(ndim):
            axis = len(x.shape) - ndim + dim
            indexes = _compute_window_indexes(call, ndim, dim)
            is_inside = (indexes >= 0) & (indexes < x.shape[axis])
            substitutes = np.where(is_inside, indexes, -1).max(axis=1, keepdims=True)
            taken = x.taken(axis, np.where(is_inside, indexes, substitutes))
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            largest = taken.reshaped((*before, *indexes.shape, *after)).reduced("max", axis + 1)
            x = largest.reshaped((*before, len(indexes), *after))
        return x

    return [pool]


def _average_pool(call: Call, ndim: int) -> Array:
    x = call.x
    for dim in range(ndim):
        length = x.shape[dim - ndim]
        indexes = _compute_window_indexes(call, ndim, dim)
        members = (indexes[:, :, None] == np.arange(length)).sum(axis=1)
        counts = members.sum(axis=1)
        if call["count_include_pad"]:
            counts = (indexes < length + call.per_axis("padding", ndim)[dim]).sum(axis=1)
        weights = members if call["divisor_override"] else members / counts[:, None]
        x = x.mixed(dim - ndim, weights)
    return x / call["divisor_override"] if call["divisor_override"] else x


def _bilinear(call: Call) -> Array:
    x = call.x
    for dim, axis in enumerate((-2, -1)):
        length, count = x.shape[axis], call.shape[axis]
        if call["align_corners"]:
            sources = np.linspace(0, length - 1, count)
        else:
            step = 1 / call["scale_factors"][dim] if call["scale_factors"] else length / count
            sources = ((np.arange(count) + 0.5) * step - 0.5).clip(0, length - 1)
        x = x.mixed(axis, np.maximum(0, 1 - abs(sources[:, None] - np.arange(length))))
    return x


OPERATIONS: dict[str, OpLowering] = {
    "mm": lambda call: _matmul(call.x, call["mat2"]),
    "bmm": lambda call: _matmul(call.x, call["mat2"]),
    "addmm": _addmm,
    "convolution": _convolution,
    "max_pool2d_with_indices": partial(_max_pool, ndim=2),
    "max_pool3d_with_indices": partial(_max_pool, ndim=3),
    "adaptive_max_pool2d": partial(_max_pool, ndim=2),
    "adaptive_max_pool3d": partial(_max_pool, ndim=3),
    "avg_pool2d": partial(_average_pool, ndim=2),
    "avg_pool3d": partial(_average_pool, ndim=3),
    "_adaptive_avg_pool2d": partial(_average_pool, ndim=2),
    "_adaptive_avg_pool3d": partial(_average_pool, ndim=3),
    "upsample_bilinear2d": _bilinear,
}
