"""Export each new complete checkpoint of a run. It polls, since network mounts send no events."""

from __future__ import annotations

import math
import posixpath
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

from ckptconv.commands.output import Output, Writing, publish
from ckptconv.commands.push import Target, push
from ckptconv.commands.reports import Report
from ckptconv.commands.source import Source, find, from_run
from ckptconv.commands.watch_state import Export, State
from ckptconv.errors import CkptconvError, DamagedError, IncompleteError, OutputError, UsageError
from ckptconv.readers import detect
from ckptconv.runs.choose import Choice, require_metric, trials_of
from ckptconv.runs.run import Run, Saved, Trial
from ckptconv.runs.trainers import number_in
from ckptconv.storage.locate import destination
from ckptconv.storage.tree import File, Stamp

_SETTLE_SECONDS = 1.0  # between the two looks of --once
Signature = dict[str, Stamp]


@dataclass(frozen=True)
class Schedule:
    choice: Choice = field(default_factory=Choice)
    every: int | None = None
    keep: int | None = None
    interval: float = 10.0
    once: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.interval < 1e9:
            raise UsageError("--interval takes a number of seconds above 0.")


@dataclass(frozen=True)
class WatchReport(Report):
    source: str
    destination: str
    exported: list[Export] = field(default_factory=list)
    pruned: list[str] = field(default_factory=list)
    waiting: list[str] = field(default_factory=list)  # not complete at the last look
    failed: dict[str, int] = field(default_factory=dict)  # each checkpoint with its exit code
    warnings: list[str] = field(default_factory=list)


