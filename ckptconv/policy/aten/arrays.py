"""Symbolic tensors for lowering an exported program. Their operations add nodes to a graph."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ckptconv.core.tensor import Shape
from ckptconv.policy.graph import Graph, Value
from ckptconv.policy.runtime.policy import NUMPY


class CannotLower(Exception):
    """An operation, or a use of one, that our primitives cannot express. The message names it."""


class Builder:
    """A factory for the arrays of one network. `anchor` is any of the network's inputs."""

    def __init__(self, graph: Graph, anchor: Value) -> None:
        self.graph = graph
        self._anchor = anchor
        self._zero: Value | None = None
        self._constants: dict[tuple[Shape, str, bytes], Value] = {}

    def array(self, x: Any) -> Array:
        """Return an Array unchanged, or wrap a number or NumPy array as a constant Array."""
        if isinstance(x, Array):
            return x
        with np.errstate(over="ignore"):
            known = np.asarray(x, np.float32)
        return Array(self, known.shape, known=known)

    def computed(self, value: Value, shape: Sequence[int] | None = None) -> Array:
        return Array(self, value.shape if shape is None else tuple(shape), value)

    def constant(self, array: Any, dtype: str = "float32") -> Value:
        array = np.asarray(array, dtype)
        key = (array.shape, dtype, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.graph.constant(array, dtype)
        return self._constants[key]

    def get_batched_zero(self) -> Value:
        """Return a zero with the batch axis. Adding it broadcasts a constant over the batch."""
        if self._zero is None:
            first = self.graph.slice(self.graph.flatten(self._anchor), 0, 1)
            self._zero = self.graph.op("less", first, first)
        return self._zero

    def apply(self, op: str, *operands: Any) -> Array:
        """Apply an elementwise primitive with broadcasting. Constant operands are folded."""
        arrays = [self.array(operand) for operand in operands]
        if all(array.is_known for array in arrays):
            with np.errstate(all="ignore"):
                return self.array(NUMPY[op](*(array.known for array in arrays)))
        shape = np.broadcast_shapes(*(array.shape for array in arrays))
        kept = strip_leading_ones(shape)
        inputs = [array.as_operand(rank=len(kept)) for array in arrays]
        return self.computed(self.graph.op(op, *inputs, shape=kept, dtype="float32"), shape)

    def concat(self, parts: Sequence[Array], axis: int) -> Array:
        first = parts[0]
        axis %= len(first.shape)
        before = first.shape[:axis]
        rows = strip_leading_ones((math.prod(before),))
        values = [part.as_value((*rows, part.size // math.prod(before))) for part in parts]
        length = sum(part.shape[axis] for part in parts)
        return self.computed(self.graph.concat(values), (*before, length, *first.shape[axis + 1 :]))


@dataclass(frozen=True, eq=False)
class Array:
    """A tensor of the program, in float32 whatever its dtype was. Booleans are 0 and 1.

    It is either a constant, in `known`, or computed by the graph. A computed one's `value` has the
    same elements in the same order, but perhaps another shape, so that reshaping is free.
    """

    builder: Builder
    shape: Shape
    value: Value | None = None
    known: Any = None
    weight: str | None = None  # the constant's name in the checkpoint, if it is a weight
    is_transposed: bool = False  # if so, `weight` names its transpose

    @property
    def is_known(self) -> bool:
        return self.known is not None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def as_value(self, shape: Sequence[int] | None = None) -> Value:
        """Return a graph value that has the batch axis, followed by `shape`."""
        graph = self.builder.graph
        value = self.value
        if value is None:
            stored = self.reshaped(strip_leading_ones(self.shape)).as_stored()
            zero = graph.reshape(self.builder.get_batched_zero(), (1,) * len(stored.shape))
            value = graph.op("add", stored, zero)
        return graph.reshape(value, self.shape if shape is None else tuple(shape))

    def as_stored(self) -> Value:
        """Return a known array as its checkpoint weight, for fine-tuning, or else as a constant."""
        if self.weight and not self.is_transposed:
            return self.builder.graph.weight(self.weight, *self.shape)
        return self.builder.constant(self.known)

    def as_operand(self, rank: int) -> Value:
        """Return a value that broadcasts against others of this rank."""
        shape = strip_leading_ones(self.shape)
        if self.is_known:
            return (self if len(self.shape) <= rank else self.reshaped(shape)).as_stored()
        return self.as_value((1,) * (rank - len(shape)) + shape)

    def reshaped(self, shape: Sequence[int]) -> Array:
        if tuple(shape) == self.shape:
            return self
        assert math.prod(shape) == self.size
        if self.is_known:
            return self.builder.array(self.known.reshape(shape))
        return replace(self, shape=tuple(shape))

    def permuted(self, axes: Sequence[int]) -> Array:
        axes = [axis % len(self.shape) for axis in axes]
        if self.is_known:
            return self.builder.array(self.known.transpose(axes))
        shape = [self.shape[axis] for axis in axes]
        moved = [axis for axis in axes if self.shape[axis] > 1]
        in_order = sorted(moved)
        if moved == in_order:
            return self.reshaped(shape)
        value = self.as_value([self.shape[axis] for axis in in_order])
        transposed = self.builder.graph.transpose(value, *map(in_order.index, moved))
        return self.builder.computed(transposed, shape)

    def movedim(self, axis: int, to: int) -> Array:
        """Move one axis to another position, as torch.movedim does."""
        axes = list(range(len(self.shape)))
        axes.insert(to % len(self.shape), axes.pop(axis))
        return self.permuted(axes)

    def sliced(self, axis: int, start: int, stop: int) -> Array:
        before, length, after = self._split_shape(axis)
        rows = self.as_value((*strip_leading_ones((before,)), length * after))
        part = self.builder.graph.slice(rows, start * after, stop * after)
        return self.builder.computed(part, self._with_length(axis, stop - start))

    def reduced(self, op: str, axis: int) -> Array:
        """Take the "sum" or the "max" along an axis, which stays with a length of 1."""
        before, length, after = self._split_shape(axis)
        if length == 1:
            return self
        value = self.as_value((before, length, after))
        options = {"axis": 2}  # counting the batch axis
        result = self.builder.graph.op(op, value, shape=(before, 1, after), options=options)
        return self.builder.computed(result, self._with_length(axis, 1))

    def apply_on_last_axis(self, op: str, *others: Value, length: int, **options: object) -> Array:
        """Apply a primitive that maps the last axis to one of `length`."""
        rows = strip_leading_ones((math.prod(self.shape[:-1]),))
        value = self.as_value((*rows, self.shape[-1]))
        result = self.builder.graph.op(op, value, *others, shape=(*rows, length), options=options)
        return self.builder.computed(result, (*self.shape[:-1], length))

    def apply_on_axis(self, axis: int, op: str, *others: Value, length: int) -> Array:
        """Apply a primitive of the last axis to another axis."""
        result = self.movedim(axis, -1).apply_on_last_axis(op, *others, length=length)
        return result.movedim(-1, axis)

    def mixed(self, axis: int, weights: Any) -> Array:
        """Replace the entries along an axis by their weighted sums, one for each row of weights."""
        stored = self.builder.constant(weights)
        return self.apply_on_axis(axis, "linear", stored, length=len(weights))

    def taken(self, axis: int, indexes: Any) -> Array:
        """Select the entries at constant indexes along an axis."""
        stored = self.builder.constant(np.ravel(indexes), "int64")
        return self.apply_on_axis(axis, "take", stored, length=stored.size)

    def expanded(self, shape: Sequence[int]) -> Array:
        if math.prod(shape) == self.size:
            return self.reshaped(shape)
        return self + np.zeros(shape)

    def _split_shape(self, axis: int) -> tuple[int, int, int]:
        """Return the number of elements before an axis, along it, and after it."""
        shape = self.shape or (1,)
        axis %= len(shape)
        return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])

    def _with_length(self, axis: int, length: int) -> list[int]:
        shape = list(self.shape or (1,))
        shape[axis] = length
        return shape

    def op(self, op: str, *others: Any) -> Array:
        return self.builder.apply(op, self, *others)

    def choose(self, if_true: Any, if_false: Any) -> Array:
        return self.op("where", if_true, if_false)

    def equals(self, other: Any) -> Array:
        return self.op("equal", other)

    def __lt__(self, other: Any) -> Array:
        return self.op("less", other)

    def __gt__(self, other: Any) -> Array:
        return self.builder.apply("less", other, self)

    def __add__(self, other: object) -> Array:
        return self.op("add", other)

    def __sub__(self, other: object) -> Array:
        return self.op("sub", other)

    def __rsub__(self, other: Any) -> Array:
        return self.builder.apply("sub", other, self)

    def __mul__(self, other: object) -> Array:
        is_one = isinstance(other, int | float) and other == 1
        return self if is_one else self.op("mul", other)

    def __truediv__(self, other: object) -> Array:
        return self.op("div", other)

    def __rtruediv__(self, other: Any) -> Array:
        return self.builder.apply("div", other, self)

    def __neg__(self) -> Array:
        return self * -1

    def __abs__(self) -> Array:
        return self * self.op("sign")


def strip_leading_ones(shape: Sequence[int]) -> Shape:
    """Drop leading axes of size 1, which slow NumPy down and which broadcasting restores."""
    first = next((axis for axis, length in enumerate(shape) if length != 1), len(shape))
    return tuple(shape[first:])
