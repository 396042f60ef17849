"""What a run's facts say about new checkpoints: which are copies, and which are superseded."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ckptconv.hf.files import is_tokenizer_file
from ckptconv.runs import copies
from ckptconv.runs.run import CheckpointRef, Run, Trial
from ckptconv.runs.select import find_latest_training
from ckptconv.runs.trainings import split_trainings


def list_copies(
    trial: Trial, changed: Sequence[CheckpointRef], exported: Collection[CheckpointRef]
) -> list[CheckpointRef]:
    """List those of `changed` whose export would repeat another checkpoint's."""
    peers = copies.find_peers(trial.saved) if changed else {}
    found = []
    for ref in changed:
        others = [other for other in peers[ref] if other in exported]
        others += copies.list_possible_originals(ref, peers[ref])
        original = copies.find_original(ref, dict.fromkeys(others))
        if original and _list_tokenizer_files(ref) <= _list_tokenizer_files(original):
            found.append(ref)
    return found


def _list_tokenizer_files(ref: CheckpointRef) -> set[str]:
    return {file.name for file in ref.all_files() if is_tokenizer_file(file.name)}


def list_superseded(run: Run, trial: Trial, new: Sequence[CheckpointRef]) -> list[CheckpointRef]:
    """List those of `new` that a later training follows. Raise if their order is in doubt.

    Checkpoints of one training are in no doubt: they have appeared after any that are known.
    """
    trainings = split_trainings(trial)
    doubt = trial.find_doubt() if len(new) > 1 else None
    is_mixed = len({trainings.owners[ref] for ref in new}) > 1
    if is_mixed or (doubt and not doubt.other_paths):
        find_latest_training(run, trial)
    latest = set(trainings.latest.saved if trainings.latest else new)
    latest.difference_update(_list_beyond_latest(trial, new))
    return [ref for ref in new if ref not in latest]


def _list_beyond_latest(trial: Trial, new: Collection[CheckpointRef]) -> list[CheckpointRef]:
    """List what lies beyond the trainer's latest save, unless it has appeared since that save."""
    for count, ref in enumerate(trial.saved, start=1):
        if ref.is_latest and ref in new:
            return trial.saved[count:]
    return []


def is_of_new_training(trial: Trial, ref: CheckpointRef) -> bool:
    """Return whether a late checkpoint is of another training than the highest step, and later."""
    trainings = split_trainings(trial)
    own = trainings.owners[ref]
    highest = max(trial.saved, key=lambda other: other.step or 0)
    return highest not in own.saved and trainings.latest in (None, own)
