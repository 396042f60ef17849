"""Everything that a watch does to its destination: writing, pruning and pushing exports."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from ckptconv.commands.watch import best
from ckptconv.commands.watch.candidates import Candidate
from ckptconv.commands.watch.journal import Journal
from ckptconv.commands.watch.schedule import Schedule
from ckptconv.commands.watch.state import WatchState
from ckptconv.engine.statistics import is_finite
from ckptconv.errors import TRANSIENT_ERRORS, CkptconvError, format_names
from ckptconv.frameworks import detect
from ckptconv.pipeline.output import Output
from ckptconv.pipeline.publishing.hub import Repository
from ckptconv.pipeline.publishing.publish import WriteOptions, write_atomically
from ckptconv.pipeline.publishing.push import push_folder
from ckptconv.pipeline.watch_record import Entry
from ckptconv.storage.session import ReadSession
from ckptconv.warning_kinds import Warn


@dataclass(frozen=True)
class Exporter:
    """The writer of a watch's exports.

    It saves the state before each change, so that a crash leaves nothing unrecorded. What can be
    recovered from that is saved with the next change, or at the end of the poll.
    """

    state: WatchState
    schedule: Schedule
    write_options: WriteOptions
    repository: Repository | None
    journal: Journal
    _nonfinite_counts: dict[Entry, float] = field(default_factory=dict)

    def should_export(self, candidate: Candidate) -> bool:
        """Return whether a checkpoint is due for export, and its export would be kept."""
        if candidate.partial_export:
            return True
        entries = self.state.record.entries
        if not self.schedule.is_due(candidate.entry, entries):
            return False
        if self.schedule.max_kept is None:
            return True
        # An export that was moved away makes room for a new or next-best checkpoint, not an older.
        can_fill_vacancy = candidate.is_new or self.schedule.choice.best
        competitors = self._list_existing() if can_fill_vacancy else entries
        return self.schedule.would_be_kept(candidate.entry, competitors)

    def write(self, candidate: Candidate, output: Output) -> None:
        export = candidate.entry.export
        export.files = [plan.name for plan in output.plans]
        partial, is_recoverable = candidate.partial_export, False
        if partial and not self.state.find_removal_problem(partial):
            self._replace_partial(partial, candidate.entry, output)
        else:
            is_recoverable = self._write_new(candidate, output)
        self.state.mark_done(candidate.entry)
        if self.write_options.dry_run:
            self.state.dry_run_folders.add(export.folder)
        self.journal.report.failed.pop(export.checkpoint, None)
        self.journal.report.exported.append(export)
        if not is_recoverable:
            self.state.save()

        verb = "would export" if self.write_options.dry_run else "exported"
        path = self.state.path(export.folder)
        score = f" ({export.metric} {export.value:.6g})" if export.metric else ""
        self.journal.on_event(verb, f"{export.checkpoint} to {path}{score}")
        for warning in output.warnings:
            self.journal.warn_once(warning)
        self.apply_retention()

    def _write_new(self, candidate: Candidate, output: Output) -> bool:
        """Write to a new folder, and return whether its entry was saved first, as "writing"."""
        export = candidate.entry.export
        tag = candidate.saved.name.strip(".") or "final"  # the run's own folder is named "."
        export.folder = self.state.find_free_name(export, tag)
        # What --force replaces is not ours until it has been replaced, so it isn't recorded first.
        replaces_another = self.state.exists(export)
        if not replaces_another:
            self.state.record.entries.append(candidate.entry)
            self.state.save()
        write_atomically(output, self.state.path(export.folder), self.write_options)
        if replaces_another:
            self.state.record.entries.append(candidate.entry)
        return not replaces_another

    def _replace_partial(self, partial: Entry, entry: Entry, output: Output) -> None:
        """Replace an export that lacks files which were saved later, such as the critic's."""
        record = self.state.record
        folder = entry.export.folder = partial.export.folder
        partial.export.files = sorted({*partial.export.files, *entry.export.files})
        partial.mark.digests = {}
        if record.best_copy and record.best_copy.of == folder:
            record.best_copy.of = None
        self.state.save()
        replace_options = replace(self.write_options.replace_options, force=True)
        forced = replace(self.write_options, replace_options=replace_options)
        write_atomically(output, self.state.path(folder), forced)
        record.entries[record.entries.index(partial)] = entry

    def apply_retention(self) -> None:
        """Point DST/best to the best export, and then prune those that are not to be kept."""
        existing = self._list_existing() if self.schedule.max_kept else []
        if self.schedule.choice.best and not self.write_options.dry_run:
            self._update_best(existing)
        entries = self.state.record.entries
        half_removed = [entry for entry in entries if entry.export.state == "pruning"]
        surplus = self.schedule.list_surplus(existing)
        kept = [entry for entry in existing if entry not in surplus]
        spared = self._find_export_to_spare(surplus, kept)
        for entry in surplus + half_removed:
            if entry is not spared:
                self._prune(entry)

    def _find_export_to_spare(self, surplus: list[Entry], kept: list[Entry]) -> Entry | None:
        """Return the best surplus export with fewer non-finite tensors than every kept one.

        This spares the last good export of a run that has diverged.
        """
        if not surplus or any(self._get_nonfinite_count(entry) == 0 for entry in kept):
            return None
        fewest = min(map(self._get_nonfinite_count, kept), default=0)
        sounder = (entry for entry in surplus if self._get_nonfinite_count(entry) < fewest)
        spared = next(sounder, None)
        if spared:
            label = self.state.location(spared.export.folder).label
            why = "the exports that would stay hold NaN or infinite values"
            self.journal.warn_once(Warn.NOT_PRUNED(export=label, why=why))
        return spared

    def _get_nonfinite_count(self, entry: Entry) -> float:
        """Count an export's non-finite tensors. Some, such as masks, are never finite."""
        if entry.export.folder in self.state.dry_run_folders:
            return 0
        if entry not in self._nonfinite_counts:
            try:
                path = self.state.path(entry.export.folder)
                self._nonfinite_counts[entry] = _count_nonfinite_tensors(path)
            except TRANSIENT_ERRORS:
                raise
            except CkptconvError:
                self._nonfinite_counts[entry] = math.inf
        return self._nonfinite_counts[entry]

    def _update_best(self, existing: list[Entry]) -> None:
        scored = [entry for entry in existing if self.schedule.get_score(entry) is not None]
        if unscored := [entry.export.folder for entry in existing if entry not in scored]:
            metric, folders = self.schedule.choice.best, format_names(unscored)
            self.journal.warn_once(Warn.UNSCORED_EXPORTS(metric=metric, folders=folders))
        if scored:
            best.update_best(max(scored, key=self.schedule.rank).export, self.state, self.journal)

    def _list_existing(self) -> list[Entry]:
        existing = []
        for entry in self.state.done():
            if self.state.exists(entry.export):
                existing.append(entry)
            else:
                label = self.state.location(entry.export.folder).label
                self.journal.warn_once(Warn.EXPORT_GONE(export=label))
        return existing

    def _prune(self, entry: Entry) -> None:
        state, export = self.state, entry.export
        label = state.location(export.folder).label
        if export.folder == state.record.best and not self.schedule.choice.best:
            self.journal.warn_once(Warn.NOT_PRUNED(export=label, why="`best` points to it"))
            return
        if why := state.find_removal_problem(entry):
            self.journal.warn_once(Warn.NOT_PRUNED(export=label, why=why))
            return
        export.state = "pruning"
        state.save()
        state.remove(export)
        export.state = "pruned"
        entry.mark.digests = {}
        self.journal.report.pruned.append(export.folder)
        self.journal.on_event("would prune" if self.write_options.dry_run else "pruned", label)

    def push(self) -> None:
        """Upload each finished export that hasn't been, into a folder of its own name."""
        if self.repository is None or self.write_options.dry_run:
            return
        for entry in self.state.done():
            export = entry.export
            if export.pushed or not self.state.exists(export):
                continue
            path = self.state.path(export.folder)
            commits = push_folder(path, self.repository, inside=export.folder)
            export.pushed = True
            self.state.save()
            for commit in commits:
                self.journal.on_event("pushed", commit.url)


def _count_nonfinite_tensors(path: str) -> int:
    with ReadSession() as session:
        models = detect.read(session.locate(path)).load_all().values()
        return sum(not is_finite(tensor) for model in models for tensor in model.unique_tensors)
