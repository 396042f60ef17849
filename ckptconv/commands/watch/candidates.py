"""Finds the checkpoints of a run that `watch` has not exported yet."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from itertools import chain

from ckptconv.commands.watch import restarts, rivals
from ckptconv.commands.watch.fingerprints import (
    Change,
    Signature,
    detect_change,
    get_latest_mtime,
    is_half_rewritten,
    read_signature,
    select_versions,
)
from ckptconv.commands.watch.journal import Journal
from ckptconv.commands.watch.schedule import Period, Schedule
from ckptconv.errors import UsageError, format_names, split_error
from ckptconv.pipeline.watch_record import (
    FINAL_MODEL_OFFSET,
    Entry,
    Export,
    Fingerprint,
    Versions,
    WatchRecord,
)
from ckptconv.runs.ranking import find_damaged_record, require_metric
from ckptconv.runs.run import FINAL_MODEL_PATH, CheckpointRef, Run, Trial
from ckptconv.runs.select import select_trials
from ckptconv.runs.step_folders import parse_step
from ckptconv.warning_kinds import Warn


@dataclass(frozen=True)
class History:
    """What was last recorded under a checkpoint's name. Every field is None for a new name."""

    mark: Fingerprint | None = None
    change: Change | None = None  # since it was recorded
    export: Entry | None = None  # None if that checkpoint was skipped

    @property
    def versions(self) -> Versions:
        return (self.mark and self.mark.versions) or {}


@dataclass
class Candidate:
    """A checkpoint with no export, or only a partial one, and the entry that it would get."""

    trial: Trial
    saved: CheckpointRef
    signature: Signature  # empty if a file disappeared during the poll
    entry: Entry
    history: History
    may_be_in_progress: bool  # it is its trial's newest, or is being saved again
    is_half_rewritten: bool

    @property
    def is_new(self) -> bool:
        return self.history.change in (None, Change.SAVED_AGAIN)

    @property
    def has_changed(self) -> bool:
        return self.history.change is not Change.NONE

    @property
    def retry_signature(self) -> Signature:
        """The files whose change is a reason to try again, if its export has failed."""
        return self.signature | read_signature(self.saved.list_awaited_files())

    @property
    def partial_export(self) -> Entry | None:
        """The partial export that was made before all of this checkpoint's files existed."""
        earlier = self.history.export
        has_export = earlier is not None and earlier.export.state == "done"
        return earlier if has_export and self.history.change is Change.GREW else None


