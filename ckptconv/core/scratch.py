"""Working memory that a thread keeps, since fresh memory costs as much as reading into it."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Spares(threading.local):
    """One thread's idle buffers. It has several where one node reads through another."""

    def __init__(self) -> None:
        self.buffers: list[bytearray] = []


_spares = _Spares()


@contextmanager
def scratch(size: int) -> Iterator[memoryview]:
    """So many bytes of any content, for the length of the block."""
    buffer = _spares.buffers.pop() if _spares.buffers else bytearray()
    if len(buffer) < size:
        buffer = bytearray(size)
    yield memoryview(buffer)[:size]
    _spares.buffers.append(buffer)
