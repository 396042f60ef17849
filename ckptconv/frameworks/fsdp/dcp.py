"""A folder that torch.distributed.checkpoint (DCP) wrote.

A pickled index lists each tensor's chunks, and a rank's chunks lie in its .distcp files.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ckptconv.core.facts import Assumption
from ckptconv.core.model import Checkpoint, Model, Opener, accept_unused_base
from ckptconv.errors import UnsupportedError
from ckptconv.frameworks.fsdp.dcp_index import INDEX_NAME, DcpIndex, FlatName
from ckptconv.frameworks.torchtitan.averages import split_averages
from ckptconv.hf.files import collect_assets
from ckptconv.hf.trainer_state import read_trainer_step
from ckptconv.readers import ranks
from ckptconv.readers.saved_tree import Flattened, SavedTree
from ckptconv.readers.state_dicts import as_model, find_models
from ckptconv.storage.tree import File, Folder

_DATA_SUFFIX = ".distcp"
# Where a checkpoint of transformers' Trainer keeps such a folder.
_TRAINER_SUBFOLDERS = ("pytorch_model_fsdp_0", "pytorch_model_0")


def find(location: File | Folder) -> Opener | None:
    """Return an opener if `location` is a DCP folder, a file in one, or a Trainer checkpoint."""
    if isinstance(location, File):
        if INDEX_NAME.fullmatch(location.name) or location.name.endswith(_DATA_SUFFIX):
            return find(location.parent)
        return None
    if any(name.endswith(_DATA_SUFFIX) for name in location.files):
        return partial(read, location)
    for name in _TRAINER_SUBFOLDERS:
        if name in location.folders:
            return partial(read, location.folders[name])
    return None


def read(folder: Folder) -> Checkpoint:
    """Read the index, and find the models among everything that was saved."""
    index = DcpIndex(folder)
    tree = SavedTree(index.label, lambda value: isinstance(value, FlatName), index.tensor)
    findings = find_models(tree, index.tree())
    if not findings.models:
        raise UnsupportedError(
            f"{folder.label} holds no model's weights; it may be an optimizer's state. "
            "Pass the folder that it is in."
        )
    if "model" in findings.models:
        findings.models |= split_averages(findings.models["model"])
    count = index.count_unconfirmed_ranks()
    assumptions = (ranks.make_rank_count_assumption(folder.label, count),) if count else ()
    models = {
        name: partial(_load_model, folder, tree, contents, assumptions)
        for name, contents in findings.models.items()
    }
    loaders = accept_unused_base(models)
    checkpoint = Checkpoint("fsdp-dcp", loaders, producer="torch.distributed.checkpoint")
    return checkpoint.with_left_out(findings.left_out)


def _load_model(
    folder: Folder, tree: SavedTree, contents: Flattened, assumptions: tuple[Assumption, ...]
) -> Model:
    """Make a model of one part of the saved tree, with the step and config found beside it."""
    is_in_trainer = folder.name in _TRAINER_SUBFOLDERS
    save_folder = folder.parent if is_in_trainer else folder
    return replace(
        as_model(tree, contents),
        label=folder.label,
        step=read_trainer_step(save_folder),
        assets=collect_assets(folder, save_folder),
        assumptions=assumptions,
    )
