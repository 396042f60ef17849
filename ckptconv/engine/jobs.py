"""Cutting a file into jobs: runs of about one chunk, each read and then written in one call."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ckptconv.core.tensor import Tensor
from ckptconv.storage.checksums import Ledger


class Job(NamedTuple):
    offset: int
    size: int
    pieces: list[tuple[bytes | Tensor, int, int]]  # a part, and the start and count of its bytes

    def read_into(self, out: memoryview, ledger: Ledger) -> None:
        position = 0
        for part, start, count in self.pieces:
            piece = out[position : position + count]
            if isinstance(part, bytes):
                piece[:] = memoryview(part)[start : start + count]
            else:
                part.read_into(start // part.dtype.size, piece, ledger)
            position += count


def cut(parts: Iterable[bytes | Tensor], chunk: int) -> Iterator[Job]:
    """Small parts share a job, and jobs end on multiples of the chunk where elements allow."""
    offset = size = 0
    pieces: list[tuple[bytes | Tensor, int, int]] = []
    for part in parts:
        if isinstance(part, bytes):
            total, element, step = len(part), 1, chunk
        else:
            total, element, step = part.nbytes, part.dtype.size, max(chunk, part.best_read)
        start = 0
        while start < total:
            room = step - (offset + size) % chunk
            count = min(total - start, -(-room // element) * element)
            pieces.append((part, start, count))
            start, size = start + count, size + count
            if count >= room or size >= chunk:
                yield Job(offset, size, pieces)
                offset, size, pieces = offset + size, 0, []
    if pieces:
        yield Job(offset, size, pieces)
