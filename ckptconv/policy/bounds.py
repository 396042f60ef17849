"""The bounds of each array in a policy's observation or action."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ckptconv.core.arrays import Array
from ckptconv.core.spaces import Path
from ckptconv.errors import UsageError
from ckptconv.policy.lowering.space_parser import parse_space
from ckptconv.policy.program import Json, PolicyProgram

MAX_BOUNDED_RANGE = 1e4  # a wider range means "unbounded", as CartPole's 3.4e38 does


@dataclass(frozen=True)
class Bounds:
    """The lowest and highest values, each as one number or in the array's shape."""

    low: Array
    high: Array
    is_whole: bool


def read_bounds(program: PolicyProgram, role: str, path: Path) -> Bounds:
    """Return the bounds of one array of the "observation" or the "action"."""
    leaf = program.leaves(role)[path]
    value = program.value(leaf["name"])
    entry = leaf if "low" in leaf else _parse_space_text(program, role, path, np.dtype(value.dtype))

    def parse(key: str, default: float) -> Array:
        bound = np.array([default if number is None else number for number in entry[key]], float)
        return bound.reshape(value.shape if bound.size != 1 else ())

    return Bounds(parse("low", -np.inf), parse("high", np.inf), entry["is_whole"])


def _parse_space_text(
    program: PolicyProgram, role: str, path: Path, dtype: np.dtype[np.generic]
) -> Json:
    """Parse a leaf's bounds from the space's text, in which long bounds are truncated.

    A folder of release 1.0.0 has only that text, and so has one of 1.1.0 for its action.
    """
    with suppress(UsageError, KeyError):
        box = dict(parse_space(f"{role}_space", program.spec[f"{role}_space"]).leaves())[path]
        if box.kind == "MultiBinary":
            return {"low": [0], "high": [1], "is_whole": True}
        if box.kind == "Box":
            is_whole = "int" in box.dtype
            return {"low": box.low.ravel(), "high": box.high.ravel(), "is_whole": is_whole}
    return {"low": [0 if dtype.kind == "u" else None], "high": [None], "is_whole": False}
