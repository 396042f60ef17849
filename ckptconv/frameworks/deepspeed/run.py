"""DeepSpeed's output folder, as a run of one trial.

It has a "tag" folder for each save, such as global_step10, and `latest`, which names the last.
"""

from __future__ import annotations

import re
from functools import partial

from ckptconv.core.model import Checkpoint
from ckptconv.errors import CkptconvError
from ckptconv.frameworks.deepspeed import reader as deepspeed_reader
from ckptconv.frameworks.deepspeed.tag import read
from ckptconv.frameworks.detect import read_run_checkpoint, read_unless_empty
from ckptconv.frameworks.huggingface import reader as hf_reader
from ckptconv.frameworks.huggingface.trainer_logs import TrainerHistory, read_tag_value
from ckptconv.runs.run import CheckpointRef, Run, Trial
from ckptconv.runs.step_folders import find_unnumbered, mark_latest, parse_step, read_latest
from ckptconv.storage.tree import Folder

_DEFAULT_TAG = re.compile(r"global_step[0-9]{1,18}")


def list_tags(folder: Folder) -> dict[str, Folder]:
    """Return the DeepSpeed tag folders in `folder` by name, lowest step first."""
    names = [name for name, inner in folder.folders.items() if _is_tag(inner)]
    names.sort(key=lambda name: parse_step(name) or 0)
    return {name: folder.folders[name] for name in names}


def _is_tag(folder: Folder) -> bool:
    """Return whether a folder holds DeepSpeed's files, or is named like a tag and has none yet."""
    if deepspeed_reader.find(folder):
        return True
    return bool(_DEFAULT_TAG.fullmatch(folder.name)) and not folder.files


def find_run(folder: Folder) -> Run | None:
    """Return the run in a folder of DeepSpeed's tags."""
    tags = list_tags(folder)
    if not tags or deepspeed_reader.find(folder):
        return None
    if hf_reader.find(folder) and not any(tag.files for tag in tags.values()):
        return None  # the tags are empty, so the model beside them is meant
    saved = [
        CheckpointRef(
            path=name,
            locations=[tag],
            open=partial(read_unless_empty, tag),
            find_step=partial(_find_tag_step, tag),
            value=partial(read_tag_value, tag),
        )
        for name, tag in tags.items()
    ]
    history = TrainerHistory(folder)
    trial = Trial("", folder, saved, history.curve, history.metric_names)
    trial.beside = folder.without(folder.folders)  # a trainer saves its own files beside the tags
    trial.find_doubt = partial(find_unnumbered, tags)
    run = Run(kind="deepspeed", folder=folder, trials=[trial])
    mark_latest(run, read_latest(folder, "latest", "latest_universal"))
    return run


def _find_tag_step(tag: Folder) -> int | None:
    """Return a tag's step: from its name if that is DeepSpeed's own, or else from its files."""
    if _DEFAULT_TAG.match(tag.name):
        return parse_step(tag.name)

    try:
        return read(tag).load("model").step
    except CkptconvError:
        return None


def read_shards_or_model(folder: Folder) -> Checkpoint:
    """Read a checkpoint's ZeRO shards if it has any: they hold fp32 weights, and TRL's critic."""
    shards = find_run(folder)
    if not shards:
        return read_run_checkpoint(folder)
    (trial,) = shards.trials
    tag = next((ref for ref in trial.saved if ref.is_latest), trial.saved[-1])
    return tag.open()
