"""The checkpoints of a run that a watch has not exported yet."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ckptconv.errors import CkptconvError, UsageError
from ckptconv.pipeline.watch.journal import Journal
from ckptconv.pipeline.watch.schedule import Period, Schedule
from ckptconv.pipeline.watch.state import Export
from ckptconv.runs.choose import require_metric, trials_of
from ckptconv.runs.run import Run, Saved, Trial
from ckptconv.runs.trainers import number_in
from ckptconv.storage.tree import Stamp

Signature = dict[str, Stamp]  # the version of each file of a checkpoint, by its path


@dataclass(frozen=True)
class Candidate:
    """A new checkpoint, and the record that its export would get."""

    saved: Saved
    export: Export
    is_newest: bool  # of its trial, so that the trainer may still be writing it
    signature: Signature  # empty if a file went while we looked


@dataclass(frozen=True)
class CandidateFinder:
    """Looks through a run for what is new since the `earlier` exports."""

    schedule: Schedule
    earlier: Sequence[Export]
    journal: Journal

    def find(self, run: Run) -> list[Candidate]:
        """The new checkpoints, oldest first. Where only some are kept, the best come first."""
        candidates = []
        for trial in self._watched_trials(run):
            candidates += self._new_in(trial)
        if not candidates and not self.earlier:
            self._check_metric_is_logged(run)
        if self.schedule.most_kept:
            candidates.sort(key=lambda one: self.schedule.rank(one.export), reverse=True)
        return candidates

    def _new_in(self, trial: Trial) -> list[Candidate]:
        candidates = []
        periods_taken: set[Period] = set()
        originals = [saved for saved in trial.saved if not saved.is_copy]
        newest = {*trial.saved[-1:], *originals[-1:]}
        for saved in trial.saved:
            if not self._is_wanted(saved):
                continue
            export = self._record_for(trial, saved)
            period = self.schedule.period_of(export)
            if not _has_its_value(export) or period in periods_taken:
                continue
            # Once ranked, a later checkpoint would be exported ahead of its period's first.
            if period and self.schedule.most_kept:
                periods_taken.add(period)
            is_newest = saved in newest
            candidates.append(Candidate(saved, export, is_newest, _signature(saved)))
        return candidates

    def _is_wanted(self, saved: Saved) -> bool:
        """Say whether a checkpoint is new, and one that the user's choice allows."""
        choice = self.schedule.choice
        if saved.is_pruned or self._was_exported(saved):
            return False
        if saved.is_copy and choice.tag is None:
            return False  # its step is exported from the original
        return choice.admits(saved)

    def _record_for(self, trial: Trial, saved: Saved) -> Export:
        metric = self.schedule.choice.best
        return Export(
            checkpoint=saved.path,
            folder="",  # chosen when it is written
            trial=trial.id or None,
            step=number_in(saved.name) if saved.step is None else saved.step,
            metric=metric,
            value=saved.value(metric) if metric else None,
            parts=len(saved.places),
        )

    def _was_exported(self, saved: Saved) -> bool:
        """Most names with a number are saved once. A tag such as `last` is written over."""
        exports = [export for export in self.earlier if export.checkpoint == saved.path]
        if not exports:
            return False
        if exports[-1].parts < len(saved.places):
            self.journal.warn_once(
                f"{saved.path} got its critic after it was exported. Use `ckptconv convert`."
            )
        is_saved_once = any(map(str.isdigit, saved.name)) and not saved.may_be_rewritten
        if is_saved_once or saved.step is None:
            return True
        return any(export.step == saved.step for export in exports)

    def _watched_trials(self, run: Run) -> list[Trial]:
        try:
            return trials_of(run, self.schedule.choice.trial)
        except UsageError as error:
            if self.schedule.once:
                raise
            self.journal.warn_once(str(error))  # the trial may yet start
            return []

    def _check_metric_is_logged(self, run: Run) -> None:
        metric = self.schedule.choice.best
        if not metric or not any(trial.saved for trial in run.trials):
            return
        try:
            require_metric(run, metric)
        except UsageError as error:
            if self.schedule.once:
                raise
            if any(trial.metric_names() for trial in run.trials):
                self.journal.warn_once(str(error))  # the metric may yet be logged


def _has_its_value(export: Export) -> bool:
    """With --best, a checkpoint can be ranked only once its metric has a finite value."""
    if export.metric is None:
        return True
    return export.value is not None and math.isfinite(export.value)


def _signature(saved: Saved) -> Signature:
    try:
        return {file.path: file.store.stamp(file.path) for file in saved.all_files()}
    except CkptconvError:
        return {}