class Watcher:
    def __init__(
        self,
        report: WatchReport,
        schedule: Schedule,
        plan: Callable[[Source], Output],
        writing: Writing,
        target: Target | None,
        tell: Callable[[str, str], None],
    ) -> None:
        """`tell` gets each event. `report` fills as it goes, so Ctrl-C loses none of it."""
        self.report, self.schedule, self.plan = report, schedule, plan
        self.writing, self.target, self.tell = writing, target, tell
        self.keep = schedule.keep or (1 if schedule.choice.best else None)
        self.seen: dict[str, Signature] = {}  # at the last look
        self.tried: dict[str, Signature] = {}  # in vain, so not again until it changes

    def run(self) -> None:
        place, run = find(self.report.source)
        target = destination(self.report.destination)
        if not place.path.startswith("hf://") and destination(place.path).contains(target.path):
            raise UsageError(
                f"{target.label} is inside the run, where watch never writes. Choose another."
            )
        if not run and (isinstance(place, File) or detect.find(place)):
            raise UsageError(
                f"{place.label} is one checkpoint. Pass the run's folder, or use `ckptconv"
                " convert`."
            )
        with nullcontext() if self.writing.dry_run else target.held():
            self.state = State(self.report.destination, self.writing)
            if self.state.exports:
                self.tell("resuming", f"after {len(self.state.exports):,} earlier exports")
            self._look(run)  # a checkpoint counts as still when two looks agree
            time.sleep(min(_SETTLE_SECONDS, self.schedule.interval))
            while True:
                try:
                    self._look(find(self.report.source)[1])
                    self._push()
                except (OutputError, IncompleteError) as error:
                    if self.schedule.once:
                        raise
                    self._warn(str(error))
                if self.schedule.once:
                    return
                time.sleep(self.schedule.interval)

    def _warn(self, text: str) -> None:
        if text not in self.report.warnings:
            self.report.warnings.append(text)
            self.tell("warning", text)

    def _look(self, run: Run | None) -> None:
        self.report.waiting.clear()
        before, self.seen = self.seen, {}
        if not run:
            if self.schedule.once:
                self._warn(f"{self.report.source} has no checkpoint folders of a known kind yet.")
            return
        candidates = self._candidates(run)
        self.seen = {export.checkpoint: _signature(saved) for export, saved, _ in candidates}
        for export, saved, is_last in candidates:
            signature = self.seen[export.checkpoint]
            if not self._is_wanted(export) or self.tried.get(export.checkpoint) == signature:
                continue
            is_still = signature and before.get(export.checkpoint) == signature
            if not is_still or not self._export(run, saved, export, signature, is_last):
                self.report.waiting.append(export.checkpoint)
        self._prune()

    def _candidates(self, run: Run) -> list[tuple[Export, Saved, bool]]:
        """The new ones, each with whether it is its trial's last. With --keep, best first."""
        known, metric = {e.checkpoint for e in self.state.exports}, self.schedule.choice.best
        found, blocks = [], set()
        for trial in self._watched(run):
            for saved in trial.saved:
                is_new = saved.path not in known or not self._is_same_save(saved)
                if not is_new or not self.schedule.choice.admits(saved):
                    continue
                value = saved.value(metric) if metric else None
                step = number_in(saved.name) if saved.step is None else saved.step
                export = Export(
                    saved.path, "", trial.id or None, step, metric, value, len(saved.folders)
                )
                block = self._block(export)
                if (
                    not metric or (value is not None and math.isfinite(value))
                ) and block not in blocks:
                    found.append((export, saved, saved is trial.saved[-1]))
                    blocks |= {block} if self.keep and block else set()
        if metric and not found and not self.state.exports and any(t.saved for t in run.trials):
            try:
                require_metric(run, metric)
            except UsageError as error:
                if self.schedule.once or any(trial.metric_names() for trial in run.trials):
                    self._not_yet(error)
        return (
            sorted(found, key=lambda entry: self._rank(entry[0]), reverse=True)
            if self.keep
            else found
        )

    def _watched(self, run: Run) -> list[Trial]:
        try:
            return trials_of(run, self.schedule.choice.trial)
        except UsageError as error:
            self._not_yet(error)
            return []

    def _not_yet(self, error: UsageError) -> None:
        """A trial may yet start, and a metric may yet be logged."""
        if self.schedule.once:
            raise error
        self._warn(str(error))

    def _is_same_save(self, saved: Saved) -> bool:
        """A tag such as `last` is written over. Any name with a number in it is for good."""
        earlier = [export for export in self.state.exports if export.checkpoint == saved.path]
        if earlier[-1].parts < len(saved.folders):
            self._warn(
                f"{saved.path} got its critic after it was exported. Use `ckptconv convert`."
            )
        has_number = any(map(str.isdigit, saved.name))
        return has_number or saved.step is None or saved.step in (e.step for e in earlier)

    def _block(self, export: Export) -> tuple[str | None, int] | None:
        """--every N takes the first checkpoint at or after each multiple of N."""
        every = self.schedule.every
        return (export.trial, int(export.step or 0) // every) if every else None

    def _rank(self, export: Export) -> float:
        choice = self.schedule.choice
        if not choice.best:
            return export.step or 0
        if export.metric != choice.best or export.value is None:
            return math.inf  # from a watch with another metric, so not this one's to prune
        return export.value if choice.mode == "max" else -export.value

    def _kept(self) -> list[Export]:
        """Best first. Of equal steps the later export wins, and of equal values the earlier."""
        done = [e for e in self.state.exports if e.state == "done" and self._rank(e) < math.inf]
        return sorted(
            done if self.schedule.choice.best else done[::-1], key=self._rank, reverse=True
        )

    def _is_wanted(self, export: Export) -> bool:
        if (block := self._block(export)) and (
            not block[1] or block in map(self._block, self.state.exports)
        ):
            return False
        if not self.keep:
            return True
        kept = self._kept()
        return len(kept) < self.keep or self._rank(export) > self._rank(kept[self.keep - 1])

    def _export(
        self, run: Run, saved: Saved, export: Export, signature: Signature, is_last: bool
    ) -> bool:
        """False if it should be looked at again."""
        if saved.awaits and is_last:
            return False
        store, may_grow = run.folder.store, is_last and not saved.is_marked_done
        store.pinned = dict(signature)  # so that any file of it that changes or goes is noticed
        try:
            source = from_run(self.report.source, run, saved, export.metric)
            if may_grow and source.checkpoint.may_be_unfinished:
                return False
            self._write(self.plan(source), export, saved)
        except OutputError:
            raise
        except CkptconvError as error:
            try:
                store.check_unchanged()
            except IncompleteError:
                return False
            if may_grow and isinstance(error, IncompleteError | DamagedError):
                return False
            if isinstance(error, UsageError):
                raise  # the flags are wrong for this run, and will be for each checkpoint
            self.report.failed[export.checkpoint], self.tried[export.checkpoint] = (
                error.exit_code,
                signature,
            )
            self._warn(f"{export.checkpoint} was skipped: {error}")
        return True

    def _write(self, output: Output, export: Export, saved: Saved) -> None:
        state = self.state
        export.folder = state.free_name(export.trial, export.step, saved.name.strip(".") or "final")
        export.files = [plan.name for plan in output.plans]
        state.exports.append(export)
        try:
            state.save()
            written = publish(output, posixpath.join(state.dst, export.folder), self.writing)
        except CkptconvError:
            state.exports.remove(export)
            raise
        export.state = "done"
        state.save()
        self.report.failed.pop(export.checkpoint, None)
        self.report.exported.append(export)
        value = f" ({export.metric} {export.value:.6g})" if export.metric else ""
        self.tell(
            "would export" if written.dry_run else "exported",
            f"{export.checkpoint} to {written.destination}{value}",
        )
        for warning in written.warnings:
            self._warn(warning)
        self._prune()

    def _prune(self) -> None:
        surplus = self._kept()[self.keep :] if self.keep else []
        for export in [*surplus, *(e for e in self.state.exports if e.state == "pruning")]:
            place = self.state.place(export.folder)
            if self.state.has_others_files(export):
                self._warn(f"{place.label} is not pruned, since other files have been put in it.")
                continue
            export.state = "pruning"
            self.state.save()
            self.state.remove(export)
            export.state = "pruned"
            self.state.save()
            self.report.pruned.append(export.folder)
            self.tell("would prune" if self.writing.dry_run else "pruned", place.label)

    def _push(self) -> None:
        for export in self.state.exports:
            if self.target and export.state == "done" and not export.pushed:
                pushed = push(
                    posixpath.join(self.state.dst, export.folder), self.target, export.folder
                )
                export.pushed = True
                self.state.save()
                for commit in pushed.commits:
                    self.tell("pushed", commit.url)


def _signature(saved: Saved) -> Signature:
    """Empty if a file went while we looked."""
    try:
        return {
            file.path: file.store.stamp(file.path)
            for folder in saved.folders
            for file in folder.walk()
        }
    except CkptconvError:
        return {}
