"""Lists everything under SRC that holds weights, and what each is to the chosen model."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from ckptconv.core import left_out
from ckptconv.core.model import Opener
from ckptconv.frameworks import detect, discover, other_files
from ckptconv.pipeline.accounting import Omission
from ckptconv.pipeline.opening import Input
from ckptconv.runs import copies
from ckptconv.runs.run import Run, Trial
from ckptconv.runs.select import list_trainings
from ckptconv.storage.tree import File, Folder

Role = Literal["part", "save", "other_training", "leftover", "copy", "training_state"]

_ROLES_BY_REASON: dict[str, Role] = {
    left_out.TRAINING_STATE.text: "training_state",
    left_out.LEFTOVER.text: "leftover",
    left_out.ANOTHER_COPY.text: "copy",
    left_out.ANOTHER_FORM.text: "save",
    other_files.HOLDS_WEIGHTS.text: "other_training",
    other_files.UNREADABLE.text: "other_training",
    other_files.UNSUPPORTED_FORMAT.text: "other_training",
    other_files.EARLIER_OUTPUT.text: "other_training",
}


@dataclass(frozen=True)
class Item:
    """A checkpoint or a file. "other_training" is whatever no record ties to the chosen model."""

    path: str  # relative to SRC, as --tag takes it
    role: Role
    copy_of: str | None = None


def take_inventory(
    top: File | Folder, run: Run | None, source: Input | None, omissions: Sequence[Omission]
) -> list[Item]:
    """List the weights under `top`. `source` is the chosen checkpoint, if one was chosen."""
    chosen = source.selected.checkpoint if source and source.selected else "."
    items = [Item(chosen, "part")] if source else []
    if run:
        for training in list_trainings(run.trials):
            items += _list_checkpoints(training, chosen if source else None)
        items += _list_strays(run, source, chosen)
    if source and isinstance(top, Folder) and isinstance(source.location, Folder):
        items += _list_unread_files(top.relative(source.location), omissions, chosen)
    return _drop_repeats(items)


def _list_checkpoints(training: Trial, chosen: str | None) -> Iterator[Item]:
    is_own = chosen is None or any(ref.path == chosen for ref in training.saved)
    for ref, peers in copies.find_peers(training.saved).items():
        originals = copies.list_possible_originals(ref, peers)
        if original := copies.find_original(ref, originals, copies.QUICK_BYTES):
            yield Item(ref.path, "copy", original.path)
        elif not ref.is_pruned:
            yield Item(ref.path, "save" if is_own else "other_training")


def _list_strays(run: Run, source: Input | None, chosen: str) -> Iterator[Item]:
    """List the weights in a run's folder that are none of its checkpoints."""
    claimed = {location.path for ref in run.saved for location in ref.locations}
    for location in discover.find_weights(run.folder, claimed):
        path, read = run.folder.relative(location), partial(detect.read, location)
        if source and _is_copy(source, read):
            yield Item(path, "copy", chosen)
        else:
            yield Item(path, "other_training")


def _is_copy(source: Input, read: Opener) -> bool:
    store = source.location.store
    return copies.compare_checkpoints(lambda: source.checkpoint, read, store) == "same"


def _list_unread_files(folder: str, omissions: Sequence[Omission], chosen: str) -> Iterator[Item]:
    for omission in omissions:
        role = _ROLES_BY_REASON.get(omission.reason)
        if role and omission.kind == "file" and omission.model is None:
            path = posixpath.join(folder, omission.name)
            yield Item(path, role, chosen if role == "copy" else None)


def _drop_repeats(items: list[Item]) -> list[Item]:
    first_by_path: dict[str, Item] = {}
    for item in items:
        first_by_path.setdefault(item.path, item)
    return list(first_by_path.values())
