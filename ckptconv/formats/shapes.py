"""Shapes and counts, checked where they enter from a file."""

from typing import Any

from ckptconv import limits
from ckptconv.core.tensor import Shape
from ckptconv.errors import damaged

_LARGEST = (1 << 63) - 1


def as_count(value: Any, label: str) -> int:
    if type(value) is not int or not 0 <= value <= _LARGEST:
        raise damaged(label, "a size or offset in it is not a whole number")
    return value


def as_counts(values: Any, label: str) -> tuple[int, ...]:
    if not isinstance(values, list | tuple):
        raise damaged(label, "a shape in it is not a list of sizes")
    limits.check(label, "dimensions in one tensor", len(values), limits.DIMENSIONS)
    return tuple([as_count(value, label) for value in values])


def as_shape(values: Any, label: str) -> Shape:
    shape, product = as_counts(values, label), 16
    for size in shape:
        product *= size or 1  # NumPy and torch refuse a huge shape even when it is empty
    limits.check(label, "elements in one tensor", product // 16, _LARGEST // 16)
    return shape
