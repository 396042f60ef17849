"""A watch's destination: its watch.json record, and the export folders listed there."""

from __future__ import annotations

import posixpath
import zlib
from collections.abc import Collection
from contextlib import suppress

from ckptconv.core.plan import FilePlan, plan_text_file
from ckptconv.engine import local as local_engine
from ckptconv.engine.io_settings import choose_io_settings
from ckptconv.errors import MissingError, make_damaged_error
from ckptconv.pipeline.output import sanitize_name
from ckptconv.pipeline.publishing.known_files import is_entry_point, is_junk, open_destination
from ckptconv.pipeline.publishing.publish import WriteOptions
from ckptconv.pipeline.watch_record import BEST, FILE_NAME, Entry, Export, WatchRecord, read_record
from ckptconv.storage.destination import ONE_FILE, Destination, ReplaceOptions
from ckptconv.storage.session import ReadSession
from ckptconv.storage.tree import File, Folder

_MAX_TRIAL_LENGTH = 30
_MAX_TAG_LENGTH = 20
_END_BYTES = 4096


class WatchState:
    """The record and the folders of one destination.

    A new export is recorded before it is written, so a crash in between never orphans a folder.
    """

    def __init__(self, dst: str, write_options: WriteOptions) -> None:
        self.dst = dst
        self._write_options = write_options
        self.record = self._load()
        self._text_on_disk = self.record.as_text()
        self.dry_run_folders: set[str] = set()  # the folders that a dry run would have made

    def path(self, name: str) -> str:
        return posixpath.join(self.dst, name)

    def location(self, name: str) -> Destination:
        return open_destination(self.path(name))

    def done(self) -> list[Entry]:
        return [entry for entry in self.record.entries if entry.export.state == "done"]

    def exists(self, export: Export) -> bool:
        folder = export.folder
        return folder in self.dry_run_folders or bool(self.location(folder).list_existing())

    def find_ownership_problem(self, folder: str, our_files: Collection[str]) -> str | None:
        """Return why a folder that we made may no longer be removed or replaced, or None."""
        location = self.location(folder)
        if location.link_target() is not None:
            return "it is now a link"
        if any(name not in our_files and not is_junk(name) for name in location.list_existing()):
            return "other files have been put in it"
        return None

    def find_removal_problem(self, entry: Entry) -> str | None:
        """Return why an export may not be removed, or None. Its files must also be unchanged."""
        export, digests = entry.export, entry.mark.digests
        if reason := self.find_ownership_problem(export.folder, export.files):
            return reason
        current = self._compute_digests(export) if digests else {}
        if any(digests.get(name, digest) != digest for name, digest in current.items()):
            return "its files have been changed"
        return None

    def _compute_digests(self, export: Export) -> dict[str, str]:
        """Digest each file's size, start and end, where our formats keep their own checksums."""
        digests = {}
        with suppress(MissingError), ReadSession() as session:
            folder = session.locate(self.path(export.folder))
            for file in folder.walk() if isinstance(folder, Folder) else ():
                ends = file.read(0, _END_BYTES) + file.read(max(0, file.size - _END_BYTES))
                name = file.path.removeprefix(f"{folder.path}/")
                digests[name] = f"{file.size} {zlib.crc32(ends):08x}"
        return {name: digests[name] for name in export.files if name in digests}

    def remove(self, export: Export) -> None:
        if not self._write_options.dry_run:
            self.location(export.folder).remove()

    def save(self) -> None:
        """Write the record, if it has changed."""
        text = self.record.as_text()
        if text == self._text_on_disk or self._write_options.dry_run:
            return
        self.put(FILE_NAME, [plan_text_file(ONE_FILE, text)], ReadSession())
        self._text_on_disk = text

    def put(self, name: str, plans: list[FilePlan], session: ReadSession) -> None:
        """Replace a file or a folder that is known to be ours. The plans read in `session`."""
        options = ReplaceOptions(force=True, sync=self._write_options.replace_options.sync)
        names = [plan.name for plan in plans]
        with self.location(name).staged(names, options, check_again=lambda: None) as stage:
            for plan in plans:
                local_engine.write(plan, stage, choose_io_settings(session), session.tracker)
            session.finish()

    def find_free_name(self, export: Export, tag: str) -> str:
        """Return an unused folder name, made of the trial and the step, or else the `tag`."""
        stem = tag[:_MAX_TAG_LENGTH] if export.step is None else f"step-{export.step}"
        if export.trial:
            stem = f"{export.trial[:_MAX_TRIAL_LENGTH]}-{stem}"
        name = stem = sanitize_name(stem)
        number = 1
        while self._is_taken(name):
            number += 1
            name = f"{stem}-{number}"
        return name

    def _is_taken(self, name: str) -> bool:
        recorded = [entry.export.folder.lower() for entry in self.record.entries]
        if name.lower() in (*recorded, BEST, FILE_NAME):  # some disks ignore case
            return True
        location = self.location(name)
        if location.link_target() is not None:
            return True
        return not self._write_options.replace_options.force and bool(location.list_existing())

    def recover_unfinished(self) -> None:
        """Mark as done, or roll back, each export that failed or whose watch was killed."""
        for entry in list(self.record.entries):
            export = entry.export
            if export.state != "writing":
                continue
            existing = self.location(export.folder).list_existing()
            is_complete = any(map(is_entry_point, existing)) and set(export.files) <= set(existing)
            if is_complete:
                self.mark_done(entry)
                continue
            if not self.find_ownership_problem(export.folder, export.files):
                self.remove(export)  # only a bucket can hold a partial export
            self.record.entries.remove(entry)

    def mark_done(self, entry: Entry) -> None:
        entry.export.state = "done"
        entry.mark.digests = self._compute_digests(entry.export)
        self.record.passed_over.pop(entry.export.checkpoint, None)

    def _load(self) -> WatchRecord:
        with ReadSession() as session:
            try:
                file = session.locate(self.path(FILE_NAME))
            except MissingError:
                return WatchRecord()
            if not isinstance(file, File):
                raise make_damaged_error(file.label, "it is a folder")
            return read_record(file)
