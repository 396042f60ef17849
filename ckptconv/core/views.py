"""Strided views of another tensor, such as a transpose or a column."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from ckptconv.core import tiles
from ckptconv.core.boxes import (
    compute_extent,
    contiguous_strides,
    is_contiguous,
    replace_axis,
    split_read,
    view_as_raw,
)
from ckptconv.core.scratch import scratch
from ckptconv.core.tensor import Segment, Shape, Stored, Tensor
from ckptconv.storage.checksum_tracker import ChecksumTracker
from ckptconv.storage.sources import CHUNK, Spool
from ckptconv.storage.threads import for_each

_READ = 8 * CHUNK  # large, since each read of a transpose visits every row of the original
_MAX_GATHER_BYTES = CHUNK // 2  # the most to hold while gathering, which then stays in the cache
_MAX_GAP_BYTES = 16 << 10  # reading this many unwanted bytes costs about as much as one more call
_MIN_EFFICIENT_READ = 4 * _MAX_GAP_BYTES
_MAX_VISITS = 6  # reads of each row of the original; more are slower than a temporary file
_CACHE_LINE, _ALIASING = 64, 512  # bytes
_THREADS = 2  # to fill that file, while the engine's threads wait for it


def view(base: Tensor, offset: int, shape: Shape, strides: Shape) -> Tensor:
    """Return a view, like torch's `as_strided`. The caller has checked that it fits in `base`."""
    if is_contiguous(shape, strides):
        return Segment(base, offset, shape)
    strided = Strided(base, offset, shape, strides)
    axis = strided.find_scattered_axis()
    return strided if axis is None else SpooledTranspose(strided, axis)


def permute(base: Tensor, axes: Sequence[int]) -> Tensor:
    """Return `base` with its axes in this order, like torch's `permute`."""
    strides = contiguous_strides(base.shape)
    shape = tuple(base.shape[axis] for axis in axes)
    return view(base, 0, shape, tuple(strides[axis] for axis in axes))


def narrow(base: Tensor, axis: int, start: int, length: int) -> Tensor:
    """Return the part of `base` from `start` to `start + length` along one axis."""
    strides = contiguous_strides(base.shape)
    shape = replace_axis(base.shape, axis, length)
    return view(base, start * strides[axis], shape, strides)


def select(base: Tensor, indices: Sequence[int | range]) -> Tensor:
    """Return a part of `base`, given an index or a range for each axis. An index drops its axis."""
    whole = base.strided if isinstance(base, SpooledTranspose) else base
    if isinstance(whole, Strided):
        root, offset, strides = whole.base, whole.offset, whole.strides
    else:
        root, offset, strides = whole, 0, contiguous_strides(whole.shape)
    part_shape, part_strides = [], []
    for index, stride in zip(indices, strides, strict=True):
        if isinstance(index, int):
            offset += index * stride
            continue
        offset += index.start * stride
        part_shape.append(len(index))
        part_strides.append(index.step * stride)
    return view(root, offset, tuple(part_shape), tuple(part_strides))


class Strided(Tensor):
    """A view whose elements are not consecutive in its base, such as a transpose or a column."""

    __slots__ = ("base", "offset", "strides")

    def __init__(self, base: Tensor, offset: int, shape: Shape, strides: Shape) -> None:
        super().__init__(base.dtype, shape)
        self.base = base
        self.offset = offset
        # An axis of one element is never stepped along, so a file may give it any stride.
        axes = zip(shape, strides, strict=True)
        self.strides = tuple(stride if size > 1 else 0 for size, stride in axes)

    @property
    def preferred_read_size(self) -> int:
        return _READ

    def find_scattered_axis(self) -> int | None:
        """Return the base's slowest axis if reading in order takes many small reads, or None."""
        for axis, size in enumerate(self.shape):
            slowest = max(range(axis, len(self.shape)), key=self.strides.__getitem__)
            if size == 1 or slowest == axis:
                continue
            row_bytes = math.prod(self.shape[axis + 1 :]) * self.dtype.size
            fragment_bytes = _READ // row_bytes * self.dtype.size
            visits = size * row_bytes // _READ
            is_stored = self.strides[axis] > 0  # a broadcast has far fewer bytes than it shows
            is_scattered = visits > _MAX_VISITS and fragment_bytes < _MIN_EFFICIENT_READ
            return slowest if is_stored and is_scattered else None
        return None

    def read_into(self, start: int, out: memoryview, tracker: ChecksumTracker | None) -> None:
        for box in split_read(self, start, out):
            steps = zip(box.origin, self.strides, strict=True)
            offset = self.offset + sum(index * stride for index, stride in steps)
            self._gather(offset, view_as_raw(box.out, self.dtype.size).reshape(box.size), tracker)

    def _gather(self, offset: int, target: Any, tracker: ChecksumTracker | None) -> None:
        """Fill the array `target` with the box whose first element is at `offset` of the base.

        Along the axis with the longest stride, the box lies in the base as rows with gaps:

            [ row ]...gap...[ row ]...gap...[ row ]

        Narrow gaps are read along with the rows, and wide ones are skipped.
        """
        from numpy.lib.stride_tricks import as_strided

        shape = target.shape
        element_size = self.dtype.size
        axis = self._find_longest_stride_axis(shape)
        rows, row_stride = shape[axis], self.strides[axis]
        span = compute_extent(shape, self.strides)
        row_length = span - (rows - 1) * row_stride
        skips_gaps = rows > 1 and (row_stride - row_length) * element_size > _MAX_GAP_BYTES
        to_read = rows * row_length if skips_gaps else span
        if to_read * element_size > _MAX_GATHER_BYTES:
            self._gather_in_halves(offset, target, axis, tracker)
            return

        with scratch(to_read * element_size) as data:
            strides = self.strides
            if skips_gaps:
                row_bytes = row_length * element_size
                for row in range(rows):
                    piece = data[row * row_bytes : (row + 1) * row_bytes]
                    self.base.read_into(offset + row * row_stride, piece, tracker)
                strides = replace_axis(self.strides, axis, row_length)
            else:
                self.base.read_into(offset, data, tracker)
            byte_strides = [stride * element_size for stride in strides]
            _copy(as_strided(view_as_raw(data, element_size), shape, byte_strides), target)

    def _find_longest_stride_axis(self, shape: Shape) -> int:
        """Return the axis with the longest stride, of those on which a box has several elements."""
        axes = [axis for axis, size in enumerate(shape) if size > 1]
        return max(axes, key=lambda axis: self.strides[axis], default=0)

    def _gather_in_halves(
        self, offset: int, target: Any, axis: int, tracker: ChecksumTracker | None
    ) -> None:
        half = target.shape[axis] // 2
        earlier_axes = (slice(None),) * axis
        first_half = target[(*earlier_axes, slice(None, half))]
        second_half = target[(*earlier_axes, slice(half, None))]
        self._gather(offset, first_half, tracker)
        self._gather(offset + half * self.strides[axis], second_half, tracker)


