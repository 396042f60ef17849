"""Reading whole tensors without writing them, a piece at a time on a few threads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeVar

from ckptconv.core.tensor import Tensor
from ckptconv.engine.io_settings import choose_io_settings
from ckptconv.storage.checksum_tracker import ChecksumTracker
from ckptconv.storage.session import ReadSession
from ckptconv.storage.threads import for_each

Key = TypeVar("Key")
Result = TypeVar("Result")

# Narrow elements are widened once read, so a piece is sized as if they had this many bytes.
_MIN_ELEMENT_SIZE = 4


def scan(
    groups: Mapping[Key, Sequence[Tensor]],
    measure: Callable[[Key, list[bytearray]], Result],
    collect: Callable[[Key, int, Result], None],
    session: ReadSession,
    skip: Container[Key] = (),
) -> None:
    """Read the tensors of each group side by side. They must have the same number of elements.

    `measure` is called from several threads, with the bytes of the same range of elements from each
    tensor. `collect` gets the number of those elements and the result, one piece at a time and in
    order, so that sums are the same in every run. Reading stops for a key once it is in `skip`.
    """
    io_settings = choose_io_settings(session)
    lock = threading.Lock()
    waiting: dict[int, tuple[Key, int, Result]] = {}
    collected = 0

    def list_pieces() -> Iterator[tuple[Key, range]]:
        for key, tensors in groups.items():
            count = tensors[0].numel
            step = max(_choose_elements_per_read(tensor, io_settings.chunk) for tensor in tensors)
            for start in range(0, count, step):
                if key in skip:
                    break
                yield key, range(start, min(start + step, count))

    def read(reader: _Reader, piece: tuple[int, tuple[Key, range]]) -> None:
        nonlocal collected
        number, (key, elements) = piece
        count = len(elements)
        result = measure(key, reader.read(groups[key], elements, session.tracker))
        with lock:
            waiting[number] = key, count, result
            while collected in waiting:
                collect(*waiting.pop(collected))
                collected += 1

    for_each(enumerate(list_pieces()), lambda: partial(read, _Reader()), io_settings.threads)


class _Reader:
    """One thread's buffers. Fresh memory would cost as much as reading into it."""

    def __init__(self) -> None:
        self._buffers: dict[int, bytearray] = {}  # the largest so far, by a tensor's position

    def read(
        self, tensors: Sequence[Tensor], elements: range, tracker: ChecksumTracker
    ) -> list[bytearray]:
        data = []
        for position, tensor in enumerate(tensors):
            size, kept = len(elements) * tensor.dtype.size, self._buffers.get(position, bytearray())
            data.append(kept if len(kept) == size else bytearray(size))
            if size > len(kept):
                self._buffers[position] = data[-1]
            tensor.read_into(elements.start, memoryview(data[-1]), tracker)
        return data


def _choose_elements_per_read(tensor: Tensor, chunk: int) -> int:
    return max(chunk, tensor.preferred_read_size) // max(_MIN_ELEMENT_SIZE, tensor.dtype.size)
