"""Detects that a run has been restarted, after which a lower step can be the newer one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from ckptconv.commands.reports import name_checkpoint
from ckptconv.pipeline.watch_record import Fingerprint

if TYPE_CHECKING:
    from ckptconv.commands.watch.candidates import Candidate


def find_furthest_positions(fingerprints: Iterable[Fingerprint]) -> dict[str | None, float]:
    """Return the furthest of these positions in each trial."""
    furthest: dict[str | None, float] = {}
    for known in fingerprints:
        furthest[known.trial] = max(known.position, furthest.get(known.trial, 0))
    return furthest


def describe_restart(
    new: Sequence[Candidate], restarts: int, furthest: float, furthest_on_disk: float
) -> str | None:
    """Describe the evidence that one trial has restarted, or return None if there is none."""
    for candidate in new:
        name = name_checkpoint(candidate.saved.path)
        position, earlier = candidate.entry.mark.position, candidate.history.mark
        if earlier and earlier.restarts == restarts:
            # A tag such as `last` moves on to a later step without a restart.
            has_moved_on = position > earlier.position
            was_being_written = not candidate.history.export and earlier.position == furthest
            if not has_moved_on and not was_being_written:
                return f"{name} has been saved again"
        if position < int(furthest) and furthest_on_disk < int(furthest):
            return f"{name} is new, and the saves up to step {int(furthest)} have gone"
    return None
