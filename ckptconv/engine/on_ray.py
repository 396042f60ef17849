"""Writing planned files as Ray tasks, one for each file. Ray does the scheduling and retries."""

from __future__ import annotations

import logging
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ckptconv import extras
from ckptconv.core.plan import FilePlan
from ckptconv.engine import local as local_engine
from ckptconv.engine.io_settings import IoSettings
from ckptconv.engine.progress import Advance
from ckptconv.errors import OutputError, UsageError
from ckptconv.storage.checksum_tracker import ChecksumTracker
from ckptconv.storage.destination import StagingArea

_CANCEL_TIMEOUT_SECONDS = 60
_POLL_SECONDS = 0.05


def write_all(
    plans: list[FilePlan],
    staging_area: StagingArea,
    io_settings: IoSettings,
    tracker: ChecksumTracker,
    advance: Advance,
    address: str,
) -> None:
    """Write each file on the cluster, and record the tasks' reads in `tracker`."""
    with _connect(address) as ray:
        task = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(_write)
        pending = {task.remote(plan, staging_area, io_settings): plan for plan in plans}
        try:
            while pending:
                done = _wait_for_one(ray, list(pending))
                task_tracker, receipt = ray.get(done)
                plan = pending.pop(done)
                tracker.merge_from(task_tracker)
                staging_area.accept_receipt(plan.name, receipt)
                advance(plan.size)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, Exception):
                raise cause from None  # the same error as the local engine's
            raise OutputError(
                f"a Ray task failed ({type(error).__name__}). Check that every node has this "
                "version of ckptconv, and sees the input and the output under the same paths."
            ) from error
        finally:
            _cancel(ray, list(pending))


def _wait_for_one(ray: Any, tasks: list[Any]) -> Any:
    """Return a finished task. It waits in Python, where a signal's own exception gets through."""
    while not (done := ray.wait(tasks, timeout=0)[0]):
        time.sleep(_POLL_SECONDS)
    return done[0]


@contextmanager
def _connect(address: str) -> Iterator[Any]:
    """Yield the ray module, connected. An existing connection is reused and left open."""
    ray = extras.require("ray", "ray", "--ray")
    if ray.is_initialized():
        yield ray
        return
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise UsageError(
            f"no Ray cluster answers at {address}. Start one with `ray start --head`, or pass its "
            "address to --ray."
        ) from error
    try:
        with suppress(ValueError):  # only the main thread has handlers
            signal.signal(signal.SIGTERM, handler)  # Ray's own dumps the stack, and exits with 1
        yield ray
    finally:
        ray.shutdown()


def _cancel(ray: Any, tasks: list[Any]) -> None:
    """Stop the tasks and wait for them, since nothing may write once the stage is deleted."""
    for task in tasks:
        ray.cancel(task, force=True)
    if tasks:
        ray.wait(tasks, num_returns=len(tasks), timeout=_CANCEL_TIMEOUT_SECONDS)


def _write(
    plan: FilePlan, staging_area: StagingArea, io_settings: IoSettings
) -> tuple[ChecksumTracker, object]:
    """Write one file, as a Ray task, and return the task's tracker and the stage's receipt.

    The tracker is unfinished, since an input's checksum can span several tasks.
    """
    tracker = ChecksumTracker()
    local_engine.write(plan, staging_area, io_settings, tracker)
    return tracker, staging_area.receipt(plan.name)
