"""A few threads that pull from one iterator.

Not ThreadPoolExecutor: its map() queues every item at once, and a future for each megabyte costs
both memory and time.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from ckptconv.storage.sources import CHUNK
from ckptconv.storage.tree import Store

Item = TypeVar("Item")


class Pace(NamedTuple):
    threads: int
    chunk: int


def pace_for(*stores: Store) -> Pace:
    if any(store.latency_bound for store in stores):
        return Pace(8, 8 * CHUNK)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return Pace(min(4, max(2, cores or 2)), CHUNK)


def for_each(
    items: Iterator[Item], make_worker: Callable[[], Callable[[Item], None]], threads: int
) -> None:
    """The first error, or Ctrl-C, stops every thread before it is raised."""
    lock, errors = threading.Lock(), list[BaseException]()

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

    helpers = [threading.Thread(target=work, daemon=True) for _ in range(threads - 1)]
    try:
        for helper in helpers:
            helper.start()
        work()
        for helper in helpers:
            helper.join()
    except BaseException as error:
        errors.insert(0, error)
        for helper in filter(threading.Thread.is_alive, helpers):
            helper.join()
    if errors:
        raise next((error for error in errors if not isinstance(error, Exception)), errors[0])
