"""Lazy tensors. Each node knows where its elements are, and none holds them.

The one way to read is a run of elements in C order. The nodes in this file only copy bytes,
so a plain conversion never imports NumPy.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate

from ckptconv.core.dtypes import DType
from ckptconv.errors import damaged
from ckptconv.storage.checksums import Ledger
from ckptconv.storage.sources import CHUNK, Source

Shape = tuple[int, ...]


class Tensor(ABC):
    """A tie is one Tensor under two names, so tensors compare by identity."""

    __slots__ = ("dtype", "shape")

    def __init__(self, dtype: DType, shape: Shape) -> None:
        self.dtype, self.shape = dtype, shape

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.size

    @property
    def best_read(self) -> int:
        """How many bytes to ask for at a time."""
        return CHUNK

    @abstractmethod
    def read_into(self, start: int, out: memoryview, ledger: Ledger | None) -> None:
        """Fill `out` with the little-endian elements from number `start` on."""

    def read(self, start: int, count: int, ledger: Ledger | None) -> bytearray:
        out = bytearray(count * self.dtype.size)
        if out:
            self.read_into(start, memoryview(out), ledger)
        return out

    def load(self, ledger: Ledger | None = None) -> bytearray:
        """Every byte. Without a ledger to finish later, the checksums are checked now."""
        own = Ledger()
        out = bytearray(self.nbytes)
        step = self.best_read
        for offset in range(0, len(out), step):
            piece = memoryview(out)[offset : offset + step]
            self.read_into(offset // self.dtype.size, piece, ledger or own)
        own.finish()
        return out


class Stored(Tensor):
    """Elements that lie in order in a source."""

    __slots__ = ("offset", "source")

    def __init__(self, dtype: DType, shape: Shape, source: Source, offset: int = 0) -> None:
        self.dtype, self.shape, self.source, self.offset = dtype, shape, source, offset
        if offset < 0 or (self.nbytes and offset + self.nbytes > source.size):
            raise damaged(source.label, f"a tensor of shape {list(shape)} runs past its data")

    def read_into(self, start: int, out: memoryview, ledger: Ledger | None) -> None:
        self.source.read_into(self.offset + start * self.dtype.size, out, ledger)


class Segment(Tensor):
    """Consecutive elements of another tensor, under a new shape."""

    __slots__ = ("base", "start")

    def __init__(self, base: Tensor, start: int, shape: Shape) -> None:
        self.dtype, self.shape, self.base, self.start = base.dtype, shape, base, start

    def read_into(self, start: int, out: memoryview, ledger: Ledger | None) -> None:
        self.base.read_into(self.start + start, out, ledger)


class Joined(Tensor):
    """Tensors end to end, as one vector."""

    __slots__ = ("parts", "starts")

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self.parts = parts
        self.starts = [0, *accumulate(part.numel for part in parts)]
        super().__init__(parts[0].dtype, (self.starts[-1],))

    def read_into(self, start: int, out: memoryview, ledger: Ledger | None) -> None:
        size = self.dtype.size
        while len(out):
            index = bisect_right(self.starts, start) - 1
            count = min(self.starts[index + 1] - start, len(out) // size)
            self.parts[index].read_into(start - self.starts[index], out[: count * size], ledger)
            start, out = start + count, out[count * size :]


class Striped(Tensor):
    """`width` elements from `offset` of each vector in turn. All stripes share one list."""

    __slots__ = ("offset", "vectors", "width")

    def __init__(self, shape: Shape, vectors: Sequence[Tensor], offset: int, width: int) -> None:
        super().__init__(vectors[0].dtype, shape)
        self.vectors, self.offset, self.width = vectors, offset, width

    def read_into(self, start: int, out: memoryview, ledger: Ledger | None) -> None:
        size = self.dtype.size
        while len(out):
            index, within = divmod(start, self.width)
            count = min(self.width - within, len(out) // size)
            self.vectors[index].read_into(self.offset + within, out[: count * size], ledger)
            start, out = start + count, out[count * size :]


class Deferred(Tensor):
    """A tensor inside a container that is opened only when its elements are wanted."""

    __slots__ = ("_open", "_opened")

    def __init__(self, dtype: DType, shape: Shape, open_it: Callable[[], Tensor]) -> None:
        super().__init__(dtype, shape)
        self._open = open_it
        self._opened: Tensor | None = None

    def read_into(self, start: int, out: memoryview, ledger: Ledger | None) -> None:
        opened = self._opened or self._open()
        finished = start + len(out) // self.dtype.size == self.numel
        self._opened = None if finished else opened  # there can be millions of these
        opened.read_into(start, out, ledger)
