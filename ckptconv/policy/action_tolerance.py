"""Which of a policy's actions differ from another's by more than rounding."""

from __future__ import annotations

import numpy as np

from ckptconv.core.arrays import Array
from ckptconv.core.spaces import Path
from ckptconv.policy.bounds import MAX_BOUNDED_RANGE, read_bounds
from ckptconv.policy.program import PolicyProgram

_RELATIVE = 1e-4
_MIN_SHARE_USED = 0.01  # of a wide range, which may only be there to clip outliers


def find_wrong_actions(
    program: PolicyProgram, path: Path, actual: Array, expected: Array, share: float
) -> Array:
    """Return whether each row of one array of the action is wrong. A choice must be exact.

    A number may be off by `share` of its scale, and by 1e-4 of its distance from the range's point
    that is nearest to zero.
    """
    value = program.value(program.leaves("action")[path]["name"])
    actual, expected = (np.reshape(rows, (-1, *value.shape)) for rows in (actual, expected))
    is_right = actual == expected
    if np.dtype(value.dtype).kind == "f":
        bounds = read_bounds(program, "action", path)
        with np.errstate(all="ignore"):
            distance = abs(expected - np.clip(0, bounds.low, bounds.high))
            allowed = share * _find_scale(distance, bounds.high - bounds.low) + _RELATIVE * distance
            allowed += 2 * np.spacing(abs(expected).astype(value.dtype))
            is_right |= abs(actual - expected.astype(float)) <= allowed
    return np.asarray(~is_right.reshape(len(expected), -1).all(axis=1))


def _find_scale(distance: Array, width: Array) -> Array:
    """Return half the range, or as much of a wide or unbounded one as the actions use."""
    used = distance.max(initial=0, where=np.isfinite(distance))
    bounded = np.minimum(width / 2, np.maximum(max(used, 1), _MIN_SHARE_USED * width / 2))
    return np.where(width < MAX_BOUNDED_RANGE, bounded, used)
