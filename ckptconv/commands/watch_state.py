"""watch.json: what a watch destination has been given, so that nothing is exported twice."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass, field

from ckptconv.commands.output import Writing, safe_name
from ckptconv.core.plan import text_file
from ckptconv.engine import local
from ckptconv.engine.threads import pace_for
from ckptconv.errors import UnsupportedError, damaged
from ckptconv.formats.text import dump_json, read_json
from ckptconv.storage.destination import Destination, Rules, is_keystone, is_litter
from ckptconv.storage.locate import destination, locate

FORMAT_VERSION = 1
_NAME = "watch.json"


@dataclass
class Export:
    checkpoint: str  # relative to the run
    folder: str
    trial: str | None
    step: int | None
    metric: str | None
    value: float | None
    parts: int = 1  # the folders that it was saved in: OpenRLHF's critic has its own
    files: list[str] = field(default_factory=list)
    state: str = "writing"  # then "done", and perhaps "pruning" and "pruned"
    pushed: bool = False


class State:
    """An export is recorded before it is made, so a crash in between never orphans a folder."""

    def __init__(self, dst: str, writing: Writing) -> None:
        self.dst, self.writing, self.exports = dst, writing, list[Export]()
        if self.place(_NAME).existing():
            self._load()
        for export in [e for e in self.exports if e.state == "writing"]:
            if any(map(is_keystone, self.place(export.folder).existing())):
                export.state = "done"
            else:
                if not self.has_others_files(export):
                    self.remove(export)  # only a bucket can hold a part of one
                self.exports.remove(export)

    def place(self, name: str) -> Destination:
        return destination(posixpath.join(self.dst, name))

    def remove(self, export: Export) -> None:
        if not self.writing.dry_run:
            self.place(export.folder).remove()

    def has_others_files(self, export: Export) -> bool:
        names = self.place(export.folder).existing()
        return any(name not in export.files and not is_litter(name) for name in names)

    def _load(self) -> None:
        file = locate(posixpath.join(self.dst, _NAME))
        saved = read_json(file.parent.files[_NAME])
        if saved.get("format_version") != FORMAT_VERSION:
            raise UnsupportedError(
                f"{file.label} is from a later ckptconv. Upgrade, or choose another destination."
            )
        try:
            self.exports = [Export(**entry) for entry in saved["exports"]]
            is_sound = all(map(_is_sound, self.exports))
        except (KeyError, TypeError):
            is_sound = False
        if not is_sound:
            raise damaged(file.label, "its list of exports is malformed")

    def save(self) -> None:
        if self.writing.dry_run:
            return
        text = dump_json(
            {"format_version": FORMAT_VERSION, "exports": [vars(e) for e in self.exports]}
        )
        with self.place(_NAME).staged([""], Rules(True, self.writing.rules.sync)) as stage:
            local.write_all([text_file("", text)], stage, pace_for(), lambda _: None)

    def free_name(self, trial: str | None, step: int | None, fallback: str) -> str:
        parts = (trial and trial[:30], fallback[:20] if step is None else f"step-{step}")
        name = stem = safe_name("-".join(filter(None, parts)))
        number = 1
        while any(e.folder == name for e in self.exports) or (
            not self.writing.rules.force and self.place(name).existing()
        ):
            name = f"{stem}-{(number := number + 1)}"
        return name


def _is_sound(export: Export) -> bool:
    """The folder's name is what pruning removes, so it must not lead anywhere else."""
    has_numbers = all(type(n) in (int, float, type(None)) for n in (export.step, export.value))
    has_numbers = has_numbers and type(export.parts) is int and isinstance(export.files, list)
    return (
        has_numbers
        and isinstance(export.checkpoint, str)
        and export.folder == safe_name(export.folder)
    )
