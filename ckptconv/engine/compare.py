"""Comparing the values of two tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping

from ckptconv.core.tensor import Tensor
from ckptconv.engine.difference import Tolerance, ValueDifference
from ckptconv.engine.progress import Advance, Progress, make_progress_counter
from ckptconv.engine.scan import scan
from ckptconv.storage.session import ReadSession


def compare_tensor_pairs(
    pairs: Mapping[str, tuple[Tensor, Tensor]],
    tolerance: Tolerance,
    session: ReadSession,
    progress: Progress | None,
) -> dict[str, ValueDifference]:
    """Return the difference within each pair of tensors. A pair has one shape, and any dtypes."""
    differences = dict.fromkeys(pairs, ValueDifference())
    advance = make_progress_counter(sum(a.stored.nbytes for a, _ in pairs.values()), progress)
    unequal = _find_unequal_bytes(pairs, session, advance)
    if not unequal:
        return differences
    from ckptconv.engine.distance import measure_distance  # equal checkpoints never need NumPy

    def measure(name: str, data: list[bytearray]) -> ValueDifference:
        a, b = pairs[name]
        return measure_distance(data[0], a.dtype, data[1], b.dtype, tolerance)

    def collect(name: str, count: int, piece: ValueDifference) -> None:
        differences[name] = differences[name].merged_with(piece)
        a = pairs[name][0]
        advance(math.ceil(count * a.stored.nbytes / a.numel))

    scan({name: pairs[name] for name in pairs if name in unequal}, measure, collect, session)
    return differences


def _find_unequal_bytes(
    pairs: Mapping[str, tuple[Tensor, Tensor]], session: ReadSession, advance: Advance
) -> set[str]:
    """Return the pairs that differ as stored. Each is read only as far as its first difference."""
    unequal = {name for name, (a, b) in pairs.items() if a.stored.dtype != b.stored.dtype}
    stored = {name: (a.stored, b.stored) for name, (a, b) in pairs.items()}

    def collect(name: str, count: int, is_equal: bool) -> None:
        if is_equal:
            advance(count * stored[name][0].dtype.size)
        else:
            unequal.add(name)

    scan(stored, lambda name, data: data[0] == data[1], collect, session, skip=unequal)
    return unequal
