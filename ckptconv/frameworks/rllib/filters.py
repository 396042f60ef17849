"""A reader for MeanStdFilter, which normalizes observations by their running mean and std.

The filter computes (x - mean) / (sqrt(squares / (count - 1)) + epsilon), and may then clip it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ckptconv.core.policy_spec import Moments, Normalize
from ckptconv.errors import make_damaged_error
from ckptconv.formats.document import Document
from ckptconv.formats.records import get_fields

# The names that versions of Ray have given each field, the newest first.
_STATISTICS_KEYS = ("running_stats", "rs")
_COUNT_KEYS = ("num_pushes", "_n")
_MEAN_KEYS = ("mean_array", "_M")
_SQUARES_KEYS = ("sum_sq_diff_array", "std_array", "_S")  # each is the sum of squared deviations
_SUBTRACT_MEAN_KEYS = ("de_mean_to_zero", "demean")
_DIVIDE_BY_STD_KEYS = ("de_std_to_one", "destd")
_CLIP_KEYS = ("clip_by_value", "clip")

_EPSILON = 1e-6
_EPSILON_BEFORE_1_10 = 1e-8

# Shared references let a small pickle describe an endless tree, so the search is bounded.
_MAX_DEPTH = 4
_MAX_NESTED_CHILDREN = 32


def read_filter(document: Document, saved: Any, source: str) -> Normalize:
    """Convert a filter saved in `document` to a step. `source` names its file in messages."""
    import numpy as np

    state = get_fields(saved)
    is_before_1_10 = "rs" in state and "no_preprocessor" not in state
    epsilon = _EPSILON_BEFORE_1_10 if is_before_1_10 else _EPSILON
    subtracts_mean = _get_field(state, _SUBTRACT_MEAN_KEYS)
    divides = _get_field(state, _DIVIDE_BY_STD_KEYS)

    moments = []
    is_empty = False
    for saved_statistics in _iter_leaf_statistics(_get_field(state, _STATISTICS_KEYS)):
        count, mean, deviation = _read_statistics(document, saved_statistics)
        shift = mean if subtracts_mean else np.zeros_like(mean)
        scale = deviation + epsilon if divides else np.ones_like(mean)
        moments.append(Moments(shift, scale))
        is_empty |= count <= 1 and mean.ndim > 0
    if not moments:
        raise make_damaged_error(document.label, "its filter has no statistics")

    return Normalize(
        moments=tuple(moments),
        clip=document.number(_get_field(state, _CLIP_KEYS)) or None,
        source=source,
        keeps_dtype=not is_before_1_10,
        is_empty=is_empty,
    )


def _get_field(state: dict[Any, Any], names: tuple[str, ...]) -> Any:
    """Return the value of the first of `names` that is in `state`, or None."""
    return next((state[name] for name in names if name in state), None)


def _iter_leaf_statistics(node: Any, depth: int = 0) -> Iterator[dict[Any, Any]]:
    """Yield each set of statistics. A Dict or Tuple has one for each leaf, with keys sorted."""
    state = get_fields(node)
    if any(name in state for name in _COUNT_KEYS):
        yield state
        return
    if depth >= _MAX_DEPTH:
        return
    if isinstance(node, list | tuple):
        children = node
    else:
        children = [state[key] for key in sorted(state, key=repr)]
    if depth > 0:
        children = children[:_MAX_NESTED_CHILDREN]
    for child in children:
        yield from _iter_leaf_statistics(child, depth + 1)


def _read_statistics(document: Document, saved: dict[Any, Any]) -> tuple[float, Any, Any]:
    """Return one leaf's count of samples, and its mean and standard deviation in float64."""
    import numpy as np

    count = document.number(_get_field(saved, _COUNT_KEYS))
    mean = document.array(_get_field(saved, _MEAN_KEYS)).astype(np.float64)
    squares = document.array(_get_field(saved, _SQUARES_KEYS)).astype(np.float64)
    if count is None or mean.shape != squares.shape:
        raise make_damaged_error(document.label, "its filter's statistics are malformed")

    # Fewer than two samples have no variance. The versions of Ray that save sum_sq_diff_array
    # then take it to be zero, and older ones take the square of the mean.
    with np.errstate(all="ignore"):
        if count > 1:
            deviation = np.sqrt(np.maximum(squares / (count - 1), 0))
        elif "sum_sq_diff_array" in saved:
            deviation = np.zeros_like(mean)
        else:
            deviation = abs(mean)
    return count, mean, deviation
