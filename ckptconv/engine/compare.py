"""How far apart the values of two tensors are."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckptconv.core.tensor import Tensor
from ckptconv.engine.progress import Progress
from ckptconv.engine.scan import scan
from ckptconv.errors import UsageError
from ckptconv.storage.session import ReadSession


@dataclass(frozen=True)
class Tolerance:
    """Two values are close if |a - b| <= absolute + relative * |b|."""

    absolute: float = 0.0
    relative: float = 0.0

    def __post_init__(self) -> None:
        if not (self.absolute >= 0 and self.relative >= 0):  # NaN fails this too
            raise UsageError("--atol and --rtol cannot be negative.")

    @property
    def is_exact(self) -> bool:
        return self.absolute == 0 and self.relative == 0


@dataclass(frozen=True)
class Gap:
    """How many elements are outside the tolerance, and the largest differences of any."""

    elements: int = 0
    max_abs: float = 0.0
    max_rel: float = 0.0

    def joined(self, other: Gap) -> Gap:
        return Gap(
            elements=self.elements + other.elements,
            max_abs=max(self.max_abs, other.max_abs),
            max_rel=max(self.max_rel, other.max_rel),
        )


def gaps_between(
    pairs: Mapping[str, tuple[Tensor, Tensor]],
    tolerance: Tolerance,
    session: ReadSession,
    progress: Progress | None,
) -> dict[str, Gap]:
    """The gap within each pair of tensors, which have one shape and may differ in dtype."""
    gaps = dict.fromkeys(pairs, Gap())
    lock = threading.Lock()

    def visit(name: str, data: list[bytearray]) -> None:
        a, b = pairs[name]
        bytes_of_a, bytes_of_b = data
        if a.dtype == b.dtype and bytes_of_a == bytes_of_b:
            return

        from ckptconv.core.arrays import values  # equal checkpoints never need NumPy

        gap = _gap(values(bytes_of_a, a.dtype), values(bytes_of_b, b.dtype), tolerance)
        with lock:
            gaps[name] = gaps[name].joined(gap)

    scan(pairs, visit, session, progress)
    return gaps


def _gap(a: Any, b: Any, tolerance: Tolerance) -> Gap:
    """The gap between two NumPy arrays. NaN equals NaN, and is infinitely far from a number."""
    import numpy as np

    kinds = {a.dtype.kind, b.dtype.kind}
    wide = np.complex128 if "c" in kinds else np.float64
    with np.errstate(all="ignore"):
        both_nan = np.isnan(a) & np.isnan(b)
        differs = (a != b) & ~both_nan
        a = a[differs].astype(wide)
        b = b[differs].astype(wide)
        absolute = np.nan_to_num(abs(a - b), nan=np.inf, posinf=np.inf)
        if kinds <= set("iub"):  # two large integers can differ and yet widen to the same float
            absolute = np.maximum(absolute, 1.0)
        relative = np.nan_to_num(absolute / abs(b), nan=np.inf, posinf=np.inf)
        allowed = tolerance.absolute + tolerance.relative * abs(b)
        is_outside = np.isinf(absolute) | (absolute > allowed)
    return Gap(
        elements=int(is_outside.sum()),
        max_abs=float(absolute.max(initial=0)),
        max_rel=float(relative.max(initial=0)),
    )
