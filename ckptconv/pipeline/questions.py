"""The errors that ask which model is meant, where SRC is not a run that could tell."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from ckptconv.core.model import Checkpoint
from ckptconv.errors import (
    CkptconvError,
    Suggestion,
    UnsupportedError,
    UsageError,
    format_names,
    split_error,
)
from ckptconv.frameworks import detect, discover
from ckptconv.runs.copies import compare_checkpoints
from ckptconv.runs.run import FINAL_MODEL_PATH
from ckptconv.runs.select import suggest_tags
from ckptconv.runs.step_folders import find_subfolders
from ckptconv.storage.tree import File, Folder

_MAX_RUN_DISTANCE = 3  # how many folders above a checkpoint its run can be
_NUMBERED_CHECKPOINT = re.compile(r"checkpoint_[0-9]+")


def require_one_meaning(checkpoint: Checkpoint, location: File | Folder) -> None:
    """Raise if other weights at `location` may be the model, or be needed to complete it."""
    if isinstance(location, File):
        return
    if checkpoint.has_adapter_folder:
        raise UsageError(
            f"{location.label} holds a model and an adapter ({format_names(checkpoint.adapters)}), "
            "and nothing shows whether the adapter has been merged into it.",
            [
                Suggestion("If the model is the adapter's base:", ["--merge-lora"]),
                Suggestion("For the model as it is:", ["--model", "model"]),
            ],
        )
    if rivals := _list_paths(location, checkpoint.find_rivals()):
        raise UsageError(
            f"{location.label} has two saves of a model, which differ: {format_names(rivals)}.",
            suggest_tags(rivals),
        )


def require_no_checkpoints_inside(checkpoint: Checkpoint, folder: Folder) -> None:
    """Raise if a checkpoint was saved into a folder that has numbered ones of its kind too."""
    numbered = list(find_subfolders(folder, _NUMBERED_CHECKPOINT).values())[::-1]
    opener = detect.find(numbered[0]) if numbered else None
    if opener and compare_checkpoints(lambda: checkpoint, opener, folder.store) == "different":
        paths = [FINAL_MODEL_PATH, *_list_paths(folder, numbered)]
        raise UsageError(
            f"{folder.label} is a checkpoint, and has others inside it that may be later: "
            f"{format_names(paths[1:])}.",
            suggest_tags(paths),
        )


def find_only_run(folder: Folder) -> Folder | None:
    """Return the run further inside a folder, if that has no other weights."""
    is_checkpoint = detect.find(folder) or detect.find_loose_checkpoints(folder)
    runs = [] if is_checkpoint else discover.find_nested_runs(folder)
    is_alone = len(runs) == 1 and not discover.find_weights(folder, claimed=[runs[0].path])
    return runs[0] if is_alone else None


def require_no_run_beside(folder: Folder) -> None:
    """Raise if a folder of no known layout has a run as well as loose checkpoints."""
    runs = [] if detect.find(folder) else discover.find_nested_runs(folder)
    if runs:
        paths = _list_paths(folder, [*detect.find_loose_checkpoints(folder).values(), *runs])
        raise UsageError(
            f"{folder.label} holds a run and other weights, and nothing shows which is meant: "
            f"{format_names(paths)}.",
            suggest_tags(paths),
        )


def make_no_checkpoint_error(folder: Folder, error: CkptconvError) -> CkptconvError:
    """Return `error`, or one that offers the runs or the weights further inside the folder."""
    if detect.find(folder) or detect.find_loose_checkpoints(folder):
        return error
    paths = _list_paths(folder, _list_inner_choices(folder))
    if not paths:
        return error
    return UnsupportedError(
        f"{folder.label} holds no checkpoint itself. Further in it has {format_names(paths)}.",
        suggest_tags(paths),
    )


def make_not_a_run_error(location: File | Folder, flag: str) -> UsageError:
    """Return the error for a flag that chooses from a run, when SRC is not one."""
    if isinstance(location, File) or detect.find(location):
        advice = describe_enclosing_run(location) or f"Drop {flag}."
        return UsageError(
            f"{location.label} is one checkpoint, and {flag} chooses from a run. {advice}"
        )
    found = _list_inner_choices(location)
    labels = format_names(inner.label for inner in found)
    advice = f"Pass one of these instead: {labels}." if found else "It holds no weights."
    return UsageError(
        f"{location.label} is no run of a kind that ckptconv knows, so {flag} cannot choose from "
        f"it. {advice}"
    )


def describe_enclosing_run(location: File | Folder) -> str | None:
    """Return a sentence that names the run that has this checkpoint, if there is one."""
    top = location.parent
    for folder in (top, *top.ancestors(_MAX_RUN_DISTANCE - 1)):
        run = discover.find_run(folder)
        refs = run.saved if run else []
        paths = tuple(f"{inner.path}/" for ref in refs for inner in ref.locations)
        if f"{location.path}/".startswith(paths):
            return f"Pass the run's folder, {folder.label}."
    return None


def prefix_tags(error: UsageError, folder: str) -> UsageError:
    """Return a question about a folder inside SRC, with its --tag paths made relative to SRC."""
    problem, suggestions = split_error(error)

    def prefix(suggestion: Suggestion) -> Suggestion:
        if suggestion.flags[:1] != ["--tag"]:
            return suggestion
        return replace(suggestion, flags=["--tag", f"{folder}/{suggestion.flags[1]}"])

    return UsageError(problem, list(map(prefix, suggestions)))


def _list_inner_choices(folder: Folder) -> Sequence[File | Folder]:
    """List the runs in a folder, the last date or number first, or else its weights."""
    return discover.find_nested_runs(folder)[::-1] or discover.find_weights(folder)


def _list_paths(top: Folder, locations: Sequence[File | Folder]) -> list[str]:
    return [top.relative(location) for location in locations]
