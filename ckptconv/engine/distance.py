"""The arithmetic of comparing two runs of elements."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np

from ckptconv.core.arithmetic import decode_numbers
from ckptconv.core.arrays import Array
from ckptconv.core.dtypes import DType
from ckptconv.core.scratch import scratch
from ckptconv.engine.difference import Tolerance, ValueDifference

_BLOCK = 1 << 18  # elements: with fewer, the threads spend their time passing the GIL to and fro


def measure_distance(
    a_bytes: bytearray, a_dtype: DType, b_bytes: bytearray, b_dtype: DType, tolerance: Tolerance
) -> ValueDifference:
    """Compare the same number of elements. NaN equals NaN, and is infinitely far from a number."""
    count = len(a_bytes) // a_dtype.size
    wide = np.empty((3, min(count, _BLOCK)))
    blocks = []
    with (
        np.errstate(all="ignore"),
        scratch(4 * _BLOCK) as a_buffer,
        scratch(4 * _BLOCK) as b_buffer,
    ):
        for start in range(0, count, _BLOCK):
            a = _decode_block(a_bytes, a_dtype, start, a_buffer)
            b = _decode_block(b_bytes, b_dtype, start, b_buffer)
            is_real = a.dtype.kind == b.dtype.kind == "f"
            quick = _measure_finite(a, b, tolerance, wide[:, : a.size]) if is_real else None
            blocks.append(quick or _measure_any(a, b, tolerance))
    return reduce(ValueDifference.merged_with, blocks)


def _decode_block(data: bytearray, dtype: DType, start: int, buffer: memoryview) -> Array:
    block = memoryview(data)[start * dtype.size : (start + _BLOCK) * dtype.size]
    numbers: Array = decode_numbers(block, dtype, buffer)
    return numbers


def _measure_finite(
    a: Array, b: Array, tolerance: Tolerance, wide: Array
) -> ValueDifference | None:
    """Compare floats without allocating more of them. Return None if any is not finite."""
    gap, wide_b, allowed = wide
    gap[:], wide_b[:] = a, b
    gap -= wide_b
    gap_gap, gap_b, b_b = float(gap @ gap), float(gap @ wide_b), float(wide_b @ wide_b)
    if not math.isfinite(gap_gap + b_b):
        return None
    np.abs(gap, out=gap)
    np.abs(wide_b, out=wide_b)
    max_abs = float(gap.max())
    if tolerance.relative:
        np.multiply(wide_b, tolerance.relative, out=allowed)
        if tolerance.absolute:
            allowed += tolerance.absolute
        elements = np.count_nonzero(gap > allowed)
    else:
        elements = np.count_nonzero(gap > tolerance.absolute)
    gap /= wide_b
    max_rel = float(np.fmax.reduce(gap, initial=0))  # which passes over 0 / 0
    return ValueDifference(int(elements), max_abs, max_rel, gap_gap, gap_b, b_b)


def _measure_any(a: Array, b: Array, tolerance: Tolerance) -> ValueDifference:
    kinds = {a.dtype.kind, b.dtype.kind}
    wide_dtype = np.complex128 if "c" in kinds else np.float64
    differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
    finite_b = b[np.isfinite(b)].astype(wide_dtype)
    b = b[differs].astype(wide_dtype)
    gap = a[differs].astype(wide_dtype) - b
    absolute = np.nan_to_num(abs(gap), nan=np.inf, posinf=np.inf)
    if kinds <= set("iub"):  # two large integers can differ and yet widen to the same float
        absolute = np.maximum(absolute, 1.0)
    relative = np.nan_to_num(absolute / abs(b), nan=np.inf, posinf=np.inf)
    allowed = tolerance.absolute + tolerance.relative * abs(b)
    return ValueDifference(
        elements=int((np.isinf(absolute) | (absolute > allowed)).sum()),
        max_abs=float(absolute.max(initial=0)),
        max_rel=float(relative.max(initial=0)),
        gap_gap=float(absolute @ absolute),
        gap_b=float(np.vdot(gap, b).real),
        b_b=float(np.vdot(finite_b, finite_b).real),
    )
