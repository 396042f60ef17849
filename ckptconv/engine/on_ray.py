"""The same plans as Ray tasks, one for each file. Scheduling and retries are Ray's."""

from __future__ import annotations

import logging

from ckptconv import extras
from ckptconv.core.plan import FilePlan
from ckptconv.engine import local
from ckptconv.engine.threads import Pace
from ckptconv.errors import OutputError, UsageError
from ckptconv.storage.checksums import Ledger
from ckptconv.storage.destination import Stage


def write_all(
    plans: list[FilePlan], stage: Stage, pace: Pace, advance: local.Advance, address: str
) -> Ledger:
    ray = extras.require("ray", "ray", "--ray")
    was_connected = ray.is_initialized()
    try:
        if not was_connected:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise UsageError(
            f"no Ray cluster answers at {address}. Start one with `ray start --head`, or pass its "
            "address to --ray."
        ) from error
    task = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(_write)
    pending = {task.remote(plan, stage, pace): plan.size for plan in plans}
    ledger = Ledger()
    try:
        while pending:
            (done,), _ = ray.wait(list(pending))
            ledger.absorb(ray.get(done))
            advance(pending.pop(done))
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), Exception):
            raise cause from None  # the same error as the local engine's
        raise OutputError(
            f"a Ray task failed ({type(error).__name__}). Check that every node has this version "
            "of ckptconv, and sees the input and the output under the same paths."
        ) from error
    finally:
        for reference in pending:  # nothing may write once the staging is cleared away
            ray.cancel(reference, force=True)
        if pending:
            ray.wait(list(pending), num_returns=len(pending), timeout=60)
        if not was_connected:
            ray.shutdown()
    return ledger


def _write(plan: FilePlan, stage: Stage, pace: Pace) -> Ledger:
    """A zip member can span several files' tasks, so the driver finishes its checksum."""
    return local.write_all([plan], stage, pace, lambda _: None)
