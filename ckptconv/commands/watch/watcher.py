"""The loop of `watch`. It polls, since network mounts send no events."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property

from ckptconv.commands.watch import flags as recorded_flags
from ckptconv.commands.watch import paths
from ckptconv.commands.watch.candidates import Candidate, CandidateFinder
from ckptconv.commands.watch.exporter import Exporter
from ckptconv.commands.watch.failures import Failures
from ckptconv.commands.watch.fingerprints import Signature
from ckptconv.commands.watch.journal import Journal
from ckptconv.commands.watch.schedule import Schedule
from ckptconv.commands.watch.state import WatchState
from ckptconv.errors import (
    TRANSIENT_ERRORS,
    CkptconvError,
    DamagedError,
    DeniedError,
    DivergedError,
    IncompleteError,
    MissingError,
    OutputError,
    Suggestion,
    UsageError,
    format_names,
)
from ckptconv.pipeline import opening
from ckptconv.pipeline.command_line import CommandLine
from ckptconv.pipeline.opening import Input, Located
from ckptconv.pipeline.output import Output
from ckptconv.pipeline.publishing.hub import Repository
from ckptconv.pipeline.publishing.known_files import open_destination
from ckptconv.pipeline.publishing.publish import WriteOptions
from ckptconv.pipeline.watch_record import Entry
from ckptconv.runs.ranking import find_mode
from ckptconv.runs.run import Run
from ckptconv.runs.select import Selection
from ckptconv.storage.locate import is_url, redact_path
from ckptconv.storage.session import ReadSession
from ckptconv.storage.tree import FileVersion
from ckptconv.warning_kinds import Warn, WarningText

_SECOND_POLL_DELAY_SECONDS = 1.0


@dataclass(frozen=True)
class WatchOptions:
    """The options of one watch: what to watch, and how to export each checkpoint."""

    src: str
    dst: str
    schedule: Schedule
    plan: Callable[[Input], Output]
    flags: Mapping[str, str]  # those that decide what an export holds, each with its value
    command_line: CommandLine
    write_options: WriteOptions
    repository: Repository | None


def run_watch(watch: WatchOptions, journal: Journal) -> None:
    """Export until interrupted or, with --once, until what is ready has been exported."""
    target = open_destination(watch.dst)
    paths.require_outside_run(target, watch.src)
    tolerated_errors = () if watch.schedule.once else (MissingError, IncompleteError)
    with suppress(*tolerated_errors), ReadSession() as session:
        located = opening.locate_input(watch.src, session)
        paths.require_outside_run(target, located.location.path)
        paths.reject_single_checkpoint(located)

    with nullcontext() if watch.write_options.dry_run else target.lock_for_watch():
        watcher = Watcher(watch, journal)
        watcher.poll()
        time.sleep(min(_SECOND_POLL_DELAY_SECONDS, watch.schedule.interval))
        watcher.poll()
        while not watch.schedule.once:
            time.sleep(watch.schedule.interval)
            watcher.poll()


class Watcher:
    """A poller of one run. It exports a checkpoint once two consecutive polls find it unchanged."""

    def __init__(self, watch: WatchOptions, journal: Journal) -> None:
        self._watch = watch
        self._journal = journal
        self._failures = Failures()
        self._last_seen: dict[str, Signature] = {}
        self._last_unreadable: list[WarningText] = []
        self._last_listing: Mapping[str, FileVersion] | None = None
        self._is_idle = False  # nothing can happen until the run's file listing changes
        self._is_retention_applied = False
        self._outdated: set[Entry] = set()  # the exports that --force has yet to redo

    @cached_property
    def _state(self) -> WatchState:
        """The state, loaded at the first poll that can, since a bucket may be down at first."""
        state = WatchState(self._watch.dst, self._watch.write_options)
        if entries := state.record.entries:
            self._journal.on_event("resuming", f"after {len(entries):,} earlier exports")
            self._find_outdated(state)
        return state

    @cached_property
    def _finder(self) -> CandidateFinder:
        record = self._state.record
        return CandidateFinder(self._watch.schedule, record, self._journal, self._outdated)

    @cached_property
    def _exporter(self) -> Exporter:
        watch = self._watch
        return Exporter(
            self._state, watch.schedule, watch.write_options, watch.repository, self._journal
        )

    def poll(self) -> None:
        """Export what is ready. A recoverable error is a warning, and the next poll retries."""
        try:
            self._state.recover_unfinished()
            self._poll_run()
            if not self._lacks_mode:
                self._maintain_destination()
        except CkptconvError as error:
            self._is_idle = self._is_retention_applied = False
            if self._is_fatal(error):
                raise
            problem = str(error)
            if isinstance(error, MissingError):
                problem = f"{redact_path(self._watch.src)} is not there. Waiting for it."
            self._journal.warn_once(Warn.WAITING(problem=problem))

    def _is_fatal(self, error: CkptconvError) -> bool:
        if self._watch.schedule.once:
            return True
        if isinstance(error, TRANSIENT_ERRORS):
            return False
        has_state = "_state" in vars(self)
        return self._is_flag_error(error) or not has_state

    def _is_flag_error(self, error: CkptconvError) -> bool:
        """Return whether an error is put down to the flags.

        Until one export has shown the flags to be right, a usage error would recur at every poll.
        """
        is_usage_error = isinstance(error, UsageError) and not isinstance(error, TRANSIENT_ERRORS)
        return is_usage_error and not self._journal.report.exported

    def _poll_run(self) -> None:
        with ReadSession() as session:
            location = session.locate(self._watch.src)
            file_versions = location.store.list_recursively(location.path)
            is_unchanged = file_versions is not None and file_versions == self._last_listing
            self._last_listing = file_versions
            if is_unchanged and self._is_idle:
                return
            located = opening.classify_location(location, self._watch.src, session)
            candidates = self._find_candidates(located)
            self._require_outdated_sources(candidates)
            self._warn_if_still_unreadable(session.warnings)

        seen_before = self._last_seen
        self._last_seen = {candidate.saved.path: candidate.signature for candidate in candidates}
        self._journal.report.waiting.clear()
        try:
            for candidate in candidates:
                signature = candidate.signature
                is_stable = bool(signature) and seen_before.get(candidate.saved.path) == signature
                self._handle_candidate(candidate, located, is_stable)
        except BaseException:
            with suppress(CkptconvError):  # the first error is the one to report
                self._state.save()
            raise
        retries_any = any(map(self._failures.will_be_retried, self._last_seen))
        self._is_idle = is_unchanged and not retries_any and not self._last_unreadable

    def _find_candidates(self, located: Located) -> list[Candidate]:
        if located.run:
            self._look_up_mode(located.run)
            return [] if self._lacks_mode else self._finder.find(located.run)
        if self._watch.schedule.once:
            raise paths.make_no_run_error(located.location)
        if warning := paths.warn_nested_runs(located.location):
            self._journal.warn_once(warning)
        return []

    @property
    def _lacks_mode(self) -> bool:
        """Whether --best came without --mode, and the run has yet to record it."""
        choice = self._watch.schedule.choice
        return bool(choice.best) and not choice.mode

    def _look_up_mode(self, run: Run) -> None:
        """Take the mode of --best from the run, once that has a checkpoint and logs the metric."""
        schedule = self._watch.schedule
        metric = schedule.choice.best
        if not metric or not self._lacks_mode:
            return
        is_logged = any(metric in trial.metric_names() for trial in run.trials if trial.saved)
        if is_logged or schedule.once or run.modes.get(metric):
            choice = replace(schedule.choice, mode=find_mode(run, metric))
            self._watch = replace(self._watch, schedule=replace(schedule, choice=choice))

    def _maintain_destination(self) -> None:
        # On a disk it costs nothing to check at each poll whether an export has been moved away.
        if not self._is_retention_applied or not is_url(self._watch.dst):
            self._exporter.apply_retention()
            self._is_retention_applied = True
        self._state.save()
        self._exporter.push()

    def _handle_candidate(self, candidate: Candidate, located: Located, is_stable: bool) -> None:
        path = candidate.saved.path
        is_ready = is_stable and not candidate.is_half_rewritten
        if not self._exporter.should_export(candidate):
            if is_ready:
                self._state.record.passed_over[path] = candidate.entry.mark
            return
        if not self._failures.should_try(path, candidate.retry_signature):
            return
        try:
            for folder in candidate.saved.folders:
                folder.require_readable()
        except DeniedError as error:
            self._record_failure(candidate, error)
            return
        if is_stable and candidate.is_half_rewritten:
            problem = (
                f"only some files of {path} have been saved again, so it waits for the others."
            )
            self._journal.warn_once(Warn.WAITING(problem=problem))
        if not is_ready or not self._try_export(candidate, located):
            self._journal.report.waiting.append(path)

    def _try_export(self, candidate: Candidate, located: Located) -> bool:
        """Export a checkpoint or record its failure. Return False if it may be unfinished."""
        ref, session = candidate.saved, located.session
        if ref.missing_marker and candidate.may_be_in_progress:
            return False
        is_marked_done = ref.is_latest and not ref.may_be_growing
        may_grow = candidate.may_be_in_progress and not is_marked_done

        selection, metric = Selection(candidate.trial, ref), candidate.entry.export.metric
        session.start_over()
        located.location.store.expect(candidate.signature)
        try:
            with session:
                source = opening.open_selections(located, [selection], metric)
                if may_grow and source.checkpoint.may_be_unfinished:
                    return False
                self._export(candidate, self._watch.plan(source))
        except CkptconvError as error:
            if isinstance(error, OutputError) or candidate.entry.export.state == "done":
                raise  # the destination is at fault, not this checkpoint
            self._state.recover_unfinished()
            if _may_be_unfinished(error, session, may_grow):
                return False
            if self._is_flag_error(error):
                raise
            self._record_failure(candidate, error)
        return True

    def _record_failure(self, candidate: Candidate, error: CkptconvError) -> None:
        path = candidate.saved.path
        self._failures.add(path, candidate.retry_signature, error)
        self._journal.report.failed[path] = error.exit_code
        is_retried = self._failures.will_be_retried(path) and not self._watch.schedule.once
        outcome = "will be tried again" if is_retried else "was skipped"
        problem = re.sub(r"\n *", " ", str(self._watch.command_line.complete(error)))  # one line
        self._journal.warn_once(Warn.NOT_EXPORTED(checkpoint=path, fate=outcome, problem=problem))

    def _warn_if_still_unreadable(self, warnings: list[WarningText]) -> None:
        """Pass on the warnings seen at two polls in a row. A log broken once was being written."""
        for warning in warnings:
            if warning in self._last_unreadable:
                self._journal.warn_once(warning)
        self._last_unreadable = warnings

    def _find_outdated(self, state: WatchState) -> None:
        """Raise if exports were made with other flags or, with --force, queue them to be redone."""
        changes = recorded_flags.describe_changes(state.record.flags, self._watch.flags)
        if not changes:
            return
        existing = [entry for entry in state.done() if state.exists(entry.export)]
        if existing and not self._watch.write_options.replace_options.force:
            raise UsageError(
                f"the exports in {self._watch.dst} were made with other flags: "
                f"{format_names(changes)}.",
                [Suggestion("Choose a new destination or, to make them again:", ["--force"])],
            )
        self._outdated.update(existing)

    def _require_outdated_sources(self, candidates: list[Candidate]) -> None:
        lost = self._outdated - {candidate.partial_export for candidate in candidates}
        if lost:
            folders = format_names(sorted(entry.export.folder for entry in lost))
            raise UsageError(
                f"{self._watch.dst} has exports made with other flags that cannot be made again, "
                f"since their checkpoints are gone or have changed: {folders}. Move them away, or "
                "choose a new destination."
            )

    def _export(self, candidate: Candidate, output: Output) -> None:
        """Write one export, and record the flags that all of them then have."""
        record, current_flags = self._state.record, dict(self._watch.flags)
        record.flags = recorded_flags.MIXED_FLAGS if self._outdated else current_flags
        self._exporter.write(candidate, output)
        self._outdated.difference_update([candidate.partial_export])
        if not self._outdated:
            record.flags = current_flags


def _may_be_unfinished(error: CkptconvError, session: ReadSession, may_grow: bool) -> bool:
    """Return whether an error may only mean that the trainer is still writing."""
    if isinstance(error, (*TRANSIENT_ERRORS, DivergedError)):
        return False
    if may_grow and isinstance(error, IncompleteError | DamagedError):
        return True
    try:
        session.check_unchanged()
    except IncompleteError:
        return True
    return False
