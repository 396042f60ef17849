"""Lists the exports in a destination of `watch`, for `inspect`."""

from __future__ import annotations

from dataclasses import dataclass

from ckptconv.pipeline.options import build_dataclass
from ckptconv.pipeline.watch_record import find_record
from ckptconv.storage.tree import File, Folder


@dataclass(frozen=True)
class ExportInfo:
    """One export that is in the destination now."""

    folder: str
    checkpoint: str  # relative to the run
    trial: str | None
    step: int | None
    metric: str | None
    value: float | None
    is_best: bool  # DST/best points to it


def list_exports(location: File | Folder) -> list[ExportInfo] | None:
    """List the exports, oldest first, or return None if this is not a destination of `watch`."""
    record = find_record(location)
    if record is None or isinstance(location, File):
        return None
    exports = [entry.export for entry in record.entries]
    return [
        build_dataclass(ExportInfo, vars(export), is_best=export.folder == record.best)
        for export in exports
        if export.state == "done" and export.folder in location.folders
    ]
