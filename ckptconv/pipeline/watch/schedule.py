"""Which checkpoints a watch exports, and which exports it keeps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptconv.errors import UsageError
from ckptconv.pipeline.watch.state import Export
from ckptconv.runs.choose import Choice

_LONGEST_INTERVAL = 1e9  # seconds; time.sleep refuses much more


class Period(NamedTuple):
    """The steps of a trial from one multiple of --every to the next, which get one export."""

    trial: str | None
    number: int  # 0 for the steps before the first multiple


@dataclass(frozen=True)
class Schedule:
    """The flags that are watch's own."""

    choice: Choice = field(default_factory=Choice)
    every: int | None = None
    keep: int | None = None
    interval: float = 10.0
    once: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.interval < _LONGEST_INTERVAL:
            raise UsageError("--interval takes a number of seconds above 0.")

    @property
    def most_kept(self) -> int | None:
        """How many exports stay. With --best that is one, unless --keep says more."""
        if self.keep:
            return self.keep
        return 1 if self.choice.best else None

    def period_of(self, export: Export) -> Period | None:
        if not self.every:
            return None
        return Period(export.trial, int(export.step or 0) // self.every)

    def rank(self, export: Export) -> float:
        """Higher is better: a later step, or with --best a better value."""
        if not self.choice.best:
            return export.step or 0
        if export.metric != self.choice.best or export.value is None:
            return math.inf  # from a watch with another metric, so not this one's to prune
        return export.value if self.choice.mode == "max" else -export.value

    def wants(self, export: Export, earlier: Sequence[Export]) -> bool:
        """Whether a new checkpoint is due, and good enough not to be pruned at once."""
        if period := self.period_of(export):
            is_served = any(self.period_of(other) == period for other in earlier)
            if period.number == 0 or is_served:
                return False
        ranked = self._best_first(earlier)
        if self.most_kept is None or len(ranked) < self.most_kept:
            return True
        return self.rank(export) > self.rank(ranked[self.most_kept - 1])

    def surplus(self, exports: Sequence[Export]) -> list[Export]:
        """The finished exports that are no longer among those to keep."""
        if self.most_kept is None:
            return []
        return self._best_first(exports)[self.most_kept :]

    def _best_first(self, exports: Sequence[Export]) -> list[Export]:
        """Of equal steps the later export wins, and of equal values the earlier."""
        done = [export for export in exports if export.state == "done"]
        ranked = [export for export in done if self.rank(export) < math.inf]
        if not self.choice.best:
            ranked.reverse()
        return sorted(ranked, key=self.rank, reverse=True)