@dataclass
class CandidateFinder:
    """A scanner for the checkpoints that `record` lacks. It updates `record` as it goes."""

    schedule: Schedule
    record: WatchRecord
    journal: Journal
    outdated: Collection[Entry] = ()  # exports to redo, as if their checkpoints had grown
    last_paths: set[str] | None = None  # every checkpoint at the previous poll, if there was one
    # The checkpoints whose missing metric value needs no further warning.
    warned_unscored: set[str] = field(default_factory=lambda: {FINAL_MODEL_PATH})

    def find(self, run: Run) -> list[Candidate]:
        """Return the candidates: oldest first, or best first if only some exports are kept."""
        last_exports = {entry.export.checkpoint: entry for entry in self.record.entries}
        trials = self._list_watched_trials(run)
        by_trial = {trial: self._find_unexported(trial, run, last_exports) for trial in trials}
        self._detect_restart(by_trial)
        if self.schedule.keeps_newest:
            for trial in trials:
                self._rank_trainings(run, trial, by_trial[trial])
        self.last_paths = {ref.path for trial in trials for ref in trial.saved}
        self._forget_pruned(self.last_paths)

        candidates = list(chain.from_iterable(map(self._filter_eligible, by_trial.values())))
        if not candidates and not self.record.entries:
            self._check_metric_is_logged(run)
        self._warn_missing_values(run, chain.from_iterable(by_trial.values()))
        if self.schedule.max_kept:
            candidates.sort(key=lambda candidate: self.schedule.rank(candidate.entry), reverse=True)
        return candidates

    def _find_unexported(
        self, trial: Trial, run: Run, last_exports: dict[str, Entry]
    ) -> list[Candidate]:
        originals = [ref for ref in trial.saved if not ref.is_alias]
        newest = {*trial.saved[-1:], *originals[-1:]}
        candidates = []
        exported = set()
        for ref in filter(self._is_wanted, trial.saved):
            signature = read_signature(ref.all_files())
            versions = select_versions(signature, run.folder)
            history = self._get_history(ref, versions, last_exports.get(ref.path))
            if history.change is Change.NONE and history.export:
                self._record_score(history.export, ref)
                exported.add(ref)
                continue
            # In a bucket an unchanged ETag means equal bytes, which frozen weights have.
            has_times = run.folder.store.has_local_paths
            candidate = Candidate(
                trial=trial,
                saved=ref,
                signature=signature,
                entry=self._make_entry(trial, ref, versions),
                history=history,
                may_be_in_progress=ref in newest or history.change is Change.SAVED_AGAIN,
                is_half_rewritten=has_times and is_half_rewritten(history.versions, versions),
            )
            candidates.append(candidate)
        if self.schedule.choice.tag is not None:
            return candidates
        return self._drop_copies(trial, candidates, exported)

    def _drop_copies(
        self, trial: Trial, candidates: list[Candidate], exported: set[CheckpointRef]
    ) -> list[Candidate]:
        """Drop and record the candidates whose weights are exported from another checkpoint."""
        changed = [one.saved for one in candidates if one.has_changed and not one.partial_export]
        copies = set(rivals.list_copies(trial, changed, exported))
        kept = []
        for candidate in candidates:
            was_copy = candidate.history.mark is not None and candidate.history.mark.is_copy
            if candidate.saved in copies:
                fingerprint = replace(candidate.entry.mark, is_copy=True)
                self.record.passed_over[candidate.saved.path] = fingerprint
            elif candidate.has_changed or not was_copy:
                kept.append(candidate)
        return kept

    def _rank_trainings(self, run: Run, trial: Trial, candidates: list[Candidate]) -> None:
        """Rank an earlier training's checkpoints below the last one's, whatever their steps."""
        new = {one.saved: one for one in candidates if one.is_new}
        try:
            superseded = rivals.list_superseded(run, trial, list(new)) if new else []
        except UsageError as error:
            if self.schedule.once:
                raise
            self.journal.warn_once(Warn.UNORDERED(problem=split_error(error)[0]))
            superseded = list(new)
        for ref in superseded:
            new[ref].entry.mark.restarts -= 1
        for candidate in candidates:
            if candidate.saved.is_latest:  # even if it seemed superseded while it was unfinished
                candidate.entry.mark.restarts = self.record.restarts

    def _record_score(self, entry: Entry, ref: CheckpointRef) -> None:
        """Record the --best metric of an export made with another or none, as it may be best."""
        metric = self.schedule.choice.best
        if metric and self.schedule.get_score(entry) is None:
            value = ref.value(metric)
            if value is not None and math.isfinite(value):
                entry.mark.scores[metric] = value

    def _get_history(
        self, ref: CheckpointRef, versions: Versions, exported: Entry | None
    ) -> History:
        if fingerprint := self.record.passed_over.get(ref.path):
            return History(fingerprint, detect_change(fingerprint.versions or {}, versions))
        if exported is None:
            return History()
        if exported.mark.versions is None:
            change = _detect_legacy_change(exported, ref, versions)
        else:
            change = detect_change(exported.mark.versions, versions)
        if change is Change.NONE and exported in self.outdated:
            change = Change.GREW
        return History(exported.mark, change, exported)

    def _is_wanted(self, ref: CheckpointRef) -> bool:
        """Return whether a checkpoint is not pruned, and matches --tag and --iteration."""
        return not ref.is_pruned and self.schedule.choice.admits(ref)

    def _make_entry(self, trial: Trial, ref: CheckpointRef, versions: Versions) -> Entry:
        metric = self.schedule.choice.best
        export = Export(
            checkpoint=ref.path,
            folder="",  # chosen when it is written
            trial=trial.id or None,
            step=_get_step(ref),
            metric=metric,
            value=ref.value(metric) if metric else None,
            parts=len(ref.locations),
        )
        position: float = export.step or 0
        if ref.path == FINAL_MODEL_PATH:
            step = _find_max_step_on_disk(trial) if export.step is None else export.step
            position = step + FINAL_MODEL_OFFSET
        return Entry(export, Fingerprint(versions, export.trial, self.record.restarts, position))

    def _detect_restart(self, by_trial: dict[Trial, list[Candidate]]) -> None:
        """Count a restart if there are signs of one, and order each candidate relative to it."""
        marks = [mark for _, mark in self._list_recorded() if mark.restarts == self.record.restarts]
        furthest = restarts.find_furthest_positions(marks)
        signs = [
            self._find_trial_restart(trial, candidates, furthest.get(trial.id or None, 0))
            for trial, candidates in by_trial.items()
        ]
        if sign := next(filter(None, signs), None):
            self.record.restarts += 1
            self.journal.warn(Warn.RESTARTED(sign=sign))
            furthest = {}
        for candidates in by_trial.values():
            for candidate in candidates:
                self._assign_position(candidate, furthest.get(candidate.entry.mark.trial, 0))

    def _assign_position(self, candidate: Candidate, furthest: float) -> None:
        """Set a candidate's restart count and position, and warn if it arrived out of order."""
        fingerprint, earlier = candidate.entry.mark, candidate.history.mark
        if earlier and not candidate.is_new:
            fingerprint.restarts, fingerprint.position = earlier.restarts, earlier.position
            return
        fingerprint.restarts = self.record.restarts
        is_late = earlier is None and self._has_just_appeared(candidate)
        if is_late and fingerprint.position < int(furthest):
            # This doesn't prove a restart, since a copy may deliver its checkpoints in any order.
            warning = Warn.LATE_CHECKPOINT(checkpoint=candidate.saved.path, step=int(furthest))
            self.journal.warn_once(warning)

    def _has_just_appeared(self, candidate: Candidate) -> bool:
        if self.last_paths is not None:
            return candidate.saved.path not in self.last_paths
        # At the first poll, only the modification times can tell.
        fingerprint = candidate.entry.mark
        marks = [entry.mark for entry in self.record.entries]
        exported = [mark for mark in marks if mark.trial == fingerprint.trial]
        latest = max((get_latest_mtime(other.versions or {}) for other in exported), default=0)
        return 0 < latest < get_latest_mtime(fingerprint.versions or {})

    def _find_trial_restart(
        self, trial: Trial, candidates: list[Candidate], furthest: float
    ) -> str | None:
        new = [one for one in candidates if one.is_new]
        with_files = [one for one in new if one.entry.mark.versions]
        if not with_files:
            return None
        on_disk = _find_max_step_on_disk(trial)
        if sign := restarts.describe_restart(with_files, self.record.restarts, furthest, on_disk):
            return sign
        late = (one.saved for one in new if one.entry.mark.position < furthest)
        if (ref := next(late, None)) and rivals.is_of_new_training(trial, ref):
            return f"{ref.path} is of another training"
        return None

    def _forget_pruned(self, on_disk: set[str]) -> None:
        """Drop the file versions of checkpoints the trainer pruned, to keep the record small."""
        fingerprints = self._list_recorded()
        remaining = [known for path, known in fingerprints if path in on_disk]
        furthest = restarts.find_furthest_positions(remaining)
        for path, known in fingerprints:
            if path not in on_disk and known.position < furthest.get(known.trial, 0):
                known.versions = {}

    def _list_recorded(self) -> list[tuple[str, Fingerprint]]:
        """List the path and the fingerprint of each checkpoint that was exported or passed over."""
        exported = [(entry.export.checkpoint, entry.mark) for entry in self.record.entries]
        return [*exported, *self.record.passed_over.items()]

    def _filter_eligible(self, candidates: list[Candidate]) -> list[Candidate]:
        """Keep one trial's candidates that can be ranked and whose --every period is not taken."""
        eligible = []
        periods_taken: set[Period] = set()
        for candidate in candidates:
            period = self.schedule.get_period(candidate.entry)
            if not _can_rank(candidate.entry.export) or period in periods_taken:
                continue
            # Reserve the period, or sorting by rank could export a later checkpoint ahead of the
            # period's first. A checkpoint whose files could not be listed also keeps its period.
            if period and (self.schedule.max_kept or not candidate.signature):
                periods_taken.add(period)
            eligible.append(candidate)
        return eligible

    def _warn_missing_values(self, run: Run, candidates: Iterable[Candidate]) -> None:
        """Warn about checkpoints that have no value for the --best metric.

        The newest one's value may still be logged, so it is exempt, except with --once.
        """
        new = []
        for candidate in candidates:
            export = candidate.entry.export
            is_settled = self.schedule.once or not candidate.may_be_in_progress
            is_unscored = export.metric and export.value is None
            if not is_settled or not is_unscored:
                continue
            if damage := find_damaged_record(run, candidate.saved):  # it may be the best
                self.journal.report.failed[candidate.saved.path] = damage.exit_code
            if candidate.saved.path not in self.warned_unscored:
                new.append(candidate.saved.path)
        if new:
            self.warned_unscored.update(new)
            metric = self.schedule.choice.best
            self.journal.warn(Warn.NO_VALUE(metric=metric, checkpoints=format_names(new)))

    def _list_watched_trials(self, run: Run) -> list[Trial]:
        try:
            return select_trials(run, self.schedule.choice.trial)
        except UsageError as error:
            if self.schedule.once:
                raise
            self.journal.warn_once(Warn.WAITING(problem=error))  # the trial may yet start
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
                self.journal.warn_once(Warn.WAITING(problem=error))  # the metric may yet be logged


def _detect_legacy_change(entry: Entry, ref: CheckpointRef, versions: Versions) -> Change | None:
    """Return how a checkpoint has changed since an export that recorded no file versions.

    Release 1.0.0 recorded none, so the same name and step count as the same checkpoint.
    None means that a tag such as `last` has moved on to another step.
    """
    is_saved_once = any(map(str.isdigit, ref.name)) and not ref.may_be_rewritten
    if not is_saved_once and ref.step not in (None, entry.export.step):
        return None
    if entry.export.parts < len(ref.locations):
        return Change.GREW
    entry.mark.versions = versions or None
    return Change.NONE


def _get_step(ref: CheckpointRef) -> int | None:
    return parse_step(ref.name) if ref.step is None else ref.step


def _find_max_step_on_disk(trial: Trial) -> int:
    return max((_get_step(ref) or 0 for ref in trial.saved), default=0)


def _can_rank(export: Export) -> bool:
    """Return whether a checkpoint can be ranked. With --best, its metric must be finite."""
    if export.metric is None:
        return True
    return export.value is not None and math.isfinite(export.value)