def _copy(source: Any, target: Any) -> None:
    """Copy between two arrays of one shape.

    Elements that lie a multiple of a large power of two apart evict each other from the cache. So
    such a transpose goes through a copy of the source whose rows are a little longer.
    """
    import numpy as np

    source, target = source.squeeze(), target.squeeze()
    if source.ndim != 2 or source.strides[0] != source.itemsize or source.strides[1] % _ALIASING:
        target[...] = source
        return
    length, rows = source.shape
    padded_length = length + _CACHE_LINE // source.itemsize
    with scratch(rows * padded_length * source.itemsize) as buffer:
        padded = np.frombuffer(buffer, source.dtype).reshape(rows, padded_length)[:, :length]
        padded[...] = source.T
        target[...] = padded.T


class SpooledTranspose(Tensor):
    """A large transpose, read through a temporary file so that its base is read only once.

    The view is cut into slabs that are each contiguous in the base. Each is transposed by itself
    and written to the file, where the slabs are tiles with long rows.
    """

    __slots__ = ("_lock", "_tiled", "_tracker", "_unread", "axis", "strided")

    def __init__(self, strided: Strided, axis: int) -> None:
        super().__init__(strided.dtype, strided.shape)
        self.strided = strided
        self.axis = axis
        self._lock = threading.Lock()
        self._tiled: Tensor | None = None
        self._tracker: ChecksumTracker | None = None  # the tracker that saw the file's bytes
        self._unread = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return SpooledTranspose, (self.strided, self.axis)

    @property
    def preferred_read_size(self) -> int:
        return _READ

    def read_into(self, start: int, out: memoryview, tracker: ChecksumTracker | None) -> None:
        with self._lock:
            tiled = self._tiled
            if tiled is None or tracker is not self._tracker:
                tiled = self._spooled(tracker)
                self._tracker, self._unread = tracker, self.nbytes
            self._unread -= len(out)
            self._tiled = tiled if self._unread > 0 else None  # the last read frees the file
        tiled.read_into(start, out, None)

    def _spooled(self, tracker: ChecksumTracker | None) -> Tensor:
        slabs = self._make_slabs()
        spool = Spool("a transposed tensor")
        offsets = list(accumulate((slab.nbytes for slab in slabs), initial=0))

        def make_worker() -> Callable[[tuple[Tensor, int]], None]:
            return partial(_write_slab, spool, memoryview(bytearray(_READ)), tracker)

        for_each(zip(slabs, offsets, strict=False), make_worker, _THREADS)
        stored = [
            Stored(self.dtype, slab.shape, spool, offset)
            for slab, offset in zip(slabs, offsets, strict=False)
        ]
        return tiles.concatenate(stored, self.axis)

    def _make_slabs(self) -> list[Tensor]:
        whole, axis = self.strided, self.axis
        length = self.shape[axis]
        thickness = max(1, _READ * length // self.nbytes)
        slabs: list[Tensor] = []
        for first in range(0, length, thickness):
            shape = replace_axis(self.shape, axis, min(thickness, length - first))
            offset = whole.offset + first * whole.strides[axis]
            slabs.append(Strided(whole.base, offset, shape, whole.strides))
        return slabs


def _write_slab(
    spool: Spool, buffer: memoryview, tracker: ChecksumTracker | None, job: tuple[Tensor, int]
) -> None:
    slab, slab_offset = job
    for offset in range(0, slab.nbytes, len(buffer)):
        piece = buffer[: slab.nbytes - offset]
        slab.read_into(offset // slab.dtype.size, piece, tracker)
        spool.write(slab_offset + offset, piece)
