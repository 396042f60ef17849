"""Working memory that a thread keeps, since fresh memory costs as much as reading into it."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ckptconv.storage.sources import PAGE_BYTES


class _Spares(threading.local):
    """One thread's idle buffers. It has several where one node reads through another."""

    def __init__(self) -> None:
        self.buffers: list[memoryview] = []


_spares = _Spares()


@contextmanager
def scratch(size: int) -> Iterator[memoryview]:
    """So many bytes of any content, for the length of the block."""
    buffer = _spares.buffers.pop() if _spares.buffers else memoryview(bytearray())
    if len(buffer) < size:
        buffer = page_aligned(size)
    yield buffer[:size]
    _spares.buffers.append(buffer)


def page_aligned(size: int) -> memoryview:
    """At least so many new bytes, which start where a page does.

    malloc's large blocks start 16 bytes into a page. AMD's Zen 3 copies five times as slowly
    to a place that lies 1 to 31 bytes further into its page than the source does in its own.
    """
    import ctypes

    block = bytearray(size + PAGE_BYTES)
    address = ctypes.addressof(ctypes.c_char.from_buffer(block))
    return memoryview(block)[-address % PAGE_BYTES :]
