"""Telling the caller how far a job has come."""

import threading
from collections.abc import Callable

Progress = Callable[[int, int], None]  # gets the bytes done, and the bytes in all
Advance = Callable[[int], None]  # gets the bytes that one thread has just done


def counting(total: int, progress: Progress | None) -> Advance:
    """A function for any thread to call, which calls `progress` from one thread at a time."""
    lock = threading.Lock()
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        if progress is None:
            return
        with lock:
            done += amount
            progress(done, total)

    advance(0)
    return advance
