"""The range, mean, standard deviation and NaN and infinity counts of tensors, in one pass."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from ckptconv.core.arithmetic import decode_numbers
from ckptconv.core.dtypes import DType
from ckptconv.core.scratch import scratch
from ckptconv.core.tensor import Tensor
from ckptconv.engine.progress import Progress, make_progress_counter
from ckptconv.engine.scan import scan
from ckptconv.storage.session import ReadSession

_ELEMENTS_PER_READ = 1 << 18
_BLOCK = 1 << 16  # elements, whose copy in float64 then stays in the processor's cache
_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F80_0000}


@dataclass(frozen=True)
class Statistics:
    """A tensor's statistics. The first four cover its finite values, and are None without any."""

    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    nan: int
    inf: int


@dataclass
class _RunningStatistics:
    """Running statistics of the pieces seen so far."""

    count: int = 0  # of finite values
    mean: float = 0.0
    squared_deviations: float = 0.0
    low: float = math.inf
    high: float = -math.inf
    nan: int = 0
    inf: int = 0

    def add(self, other: _RunningStatistics) -> None:
        """Merge in `other` by Chan's formula.

        It stays accurate where the mean is far larger than the standard deviation.
        """
        self.nan += other.nan
        self.inf += other.inf
        if not other.count:
            return
        count = self.count + other.count
        shift = other.mean - self.mean
        between = shift * shift * self.count * other.count / count
        self.squared_deviations += other.squared_deviations + between
        self.mean += shift * other.count / count
        self.count = count
        self.low = min(self.low, other.low)
        self.high = max(self.high, other.high)

    def result(self) -> Statistics:
        if not self.count:
            return Statistics(min=None, max=None, mean=None, std=None, nan=self.nan, inf=self.inf)
        std = math.sqrt(self.squared_deviations / self.count)
        return Statistics(self.low, self.high, self.mean, std, nan=self.nan, inf=self.inf)


def compute_statistics(
    tensors: Iterable[Tensor],
    session: ReadSession,
    progress: Progress | None,
    counts_only: bool = False,
) -> dict[Tensor, Statistics]:
    """Measure each tensor. `counts_only` is faster, and gives only its NaN and infinity counts."""
    accumulators = {tensor: _RunningStatistics() for tensor in tensors}
    advance = make_progress_counter(sum(tensor.nbytes for tensor in accumulators), progress)

    def measure(tensor: Tensor, data: list[bytearray]) -> _RunningStatistics:
        total, size = _RunningStatistics(), _BLOCK * tensor.dtype.size
        if counts_only and _has_only_finite_bits(data[0], tensor.dtype):
            return total
        with scratch(4 * _BLOCK) as buffer, scratch(8 * _BLOCK) as wide:
            for start in range(0, len(data[0]), size):
                block = memoryview(data[0])[start : start + size]
                total.add(_measure_array(decode_numbers(block, tensor.dtype, buffer), wide))
        return total

    def collect(tensor: Tensor, count: int, piece: _RunningStatistics) -> None:
        accumulators[tensor].add(replace(piece, count=0) if counts_only else piece)
        advance(count * tensor.dtype.size)

    scan({tensor: [tensor] for tensor in accumulators}, measure, collect, session)
    return {tensor: accumulator.result() for tensor, accumulator in accumulators.items()}


def _has_only_finite_bits(data: bytearray, dtype: DType) -> bool:
    """Return whether the raw bits of a common float rule out NaN and infinity.

    Those have the largest bits of their sign: as signed integers if positive, else as unsigned.
    """
    import numpy as np

    if dtype.name not in _INFINITY_BITS:
        return False
    infinity, sign = _INFINITY_BITS[dtype.name], 1 << (8 * dtype.size - 1)
    positive = np.frombuffer(data, f"i{dtype.size}").max()
    negative = np.frombuffer(data, f"u{dtype.size}").max()
    return bool(positive < infinity and negative < sign + infinity)


def is_finite(tensor: Tensor, allows_infinity: bool = False) -> bool:
    """Return whether a tensor has no NaN and no infinity. This reads it, a piece at a time."""
    from ckptconv.core.arrays import decode_values

    if not tensor.dtype.is_floating:
        return True
    for start in range(0, tensor.numel, _ELEMENTS_PER_READ):
        data = tensor.read(start, min(_ELEMENTS_PER_READ, tensor.numel - start), None)
        largest = abs(decode_values(data, tensor.dtype)).max()
        if math.isnan(largest) or (math.isinf(largest) and not allows_infinity):
            return False
    return True


def _measure_array(array: Any, buffer: memoryview) -> _RunningStatistics:
    """Return the running statistics of a NumPy array. A complex number counts as its magnitude."""
    import numpy as np

    stats = _RunningStatistics()
    with np.errstate(all="ignore"):
        if array.dtype.kind == "c":
            array = abs(array.astype(np.complex128))
        low, high = float(array.min()), float(array.max())
        if not math.isfinite(low) or not math.isfinite(high):
            stats.nan = int(np.isnan(array).sum())
            stats.inf = int(np.isinf(array).sum())
            array = array[np.isfinite(array)]
            if not array.size:
                return stats
            low, high = float(array.min()), float(array.max())
        wide = np.frombuffer(buffer, np.float64, array.size)
        wide[:] = array
        stats.count, stats.low, stats.high = array.size, low, high
        stats.mean = float(wide.sum()) / array.size
        wide -= stats.mean
        stats.squared_deviations = float(wide @ wide)
    return stats
