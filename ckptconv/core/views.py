"""Tensors whose elements have to be gathered: strided views, and tiles.

A box is a rectangular part of a tensor: an origin and a size, each with a number for every axis.
Offsets and strides count elements, not bytes.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ckptconv.core.tensor import Joined, Segment, Shape, Tensor
from ckptconv.storage.ledger import Ledger
from ckptconv.storage.sources import CHUNK

_SCRATCH = 2 * CHUNK  # the most bytes to hold while gathering
_GAP = 16 << 10  # reading this many unwanted bytes costs about as much as one more call
_WIDEST_INTEGER = 8  # bytes
_MOST_CUT_AXES = 6  # no mesh has more dimensions, and a box's corners double with each


def contiguous_strides(shape: Shape) -> Shape:
    """The strides of a tensor whose elements lie in C order with no gaps."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def extent(shape: Shape, strides: Shape) -> int:
    """How many elements a view spans, from its first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def is_contiguous(shape: Shape, strides: Shape) -> bool:
    """Whether a view's elements lie in C order with no gaps, as an empty view's always do."""
    expected = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != expected:
            return 0 in shape
        expected *= size
    return True


def view(base: Tensor, offset: int, shape: Shape, strides: Shape) -> Tensor:
    """What torch calls `as_strided`. The caller has checked that it lies within `base`."""
    if is_contiguous(shape, strides):
        return Segment(base, offset, shape)
    return Strided(base, offset, shape, strides)


def narrow(base: Tensor, axis: int, start: int, length: int) -> Tensor:
    """The part of `base` from `start` to `start + length` along one axis."""
    strides = contiguous_strides(base.shape)
    shape = _replaced(base.shape, axis, length)
    return view(base, start * strides[axis], shape, strides)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Join parts along an axis. The caller has checked their dtypes and their other axes."""
    first_shape = parts[0].shape
    zeros = (0,) * len(first_shape)
    tiles = []
    position = 0
    for part in parts:
        tiles.append(Tile(_replaced(zeros, axis, position), part))
        position += part.shape[axis]
    return tiled(_replaced(first_shape, axis, position), tiles)


