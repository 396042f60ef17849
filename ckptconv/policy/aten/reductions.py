"""ATen's operations that sum, search or normalize along axes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import partial, reduce

import numpy as np

from ckptconv.policy.aten.arrays import Array, CannotLower
from ckptconv.policy.aten.calls import Call, OpLowering, Results
from ckptconv.policy.aten.elementwise import clamp_max, clamp_min, is_nonzero, power


def _get_axes(call: Call) -> list[int]:
    """Return the axes to reduce, which are all of them if the call names none."""
    named = call["dim"]
    if isinstance(named, int):
        return [named]
    return list(named or range(len(call.x.shape)))


def reduce_sum(x: Array, axes: Iterable[int]) -> Array:
    if x.is_known:  # includes every empty array, which must not reach a back end
        return x.builder.array(x.known.sum(tuple(axes), keepdims=True))
    return reduce(lambda result, axis: result.reduced("sum", axis), axes, x)


def _reduce_max(x: Array, axes: Iterable[int]) -> Array:
    return reduce(lambda result, axis: result.reduced("max", axis), axes, x)


def _mean(x: Array, axes: Iterable[int]) -> Array:
    summed = reduce_sum(x, axes)
    return summed / (x.size // summed.size)


def _variance(call: Call) -> Array:
    x, axes = call.x, _get_axes(call)
    centred = x - _mean(x, axes)
    squares = reduce_sum(centred * centred, axes)
    correction = 1 if call["correction"] is None else call["correction"]
    return squares / (x.size // squares.size - correction)


def _norm(call: Call) -> Array:
    order, magnitudes, axes = call["ord"], abs(call.x), _get_axes(call)
    if math.isinf(order):
        return _reduce_max(magnitudes, axes) if order > 0 else -_reduce_max(-magnitudes, axes)
    if order == 0:
        return reduce_sum(is_nonzero(magnitudes), axes)
    return power(reduce_sum(power(magnitudes, order), axes), 1 / order)


def _prod(call: Call) -> Array:
    x = call.x
    for axis in _get_axes(call):
        factors = [x.sliced(axis, index, index + 1) for index in range(x.shape[axis])]
        x = reduce(Array.__mul__, factors)
    return x


def _argmax(x: Array, axis: int | None) -> Array:
    """Return the index of the first maximum along `axis`, or over all elements if it is None."""
    rows = x.reshaped((x.size,)) if axis is None or not x.shape else x.movedim(axis, -1)
    graph = x.builder.graph
    value = rows.as_value((rows.size // rows.shape[-1], rows.shape[-1]))
    indexes = graph.op("argmax", value, shape=value.shape[:-1], dtype="int64")
    return x.builder.computed(graph.cast(indexes, "float32"), rows.shape[:-1])


def _min_or_max(call: Call, sign: int) -> Array | Results:
    """Lower `max`, or `min` if `sign` is -1: over all elements, an axis, or two tensors."""
    if call["other"] is not None:
        return (clamp_min if sign > 0 else clamp_max)(call.x, call["other"])
    x = call.x * sign
    if call["dim"] is None:
        return _reduce_max(x, _get_axes(call)) * sign
    return [lambda: x.reduced("max", call["dim"]) * sign, lambda: _argmax(x, call["dim"])]


def _sort(call: Call, is_descending: bool) -> Results:
    """Sort stably, by ranking each entry by the number of entries that come before it."""
    axis = call["dim"]
    x = call.x.movedim(axis, -1)
    *rows, length = x.shape
    key = -x if is_descending else x
    each, others = key.reshaped((*rows, length, 1)), key.reshaped((*rows, 1, length))
    comes_before = (others < each) + others.equals(each) * np.tri(length, k=-1)
    ranks = reduce_sum(comes_before, [-1]).reshaped((*rows, 1, length))
    has_rank = ranks.equals(np.arange(call.shape[axis])[:, None])

    def in_order(entries: object) -> Array:
        picked = reduce_sum(has_rank.choose(entries, 0), [-1])
        return picked.reshaped(picked.shape[:-1]).movedim(-1, axis)

    return [lambda: in_order(x.reshaped((*rows, 1, length))), lambda: in_order(np.arange(length))]


def _softmax(call: Call) -> Array:
    return call.x.apply_on_axis(call["dim"], "softmax", length=call.x.shape[call["dim"]])


def _log_softmax(call: Call) -> Array:
    shifted = call.x - call.x.reduced("max", call["dim"])
    return shifted - shifted.op("exp").reduced("sum", call["dim"]).op("log")


def _standardize(x: Array, count: int, eps: float) -> Array:
    """Normalize each run of `count` elements to a mean of 0 and a variance of 1."""
    rows = x.reshaped((x.size // count, count))
    one, zero = x.builder.constant(np.ones(count)), x.builder.constant(np.zeros(count))
    return rows.apply_on_last_axis("layer_norm", one, zero, length=count, eps=eps).reshaped(x.shape)


def _apply_channel_affine(x: Array, call: Call) -> Array:
    if call["weight"] is not None:
        x = x * align_to_channels(call["weight"], x)
    return x if call["bias"] is None else x + align_to_channels(call["bias"], x)


def align_to_channels(vector: Array, x: Array) -> Array:
    return vector.reshaped((vector.size, *[1] * (len(x.shape) - 2)))


def _layer_norm(call: Call) -> Results:
    x, weight, bias = call.x, call["weight"], call["bias"]
    count = math.prod(call["normalized_shape"])
    parts = weight, bias
    if all(part is not None and part.is_known and part.shape == (count,) for part in parts):
        stored = weight.as_stored(), bias.as_stored()
        return [lambda: x.apply_on_last_axis("layer_norm", *stored, length=count, eps=call["eps"])]
    result = _standardize(x, count, call["eps"])
    scaled = result if weight is None else result * weight
    return [lambda: scaled if bias is None else scaled + bias]


def _group_norm(call: Call) -> Results:
    count = call["C"] // call["group"] * call["HxW"]
    return [lambda: _apply_channel_affine(_standardize(call.x, count, call["eps"]), call)]


def _batch_norm(call: Call) -> Results:
    """Lower a batch norm. Without running statistics, as in instance norm, use the input's."""
    x = call.x
    if call["running_mean"] is None:
        axes = [0, *range(2, len(x.shape))]
        centred = x - _mean(x, axes)
        variance = _mean(centred * centred, axes)
    elif call["training"]:
        raise CannotLower("a batch norm in training mode")
    else:
        centred = x - align_to_channels(call["running_mean"], x)
        variance = align_to_channels(call["running_var"], x)
    return [lambda: _apply_channel_affine(centred / (variance + call["eps"]).op("sqrt"), call)]


OPERATIONS: dict[str, OpLowering] = {
    "sum": lambda call: reduce_sum(call.x, _get_axes(call)),
    "mean": lambda call: _mean(call.x, _get_axes(call)),
    "var": _variance,
    "linalg_vector_norm": _norm,
    "prod": _prod,
    "cumsum": lambda call: call.x.mixed(call["dim"], np.tri(call.x.shape[call["dim"]])),
    "any": lambda call: _reduce_max(is_nonzero(call.x), _get_axes(call)),
    "amax": lambda call: _reduce_max(call.x, _get_axes(call)),
    "amin": lambda call: -_reduce_max(-call.x, _get_axes(call)),
    "max": partial(_min_or_max, sign=1),
    "min": partial(_min_or_max, sign=-1),
    "argmax": lambda call: _argmax(call.x, call["dim"]),
    "argmin": lambda call: _argmax(-call.x, call["dim"]),
    "sort": lambda call: _sort(call, call["descending"]),
    "topk": lambda call: _sort(call, call["largest"]),
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "_native_batch_norm_legit": _batch_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
}
