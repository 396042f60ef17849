"""The loop of `watch`. It polls, since network mounts send no events."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from ckptconv.errors import CkptconvError, DamagedError, IncompleteError, OutputError, UsageError
from ckptconv.pipeline.known_files import open_destination
from ckptconv.pipeline.opening import Input, Located, locate_input, open_saved
from ckptconv.pipeline.output import Output
from ckptconv.pipeline.publish import Writing
from ckptconv.pipeline.push import Repository
from ckptconv.pipeline.watch.candidates import Candidate, CandidateFinder, Signature
from ckptconv.pipeline.watch.exporter import Exporter
from ckptconv.pipeline.watch.journal import Journal
from ckptconv.pipeline.watch.schedule import Schedule
from ckptconv.pipeline.watch.state import WatchState
from ckptconv.readers import detect
from ckptconv.storage.destination import Destination
from ckptconv.storage.session import ReadSession
from ckptconv.storage.tree import File

_SECONDS_TO_SECOND_LOOK = 1.0


@dataclass(frozen=True)
class Watch:
    """What the user asked to have watched, and what to make of each checkpoint."""

    src: str
    dst: str
    schedule: Schedule
    plan: Callable[[Input], Output]
    writing: Writing
    repository: Repository | None


def run_watch(watch: Watch, journal: Journal) -> None:
    """Export until interrupted or, with --once, until what is ready has been exported."""
    target = open_destination(watch.dst)
    with ReadSession() as session:
        _check_places(locate_input(watch.src, session), target)

    with nullcontext() if watch.writing.dry_run else target.held():
        state = WatchState(watch.dst, watch.writing)
        if state.exports:
            journal.on_event("resuming", f"after {len(state.exports):,} earlier exports")
        _Watcher(watch, state, journal).run()


def _check_places(located: Located, target: Destination) -> None:
    place = located.place
    if target.lies_inside(place.path):
        raise UsageError(
            f"{target.label} is inside the run, where watch never writes. Choose another."
        )
    if not located.run and (isinstance(place, File) or detect.find(place)):
        raise UsageError(
            f"{place.label} is one checkpoint. Pass the run's folder, or use `ckptconv convert`."
        )


class _Watcher:
    """Looks at the run again and again. A checkpoint is exported when two looks agree on it."""

    def __init__(self, watch: Watch, state: WatchState, journal: Journal) -> None:
        self._watch = watch
        self._schedule = watch.schedule
        self._state = state
        self._journal = journal
        self._finder = CandidateFinder(watch.schedule, state.exports, journal)
        self._exporter = Exporter(state, watch.schedule, watch.writing, watch.repository, journal)
        self._last_seen: dict[str, Signature] = {}
        self._failed_as: dict[str, Signature] = {}  # not tried again until they change

    def run(self) -> None:
        self._look()
        time.sleep(min(_SECONDS_TO_SECOND_LOOK, self._schedule.interval))
        if self._schedule.once:
            self._look()
            self._exporter.push()
            return
        while True:
            try:
                self._look()
                self._exporter.push()
            except (OutputError, IncompleteError) as error:
                self._journal.warn_once(str(error))
            time.sleep(self._schedule.interval)

    def _look(self) -> None:
        with ReadSession() as session:
            located = locate_input(self._watch.src, session)
            self._journal.waiting.clear()
            seen_before, self._last_seen = self._last_seen, {}
            if located.run is None:
                if self._schedule.once:
                    self._journal.warn_once(
                        f"{located.given} has no checkpoint folders of a known kind yet."
                    )
                return
            candidates = self._finder.find(located.run)

        self._last_seen = {one.saved.path: one.signature for one in candidates}
        for candidate in candidates:
            if not self._is_worth_trying(candidate):
                continue
            path, signature = candidate.saved.path, candidate.signature
            is_still = bool(signature) and seen_before.get(path) == signature
            if not is_still or not self._deal_with(candidate, located):
                self._journal.waiting.append(path)
        self._exporter.prune()

    def _is_worth_trying(self, candidate: Candidate) -> bool:
        if not self._schedule.wants(candidate.export, self._state.exports):
            return False
        return self._failed_as.get(candidate.saved.path) != candidate.signature

    def _deal_with(self, candidate: Candidate, located: Located) -> bool:
        """Export a checkpoint or give up on it. False means that it may be unfinished."""
        saved, session = candidate.saved, located.session
        if saved.awaits and candidate.is_newest:
            return False
        may_grow = candidate.is_newest and not saved.is_marked_done

        session.start_over()
        located.place.store.expect(candidate.signature)
        try:
            with session:
                source = open_saved(located, saved, candidate.export.metric)
                if may_grow and source.checkpoint.may_be_unfinished:
                    return False
                self._exporter.write(candidate, self._watch.plan(source))
        except OutputError:
            raise
        except CkptconvError as error:
            looks_unfinished = may_grow and isinstance(error, IncompleteError | DamagedError)
            if _has_changed(session) or looks_unfinished:
                return False
            if isinstance(error, UsageError):
                raise  # the flags are wrong for this run, and will be for each checkpoint
            self._give_up_on(candidate, error)
        return True

    def _give_up_on(self, candidate: Candidate, error: CkptconvError) -> None:
        path = candidate.saved.path
        self._failed_as[path] = candidate.signature
        self._journal.failed[path] = error.exit_code
        self._journal.warn_once(f"{path} was skipped: {error}")


def _has_changed(session: ReadSession) -> bool:
    try:
        session.check_unchanged()
    except IncompleteError:
        return True
    return False
