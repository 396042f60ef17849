"""What a watch has done so far."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from ckptconv.commands.reports import Report
from ckptconv.pipeline.watch_record import Export
from ckptconv.warning_kinds import WarningText


@dataclass(frozen=True)
class WatchReport(Report):
    """The result of `watch`. It fills as the results come, so Ctrl-C loses none."""

    source: str
    destination: str
    exported: list[Export] = field(default_factory=list)
    pruned: list[str] = field(default_factory=list)
    waiting: list[str] = field(default_factory=list)  # not complete at the last poll
    failed: dict[str, int] = field(default_factory=dict)  # checkpoint -> exit code
    warnings: list[WarningText] = field(default_factory=list)


@dataclass(frozen=True)
class Journal:
    """A watch's report, and the callbacks that show each event and warning as it happens."""

    report: WatchReport
    on_event: Callable[[str, str], None]  # gets a verb such as "exported", and the rest of the line
    on_warning: Callable[[WarningText], None]

    def warn_once(self, text: WarningText) -> None:
        if text not in self.report.warnings:
            self.warn(text)

    def warn(self, text: WarningText) -> None:
        self.report.warnings.append(text)
        self.on_warning(text)
