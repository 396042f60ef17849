"""Everything that a watch does to its destination: writing, pruning and pushing exports."""

from __future__ import annotations

from dataclasses import dataclass

from ckptconv.errors import CkptconvError
from ckptconv.pipeline.output import Output
from ckptconv.pipeline.publish import Writing, publish
from ckptconv.pipeline.push import Repository, push_folder
from ckptconv.pipeline.watch.candidates import Candidate
from ckptconv.pipeline.watch.journal import Journal
from ckptconv.pipeline.watch.schedule import Schedule
from ckptconv.pipeline.watch.state import WatchState


@dataclass(frozen=True)
class Exporter:
    """Saves the state before and after each change, so that a crash leaves nothing unrecorded."""

    state: WatchState
    schedule: Schedule
    writing: Writing
    repository: Repository | None
    journal: Journal

    def write(self, candidate: Candidate, output: Output) -> None:
        state, export = self.state, candidate.export
        tag = candidate.saved.name.strip(".") or "final"  # the run's own folder is named "."
        export.folder = state.free_name(export, tag)
        export.files = [plan.name for plan in output.plans]
        path = state.path(export.folder)

        state.exports.append(export)
        try:
            state.save()
            publish(output, path, self.writing)
        except CkptconvError:
            state.exports.remove(export)
            raise
        export.state = "done"
        state.save()

        self.journal.failed.pop(export.checkpoint, None)
        self.journal.exported.append(export)
        verb = "would export" if self.writing.dry_run else "exported"
        score = f" ({export.metric} {export.value:.6g})" if export.metric else ""
        self.journal.on_event(verb, f"{export.checkpoint} to {path}{score}")
        for warning in output.warnings:
            self.journal.warn_once(warning)
        self.prune()

    def prune(self) -> None:
        """Remove the exports that --keep has no room for, and any whose removal was cut short."""
        state = self.state
        half_removed = [export for export in state.exports if export.state == "pruning"]
        for export in self.schedule.surplus(state.exports) + half_removed:
            label = state.place(export.folder).label
            if state.has_others_files(export):
                self.journal.warn_once(
                    f"{label} is not pruned, since other files have been put in it."
                )
                continue
            export.state = "pruning"
            state.save()
            state.remove(export)
            export.state = "pruned"
            state.save()
            self.journal.pruned.append(export.folder)
            self.journal.on_event("would prune" if self.writing.dry_run else "pruned", label)

    def push(self) -> None:
        """Upload each finished export that hasn't been, into a folder of its own name."""
        if self.repository is None or self.writing.dry_run:
            return
        for export in self.state.exports:
            if export.state != "done" or export.pushed:
                continue
            path = self.state.path(export.folder)
            commits = push_folder(path, self.repository, inside=export.folder)
            export.pushed = True
            self.state.save()
            for commit in commits:
                self.journal.on_event("pushed", commit.url)
