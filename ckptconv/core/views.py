"""Tensors whose elements have to be gathered: strided views, and tiles."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ckptconv.core.tensor import Joined, Segment, Shape, Tensor
from ckptconv.storage.checksums import Ledger
from ckptconv.storage.sources import CHUNK

_SCRATCH = 2 * CHUNK
_GAP = 16 << 10  # reading this many unwanted bytes costs about as much as one more call


def contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def extent(shape: Shape, strides: Shape) -> int:
    """How many elements a view spans, from its first to its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))


def is_contiguous(shape: Shape, strides: Shape) -> bool:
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
    strides = contiguous_strides(base.shape)
    shape = (*base.shape[:axis], length, *base.shape[axis + 1 :])
    return view(base, start * strides[axis], shape, strides)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    """The caller has checked that the parts agree in dtype and on the other axes."""
    first, tiles, position = parts[0].shape, [], 0
    for part in parts:
        tiles.append(Tile((0,) * axis + (position,) + (0,) * (len(first) - axis - 1), part))
        position += part.shape[axis]
    return tiled((*first[:axis], position, *first[axis + 1 :]), tiles)


def boxes(shape: Shape, start: int, count: int) -> Iterator[tuple[Shape, Shape]]:
    """Cut a run of elements into a few (origin, size) boxes, each contiguous in C order."""
    strides = contiguous_strides(shape)
    while count:
        origin = tuple(start // stride % size for size, stride in zip(shape, strides, strict=True))
        axis = next(a for a, s in enumerate(strides) if start % s == 0 and s <= count)
        length = min(count // strides[axis], shape[axis] - origin[axis])
        yield origin, (1,) * axis + (length, *shape[axis + 1 :])
        start, count = start + length * strides[axis], count - length * strides[axis]


def _opaque(buffer: Any, size: int) -> Any:
    """An array that moves elements of `size` bytes without interpreting them."""
    import numpy as np

    return np.frombuffer(buffer, f"u{size}" if size <= 8 else f"V{size}")


class Strided(Tensor):
    __slots__ = ("base", "offset", "strides")

    def __init__(self, base: Tensor, offset: int, shape: Shape, strides: Shape) -> None:
        super().__init__(base.dtype, shape)
        self.base, self.offset = base, offset
        self.strides = tuple(s if n > 1 else 0 for n, s in zip(shape, strides, strict=True))

    @property
    def best_read(self) -> int:
        return 16 * CHUNK  # each read of a transpose visits every row of the original

    def read_into(self, start: int, out: memoryview, ledger: Ledger | None) -> None:
        flat = _opaque(out, self.dtype.size)
        for origin, size in boxes(self.shape, start, flat.size):
            offset = self.offset + sum(i * s for i, s in zip(origin, self.strides, strict=True))
            self._gather(offset, flat[: math.prod(size)].reshape(size), ledger)
            flat = flat[math.prod(size) :]

    def _gather(self, offset: int, target: Any, ledger: Ledger | None) -> None:
        from numpy.lib.stride_tricks import as_strided

        shape, strides, size = target.shape, list(self.strides), self.dtype.size
        axis = max(range(len(shape)), key=lambda a: strides[a] if shape[a] > 1 else -1)
        whole = extent(shape, self.strides)
        row = whole - (shape[axis] - 1) * strides[axis]
        scattered = shape[axis] > 1 and (strides[axis] - row) * size > _GAP
        if (row * shape[axis] if scattered else whole) * size > _SCRATCH:
            half, before = shape[axis] // 2, (slice(None),) * axis
            self._gather(offset, target[(*before, slice(half))], ledger)
            self._gather(
                offset + half * strides[axis], target[(*before, slice(half, None))], ledger
            )
            return
        if scattered:
            data = memoryview(bytearray(row * shape[axis] * size))
            for index in range(shape[axis]):
                piece = data[index * row * size : (index + 1) * row * size]
                self.base.read_into(offset + index * strides[axis], piece, ledger)
            strides[axis] = row
        else:
            data = memoryview(self.base.read(offset, whole, ledger))
        target[...] = as_strided(_opaque(data, size), shape, [s * size for s in strides])


class Tile(NamedTuple):
    origin: Shape
    tensor: Tensor


def covers_exactly(shape: Shape, tiles: Sequence[Tile]) -> bool:
    """Whether the tiles fill `shape` with no gap and no overlap.

    A box is the signed sum of the orthants at its corners, and orthants are independent, so
    the tiles add up to the whole exactly when all their corners cancel against its own.
    """
    if any(len(t.origin) != len(shape) or len(t.tensor.shape) != len(shape) for t in tiles):
        return False
    filled = [(t.origin, t.tensor.shape) for t in tiles if t.tensor.numel]
    if not filled:
        return 0 in shape
    zeros = (0,) * len(shape)
    cut = [a for a, n in enumerate(shape) if any(o[a] or s[a] != n for o, s in filled)]
    if len(cut) > 6:  # no mesh has so many dimensions, and corners double with each
        return False
    balance: dict[Shape, int] = {}
    for origin, size, weight in [(zeros, shape, -1), *((o, s, 1) for o, s in filled)]:
        corners: list[tuple[Shape, int]] = [((), weight)]
        for axis in cut:
            ends = ((origin[axis], 1), (origin[axis] + size[axis], -1))
            corners = [((*at, end), sign * flip) for at, sign in corners for end, flip in ends]
        for corner, sign in corners:
            balance[corner] = balance.get(corner, 0) + sign
    return not any(balance.values())


def tiled(shape: Shape, tiles: Sequence[Tile]) -> Tensor:
    """One tensor from tiles that cover it exactly."""
    filled = sorted((tile for tile in tiles if tile.tensor.numel), key=lambda tile: tile.origin)
    if all(tile.tensor.shape[1:] == shape[1:] for tile in filled):
        return Segment(Joined([tile.tensor for tile in filled or tiles]), 0, shape)
    return Tiled(shape, filled)


class Tiled(Tensor):
    __slots__ = ("first_rows", "tallest", "tiles")

    def __init__(self, shape: Shape, tiles: Sequence[Tile]) -> None:
        super().__init__(tiles[0].tensor.dtype, shape)
        self.tiles = tiles
        self.first_rows = [tile.origin[0] for tile in tiles]
        self.tallest = max(tile.tensor.shape[0] for tile in tiles)

    def read_into(self, start: int, out: memoryview, ledger: Ledger | None) -> None:
        flat = _opaque(out, self.dtype.size)
        for origin, size in boxes(self.shape, start, flat.size):
            target, flat = flat[: math.prod(size)].reshape(size), flat[math.prod(size) :]
            first = bisect_right(self.first_rows, origin[0] - self.tallest)
            for tile in self.tiles[first : bisect_left(self.first_rows, origin[0] + size[0])]:
                self._copy(tile, origin, target, ledger)

    def _copy(self, tile: Tile, origin: Shape, target: Any, ledger: Ledger | None) -> None:
        """A contiguous box of the whole meets a tile in a contiguous box of the tile."""
        import numpy as np

        where, first = [], 0
        for axis, (at, length) in enumerate(zip(tile.origin, tile.tensor.shape, strict=True)):
            low, high = max(at, origin[axis]), min(at + length, origin[axis] + target.shape[axis])
            if low >= high:
                return
            where.append(slice(low - origin[axis], high - origin[axis]))
            first = first * length + low - at
        part = target[tuple(where)]
        data = np.empty(part.shape, part.dtype)
        tile.tensor.read_into(first, data.reshape(-1).view(np.uint8).data, ledger)
        part[...] = data
