"""What a save of transformers' Trainer records of its training: its arguments and its log."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Hashable, Mapping
from itertools import takewhile
from typing import Any

from ckptconv.errors import CkptconvError
from ckptconv.formats.document import Document
from ckptconv.formats.records import get_fields
from ckptconv.frameworks.huggingface.trainer_logs import list_logged_rows
from ckptconv.runs.run import Lineage, Modes, as_modes
from ckptconv.storage.tree import Folder

ARGUMENTS = "training_args.bin"
# These differ between two jobs of one training, the second of which resumed the first.
_JOB_ARGUMENT = re.compile(
    r"_.*|hub_.*|.*_dir|run_name|resume_from_checkpoint|local_rank|do_.*|disable_tqdm"
)
_STATE_SETTINGS = ("max_steps", "logging_steps", "save_steps", "eval_steps", "train_batch_size")
# The logging_dir that transformers 4 makes up for each job, and TensorBoard's files in it.
_JOB_FOLDER = re.compile(r"[A-Z][a-z]{2}[0-9]{2}_[0-9]{2}-[0-9]{2}-[0-9]{2}_.*")
_EVENTS = re.compile(r"events\.out\.tfevents\.(?P<time>[0-9]{1,12})\..*")


def read_arguments(save: Folder) -> dict[str, Any]:
    """Return the TrainingArguments that are numbers or text, or {} if they cannot be read."""
    file = save.files.get(ARGUMENTS)
    if file is None:
        return {}
    try:
        with file.peek():
            fields = get_fields(Document(file).root)
    except CkptconvError:
        return {}
    return {
        name: value
        for name, value in fields.items()
        if isinstance(name, str) and isinstance(value, str | int | float | None)
    }


def read_modes(save: Folder) -> Modes:
    arguments = read_arguments(save)
    metric = arguments.get("metric_for_best_model")
    if isinstance(metric, str) and not metric.startswith("eval_"):
        metric = f"eval_{metric}"  # as the Trainer completes it
    return as_modes(metric, arguments.get("greater_is_better"))


def list_settings(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that say how to train, rather than where and under which name."""
    return {name: value for name, value in arguments.items() if not _JOB_ARGUMENT.fullmatch(name)}


def make_lineage(run: Folder, arguments: Mapping[str, Any], state: Mapping[str, Any]) -> Lineage:
    """Describe a save's training by its arguments and its trainer_state.json."""
    settings = list_settings(arguments)
    settings |= {f"state.{name}": state[name] for name in _STATE_SETTINGS if name in state}
    # A summary ends the rows of a job. A later job that resumed it lacks that.
    rows = list(takewhile(lambda row: "train_runtime" not in row, list_logged_rows(state)))
    return Lineage(
        settings=settings,
        log={(row["step"], name): value for row in rows for name, value in row.items()},
        unique_entries=_list_unique_entries(rows),
        time=_find_start_time(run, arguments.get("logging_dir")),
    )


def _list_unique_entries(rows: list[dict[str, Any]]) -> list[Hashable]:
    """List the timings, and the learning rates that are falling.

    With the same seed, a training of another length repeats every loss as long as its learning rate
    is the same. Once that falls, it depends on the length.
    """
    entries: list[Hashable] = []
    highest_rate = 0.0
    for row in rows:
        entries += [(row["step"], name) for name in row if name.endswith("_runtime")]
        if isinstance(rate := row.get("learning_rate"), float):
            if rate < highest_rate:
                entries.append((row["step"], "learning_rate"))
            highest_rate = max(rate, highest_rate)
    return entries


def _find_start_time(run: Folder, logging_dir: object) -> float | None:
    """Return when a job began, from the name of its first TensorBoard file."""
    name = posixpath.basename(str(logging_dir).replace("\\", "/"))
    folder = run.find_subfolder("runs", name) if _JOB_FOLDER.fullmatch(name) else None
    if folder is None:
        return None
    return min((float(match["time"]) for match, _ in folder.matching(_EVENTS)), default=None)