def _replaced(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


def boxes(shape: Shape, start: int, count: int) -> Iterator[tuple[Shape, Shape]]:
    """Cut a run of elements into a few (origin, size) boxes, each contiguous in C order.

    . . a a      a: the rest of a row
    b b b b      b: whole rows
    b b b b
    c . . .      c: the start of a row
    """
    strides = contiguous_strides(shape)
    while count:
        origin = tuple(start // stride % size for size, stride in zip(shape, strides, strict=True))
        # Go along the outermost axis on which the run has a whole step. The last always has one.
        axis = 0
        while start % strides[axis] != 0 or strides[axis] > count:
            axis += 1
        steps = min(count // strides[axis], shape[axis] - origin[axis])
        yield origin, (1,) * axis + (steps, *shape[axis + 1 :])
        start += steps * strides[axis]
        count -= steps * strides[axis]


def _opaque(buffer: Any, element_size: int) -> Any:
    """A NumPy vector over `buffer`, which moves its elements without interpreting them."""
    import numpy as np

    kind = "u" if element_size <= _WIDEST_INTEGER else "V"
    return np.frombuffer(buffer, f"{kind}{element_size}")


def _targets(tensor: Tensor, start: int, out: memoryview) -> Iterator[tuple[Shape, Any]]:
    """Split a read into boxes, and give each one's origin and the array in `out` that it fills."""
    unfilled = _opaque(out, tensor.dtype.size)
    for origin, size in boxes(tensor.shape, start, unfilled.size):
        count = math.prod(size)
        yield origin, unfilled[:count].reshape(size)
        unfilled = unfilled[count:]


class Strided(Tensor):
    """A view whose elements are not consecutive in its base, such as a transpose or a column."""

    __slots__ = ("base", "offset", "strides")

    def __init__(self, base: Tensor, offset: int, shape: Shape, strides: Shape) -> None:
        super().__init__(base.dtype, shape)
        self.base = base
        self.offset = offset
        # An axis of one element is never stepped along, so a file may give it any stride.
        self.strides = tuple(
            stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)
        )

    @property
    def best_read(self) -> int:
        return 16 * CHUNK  # each read of a transpose visits every row of the original

    def read_into(self, start: int, out: memoryview, ledger: Ledger | None) -> None:
        for origin, target in _targets(self, start, out):
            steps = zip(origin, self.strides, strict=True)
            offset = self.offset + sum(index * stride for index, stride in steps)
            self._gather(offset, target, ledger)

    def _gather(self, offset: int, target: Any, ledger: Ledger | None) -> None:
        """Fill the array `target` with the box whose first element is at `offset` of the base.

        Along the axis with the longest stride, the box lies in the base as rows with gaps:

            [ row ]...gap...[ row ]...gap...[ row ]

        Narrow gaps are read along with the rows, and wide ones are skipped.
        """
        from numpy.lib.stride_tricks import as_strided

        shape = target.shape
        element_size = self.dtype.size
        axis = self._longest_stride_axis(shape)
        rows, row_stride = shape[axis], self.strides[axis]
        span = extent(shape, self.strides)
        row_length = span - (rows - 1) * row_stride
        skips_gaps = rows > 1 and (row_stride - row_length) * element_size > _GAP
        to_read = rows * row_length if skips_gaps else span
        if to_read * element_size > _SCRATCH:
            self._gather_in_halves(offset, target, axis, ledger)
            return

        data = memoryview(bytearray(to_read * element_size))
        strides_in_data = self.strides
        if skips_gaps:
            row_bytes = row_length * element_size
            for row in range(rows):
                piece = data[row * row_bytes : (row + 1) * row_bytes]
                self.base.read_into(offset + row * row_stride, piece, ledger)
            strides_in_data = _replaced(self.strides, axis, row_length)
        else:
            self.base.read_into(offset, data, ledger)
        byte_strides = [stride * element_size for stride in strides_in_data]
        target[...] = as_strided(_opaque(data, element_size), shape, byte_strides)

    def _longest_stride_axis(self, shape: Shape) -> int:
        """Of the axes on which a box has several elements, the one with the longest stride."""
        axes = [axis for axis, size in enumerate(shape) if size > 1]
        return max(axes, key=lambda axis: self.strides[axis], default=0)

    def _gather_in_halves(self, offset: int, target: Any, axis: int, ledger: Ledger | None) -> None:
        half = target.shape[axis] // 2
        earlier_axes = (slice(None),) * axis
        first_half = target[(*earlier_axes, slice(None, half))]
        second_half = target[(*earlier_axes, slice(half, None))]
        self._gather(offset, first_half, ledger)
        self._gather(offset + half * self.strides[axis], second_half, ledger)


class Tile(NamedTuple):
    """A tensor that is a box of a larger one, and where in the larger one it starts."""

    origin: Shape
    tensor: Tensor


def covers_exactly(shape: Shape, tiles: Sequence[Tile]) -> bool:
    """Whether the tiles fill `shape` with no gap and no overlap.

    Give a box's corners alternating signs. Where boxes meet, their corners cancel:

        +-----(-)   +-----(-)       +-----------(-)
        |      |    |      |    =   |            |
       (-)-----+   (-)-----+       (-)-----------+

    A box is the signed sum of the orthants at its corners, and orthants are independent, so
    the tiles add up to the whole exactly when all their corners cancel against its own.
    """
    for tile in tiles:
        if len(tile.origin) != len(shape) or len(tile.tensor.shape) != len(shape):
            return False
    filled = [tile for tile in tiles if tile.tensor.numel]
    if not filled:
        return 0 in shape
    cut_axes = _cut_axes(shape, filled)
    if len(cut_axes) > _MOST_CUT_AXES:
        return False
    return _corners_cancel(shape, filled, cut_axes)


def _corners_cancel(shape: Shape, tiles: Sequence[Tile], cut_axes: Sequence[int]) -> bool:
    """Whether the tiles' signed corners add up to those of the whole."""
    balance: dict[Shape, int] = {}
    for corner, sign in _signed_corners((0,) * len(shape), shape, cut_axes):
        balance[corner] = balance.get(corner, 0) - sign
    for tile in tiles:
        for corner, sign in _signed_corners(tile.origin, tile.tensor.shape, cut_axes):
            balance[corner] = balance.get(corner, 0) + sign
    return not any(balance.values())


def _cut_axes(shape: Shape, tiles: Sequence[Tile]) -> list[int]:
    """The axes along which some tile does not span the whole."""
    return [
        axis
        for axis, size in enumerate(shape)
        if any(tile.origin[axis] != 0 or tile.tensor.shape[axis] != size for tile in tiles)
    ]


def _signed_corners(origin: Shape, size: Shape, axes: Sequence[int]) -> list[tuple[Shape, int]]:
    """A box's corners on the given axes, each with a sign that flips at every far side."""
    corners: list[tuple[Shape, int]] = [((), 1)]
    for axis in axes:
        near, far = origin[axis], origin[axis] + size[axis]
        doubled = []
        for corner, sign in corners:
            doubled.append(((*corner, near), sign))
            doubled.append(((*corner, far), -sign))
        corners = doubled
    return corners


def tiled(shape: Shape, tiles: Sequence[Tile]) -> Tensor:
    """One tensor from tiles that cover it exactly."""
    filled = [tile for tile in tiles if tile.tensor.numel]
    filled.sort(key=lambda tile: tile.origin)
    are_whole_rows = all(tile.tensor.shape[1:] == shape[1:] for tile in filled)
    if not are_whole_rows:
        return Tiled(shape, filled)
    # Whole rows lie end to end, which needs no NumPy. An empty tensor still needs a tile's dtype.
    parts = [tile.tensor for tile in filled or tiles]
    return Segment(Joined(parts), 0, shape)


class Tiled(Tensor):
    """A tensor made of tiles that cover it exactly. They are sorted by origin, and not empty."""

    __slots__ = ("first_rows", "tallest", "tiles")

    def __init__(self, shape: Shape, tiles: Sequence[Tile]) -> None:
        super().__init__(tiles[0].tensor.dtype, shape)
        self.tiles = tiles
        self.first_rows = [tile.origin[0] for tile in tiles]
        self.tallest = max(tile.tensor.shape[0] for tile in tiles)

    def read_into(self, start: int, out: memoryview, ledger: Ledger | None) -> None:
        for origin, target in _targets(self, start, out):
            for tile in self._tiles_near(first_row=origin[0], rows=target.shape[0]):
                self._copy(tile, origin, target, ledger)

    def _tiles_near(self, first_row: int, rows: int) -> Sequence[Tile]:
        """The tiles that may reach into some rows: all that do, and perhaps a few more."""
        first = bisect_right(self.first_rows, first_row - self.tallest)
        stop = bisect_left(self.first_rows, first_row + rows)
        return self.tiles[first:stop]

    def _copy(self, tile: Tile, origin: Shape, target: Any, ledger: Ledger | None) -> None:
        """Copy the part of a tile that lies in the box at `origin` into that box's array.

        The box is contiguous in the whole, so the part is contiguous in the tile: one read.
        """
        import numpy as np

        place_in_target = []
        start_in_tile = 0  # the number of the part's first element, built up an axis at a time
        for axis, tile_size in enumerate(tile.tensor.shape):
            tile_start, box_start = tile.origin[axis], origin[axis]
            low = max(tile_start, box_start)
            high = min(tile_start + tile_size, box_start + target.shape[axis])
            if low >= high:
                return
            place_in_target.append(slice(low - box_start, high - box_start))
            start_in_tile = start_in_tile * tile_size + (low - tile_start)
        part = target[tuple(place_in_target)]
        data = np.empty(part.shape, part.dtype)
        data_as_bytes = data.reshape(-1).view(np.uint8).data
        tile.tensor.read_into(start_in_tile, data_as_bytes, ledger)
        part[...] = data
