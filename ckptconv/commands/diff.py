from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ckptconv.commands.output import Progress
from ckptconv.commands.reports import Report
from ckptconv.commands.scanning import scan
from ckptconv.commands.source import Source, find, opened
from ckptconv.core.tensor import Tensor
from ckptconv.errors import UsageError, listing
from ckptconv.runs.choose import Choice
from ckptconv.storage.locate import PathLike


@dataclass(frozen=True)
class Difference:
    name: str
    kind: str  # only_in_a, only_in_b, shape, dtype or values
    a: str | None  # dtype and shape
    b: str | None
    elements: int | None = None  # how many are outside the tolerance
    max_abs: float | None = None
    max_rel: float | None = None


@dataclass(frozen=True)
class DiffReport(Report):
    a: str
    b: str
    equal: bool
    compared: int
    max_abs: float
    max_rel: float
    differences: list[Difference]  # worst first
    warnings: list[str]


@dataclass
class _Gap:
    elements: int = 0
    max_abs: float = 0.0
    max_rel: float = 0.0


def diff(
    a: PathLike,
    b: PathLike,
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    model: str | None = None,
    tag: str | None = None,
    trial: str | None = None,
    iteration: int | None = None,
    best: str | None = None,
    mode: str | None = None,
    progress: Progress | None = None,
) -> DiffReport:
    """Compare two checkpoints in any formats. Values are close if |a - b| <= atol + rtol * |b|.

    NaN equals NaN. Different dtypes are a difference only when both tolerances are zero.
    """
    if not (atol >= 0 and rtol >= 0):
        raise UsageError("--atol and --rtol cannot be negative.")
    choice, found = Choice(tag, trial, iteration, best, mode), [find(a), find(b)]
    has_run = any(run for _, run in found)
    sources = [
        opened(os.fspath(path), place, run, choice if run or not has_run else Choice())
        for path, (place, run) in zip((a, b), found, strict=True)
    ]
    (first, second), warnings = _tensors(sources, model)
    pairs: dict[str, Sequence[Tensor]] = {
        name: (t, second[name])
        for name, t in first.items()
        if name in second and t.shape == second[name].shape
    }
    gaps, lock = {name: _Gap() for name in pairs}, threading.Lock()

    def visit(name: str, data: list[Any]) -> None:
        if first[name].dtype != second[name].dtype or data[0] != data[1]:
            piece, gap = _compare(pairs[name], data, atol, rtol), gaps[name]
            with lock:
                gap.elements += piece.elements
                gap.max_abs, gap.max_rel = (
                    max(gap.max_abs, piece.max_abs),
                    max(gap.max_rel, piece.max_rel),
                )

    scan(pairs, visit, [source.place.store for source in sources], progress)
    differences = []
    for name in {**first, **second}:
        x, y, gap = first.get(name), second.get(name), gaps.get(name)
        sides = [f"{t.dtype} {list(t.shape)}" if t else None for t in (x, y)]
        if not x or not y or not gap:
            differences.append(
                Difference(
                    name,
                    "shape" if x and y else "only_in_a" if x else "only_in_b",
                    sides[0],
                    sides[1],
                )
            )
        elif gap.elements or (x.dtype != y.dtype and not atol and not rtol):
            differences.append(
                Difference(
                    name, "values" if gap.elements else "dtype", sides[0], sides[1], **vars(gap)
                )
            )
    differences.sort(key=lambda d: (d.max_abs is not None, -(d.max_abs or 0)))
    max_abs, max_rel = (
        max((getattr(g, key) for g in gaps.values()), default=0.0) for key in ("max_abs", "max_rel")
    )
    return DiffReport(
        os.fspath(a),
        os.fspath(b),
        not differences,
        len(pairs),
        max_abs,
        max_rel,
        differences,
        warnings,
    )


def _tensors(
    sources: list[Source], wanted: str | None
) -> tuple[list[dict[str, Tensor]], list[str]]:
    """Where both sides have several models and none is chosen, names start with the model's."""
    is_single = [len(source.checkpoint.models) == 1 for source in sources]
    sides, warnings = [], []
    for source, single in zip(sources, is_single, strict=True):
        models, said = source.with_weights(None if single else wanted)
        if len(models) > 1 and any(is_single):
            raise UsageError(
                f"{source.place.label} holds several models ({listing(models, 20)}). Choose one"
                " with --model."
            )
        has_prefix = wanted is None and not any(is_single)
        sides.append(
            {
                f"{key}/" * has_prefix + name: t
                for key, m in models.items()
                for name, t in m.tensors.items()
            }
        )
        warnings += [*said, *(warning for one in models.values() for warning in one.warnings)]
    return sides, list(dict.fromkeys(warnings))


def _compare(tensors: Sequence[Tensor], data: list[Any], atol: float, rtol: float) -> _Gap:
    import numpy as np

    from ckptconv.core.arrays import values

    x, y = (values(piece, tensor.dtype) for piece, tensor in zip(data, tensors, strict=True))
    with np.errstate(all="ignore"):
        differs = (x != y) & ((x == x) | (y == y))
        wide = np.complex128 if "c" in (x.dtype.kind, y.dtype.kind) else np.float64
        is_whole = x.dtype.kind in "iub" and y.dtype.kind in "iub"
        x, y = x[differs].astype(wide), y[differs].astype(wide)
        # Large integers can differ and widen to one float. NaN is infinitely far from a number.
        gap = np.maximum(np.nan_to_num(abs(x - y), nan=np.inf, posinf=np.inf), float(is_whole))
        relative = np.nan_to_num(gap / abs(y), nan=np.inf, posinf=np.inf)
        outside = np.isinf(gap) | (gap > atol + rtol * abs(y))
    return _Gap(int(outside.sum()), float(gap.max(initial=0)), float(relative.max(initial=0)))
