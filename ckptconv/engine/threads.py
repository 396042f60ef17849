"""A few threads that pull from one iterator.

Not ThreadPoolExecutor: its map() queues every item at once, and a future for each megabyte costs
both memory and time.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from ckptconv.storage.session import ReadSession
from ckptconv.storage.sources import CHUNK

Item = TypeVar("Item")


class Pace(NamedTuple):
    """How many threads move bytes, and how many bytes each moves at a time."""

    threads: int
    chunk: int


_OVER_A_NETWORK = Pace(threads=8, chunk=8 * CHUNK)
_LEAST_THREADS = 2  # one can compute while the other waits for the disk
_MOST_THREADS = 4  # more only queue up for the disk


def pace_for(session: ReadSession) -> Pace:
    if session.is_latency_bound:
        return _OVER_A_NETWORK
    threads = min(_MOST_THREADS, max(_LEAST_THREADS, _cores()))
    return Pace(threads, CHUNK)


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def for_each(
    items: Iterator[Item], make_worker: Callable[[], Callable[[Item], None]], threads: int
) -> None:
    """Give each item to a worker. Each thread, the calling one included, makes its own worker.

    The first error, or Ctrl-C, stops every thread before it is raised.
    """
    lock = threading.Lock()
    errors: list[BaseException] = []

    def work() -> None:
        try:
            handle = make_worker()
            while not errors:
                with lock:
                    item = next(items, None)
                if item is None:
                    return
                handle(item)
        except BaseException as error:
            errors.append(error)

    others = [threading.Thread(target=work, daemon=True) for _ in range(threads - 1)]
    try:
        for thread in others:
            thread.start()
        work()
        for thread in others:
            thread.join()
    except BaseException as error:  # Ctrl-C while starting or waiting
        errors.insert(0, error)
        for thread in others:
            if thread.is_alive():
                thread.join()
    if errors:
        raise _most_urgent(errors)


def _most_urgent(errors: list[BaseException]) -> BaseException:
    """An interruption, if there was one, and otherwise the first error."""
    interruptions = [error for error in errors if not isinstance(error, Exception)]
    return (interruptions or errors)[0]
