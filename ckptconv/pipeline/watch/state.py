"""watch.json: what a watch destination has been given, so that nothing is exported twice."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass, field

from ckptconv.core.plan import text_file
from ckptconv.engine import local
from ckptconv.engine.threads import Pace
from ckptconv.errors import UnsupportedError, damaged
from ckptconv.formats.text import dump_json, read_json
from ckptconv.pipeline.known_files import is_entry_point, is_litter, open_destination
from ckptconv.pipeline.output import safe_name
from ckptconv.pipeline.publish import Writing
from ckptconv.storage.destination import ONE_FILE, Destination, Rules
from ckptconv.storage.ledger import Ledger
from ckptconv.storage.session import ReadSession
from ckptconv.storage.sources import CHUNK

FORMAT_VERSION = 1
_FILE_NAME = "watch.json"
_MOST_TRIAL_LENGTH = 30
_MOST_TAG_LENGTH = 20


@dataclass
class Export:
    """One checkpoint that was exported, as watch.json and --json record it."""

    checkpoint: str  # relative to the run
    folder: str  # relative to the destination
    trial: str | None
    step: int | None
    metric: str | None
    value: float | None
    parts: int = 1  # the folders that it was saved in: OpenRLHF's critic has its own
    files: list[str] = field(default_factory=list)
    state: str = "writing"  # then "done", and perhaps "pruning" and "pruned"
    pushed: bool = False


class WatchState:
    """The exports of one destination.

    An export is recorded before it is made, so a crash in between never orphans a folder.
    """

    def __init__(self, dst: str, writing: Writing) -> None:
        self.dst = dst
        self._writing = writing
        self.exports = self._load() if self.place(_FILE_NAME).existing() else []
        for export in list(self.exports):
            if export.state == "writing":
                self._recover(export)

    def path(self, name: str) -> str:
        return posixpath.join(self.dst, name)

    def place(self, name: str) -> Destination:
        return open_destination(self.path(name))

    def remove(self, export: Export) -> None:
        if not self._writing.dry_run:
            self.place(export.folder).remove()

    def has_others_files(self, export: Export) -> bool:
        """Whether somebody has put files of their own in the export's folder."""
        ours = set(export.files)
        existing = self.place(export.folder).existing()
        return any(name not in ours and not is_litter(name) for name in existing)

    def save(self) -> None:
        if self._writing.dry_run:
            return
        entries = [vars(export) for export in self.exports]
        plan = text_file(
            ONE_FILE, dump_json({"format_version": FORMAT_VERSION, "exports": entries})
        )
        rules = Rules(force=True, sync=self._writing.rules.sync)
        with self.place(_FILE_NAME).staged([plan.name], rules) as stage:
            pace = Pace(threads=1, chunk=CHUNK)
            local.write_all([plan], stage, pace, Ledger(), lambda amount: None)

    def free_name(self, export: Export, tag: str) -> str:
        """A folder name that isn't taken, made of the trial and the step, or else the `tag`."""
        stem = tag[:_MOST_TAG_LENGTH] if export.step is None else f"step-{export.step}"
        if export.trial:
            stem = f"{export.trial[:_MOST_TRIAL_LENGTH]}-{stem}"
        name = stem = safe_name(stem)
        number = 1
        while self._is_taken(name):
            number += 1
            name = f"{stem}-{number}"
        return name

    def _is_taken(self, name: str) -> bool:
        if any(export.folder == name for export in self.exports):
            return True
        return not self._writing.rules.force and bool(self.place(name).existing())

    def _recover(self, export: Export) -> None:
        """Settle an export that an earlier watch was making when it died."""
        was_published = any(map(is_entry_point, self.place(export.folder).existing()))
        if was_published:
            export.state = "done"
            return
        if not self.has_others_files(export):
            self.remove(export)  # only a bucket can hold a part of one
        self.exports.remove(export)

    def _load(self) -> list[Export]:
        with ReadSession() as session:
            file = session.locate(self.path(_FILE_NAME)).parent.files[_FILE_NAME]
            saved = read_json(file)
        if saved.get("format_version") != FORMAT_VERSION:
            raise UnsupportedError(
                f"{file.label} is from a later ckptconv. Upgrade, or choose another destination."
            )
        malformed = damaged(file.label, "its list of exports is malformed")
        try:
            exports = [Export(**entry) for entry in saved["exports"]]
        except (KeyError, TypeError):
            raise malformed from None
        if not all(map(_is_sound, exports)):
            raise malformed
        return exports


def _is_sound(export: Export) -> bool:
    number_or_none = (int, float, type(None))
    types_are_right = (
        type(export.step) in number_or_none,
        type(export.value) in number_or_none,
        type(export.parts) is int,
        type(export.files) is list,
        type(export.checkpoint) is str,
        type(export.folder) is str,
    )
    # The folder is what pruning removes, so its name must not lead anywhere else.
    return all(types_are_right) and export.folder == safe_name(export.folder)
