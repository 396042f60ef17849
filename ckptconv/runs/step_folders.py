"""Helpers for a run that has a folder for each step, and a file that names the latest."""

from __future__ import annotations

import re
from collections.abc import Collection

from ckptconv.formats.text import read_log
from ckptconv.runs.run import Doubt, Run
from ckptconv.storage.tree import Folder
from ckptconv.warning_kinds import Warn

ITERATION_MARKER = "latest_checkpointed_iteration.txt"  # written by verl and Megatron-LM
_MAX_LATEST_LENGTH = 300  # characters


def parse_step(name: str) -> int | None:
    """Return the step that ends a folder's name: 10 for checkpoint-10 or step10_universal."""
    match = re.search(r"(?P<step>[0-9]{1,18})(_universal)?$", name)
    return int(match["step"]) if match else None


def find_subfolders(folder: Folder, pattern: re.Pattern[str]) -> dict[str, Folder]:
    return {name: inner for name, inner in folder.folders.items() if pattern.fullmatch(name)}


def read_optional_log(folder: Folder, *file_names: str) -> str:
    """Return the text of the first of these files that exists, or "" if none can be read."""
    if file := folder.first(*file_names):
        with file.warn_if_unreadable():
            return read_log(file)
    return ""


def read_latest(folder: Folder, *file_names: str) -> str | None:
    """Return the text of the first of these files that exists, which names the newest checkpoint.

    The trainer may be in the middle of rewriting it, so an empty or unreadable one gives None.
    """
    return read_optional_log(folder, *file_names).strip()[:_MAX_LATEST_LENGTH] or None


def mark_latest(run: Run, latest: str | None) -> None:
    """Mark the checkpoint named `latest` as the last that was saved, or warn that it is gone."""
    (trial,) = run.trials
    for ref in trial.saved:
        if ref.name == latest:
            ref.is_latest = True
            return
    if latest:
        run.warnings.append(Warn.NO_LATEST(run=run.folder.label, tag=latest))


def find_unnumbered(names: Collection[str]) -> Doubt | None:
    """Return a doubt if there are several checkpoints, and one has no number in its name."""
    if len(names) > 1 and not all(re.search("[0-9]", name) for name in names):
        return Doubt("has no `latest`, and its checkpoints are not all numbered")
    return None
