"""MeanStdFilter's statistics, under the names that each Ray gave them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ckptconv.core.agent import Moments, Normalize
from ckptconv.errors import damaged
from ckptconv.formats.document import Document
from ckptconv.formats.records import fields


def _first(state: dict[Any, Any], *keys: str) -> Any:
    return next((state[key] for key in keys if key in state), None)


def read_filter(document: Document, saved: Any, source: str) -> Normalize:
    import numpy as np

    state = fields(saved)
    is_early = "rs" in state and "no_preprocessor" not in state  # before Ray 1.10
    moments, problem = [], None
    for stats in _each_leaf(_first(state, "running_stats", "rs")):
        count = document.number(_first(stats, "num_pushes", "_n"))
        mean = document.array(_first(stats, "mean_array", "_M")).astype(np.float64)
        # Whatever its name, this is the sum of squared deviations.
        squares = document.array(_first(stats, "sum_sq_diff_array", "std_array", "_S")).astype(
            np.float64
        )
        if count is None or mean.shape != squares.shape:
            raise damaged(document.label, "its filter's statistics are malformed")
        with np.errstate(all="ignore"):
            if count > 1:
                deviation = np.sqrt(np.maximum(squares / (count - 1), 0))
            else:
                deviation = np.zeros_like(mean) if "sum_sq_diff_array" in stats else abs(mean)
        if count <= 1 and mean.ndim:
            problem = "are empty, so it divides by almost zero"
        elif not (np.isfinite(mean).all() and np.isfinite(deviation).all()):
            problem = "are not finite"
        scale = deviation + (1e-8 if is_early else 1e-6)
        moments.append(
            Moments(
                mean if _first(state, "de_mean_to_zero", "demean") else np.zeros_like(mean),
                scale if _first(state, "de_std_to_one", "destd") else np.ones_like(mean),
            )
        )
    if not moments:
        raise damaged(document.label, "its filter has no statistics")
    warning = (
        problem and f"the filter's statistics in {source} {problem}. RLlib would act as badly."
    )
    clip = document.number(_first(state, "clip_by_value", "clip"))
    return Normalize(tuple(moments), clip or None, source, not is_early, warning)


def _each_leaf(node: Any, depth: int = 0) -> Iterator[dict[Any, Any]]:
    """A filter over a Dict or Tuple has statistics for each part, in sorted order."""
    state = fields(node)
    if "num_pushes" in state or "_n" in state:
        yield state
    elif depth < 4:
        children = (
            node
            if isinstance(node, list | tuple)
            else [state[key] for key in sorted(state, key=repr)]
        )
        for child in children[:32] if depth else children:
            yield from _each_leaf(child, depth + 1)
