"""Reading a DeepSpeed tag folder (one save, such as global_step100) as one model.

A job is split in two ways. Each model-parallel (mp) rank has a part of the model: a pipeline's
stage, or a tensor-parallel slice. ZeRO partitions each part among the data-parallel (dp) ranks. So
each part is rebuilt on its own, and then the parts are joined.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from itertools import chain

from ckptconv.core.facts import Assumption
from ckptconv.core.left_out import Reason
from ckptconv.core.model import Checkpoint, Model
from ckptconv.core.tensor import Tensor
from ckptconv.errors import IncompleteError, UnsupportedError, format_names, suggest_setting
from ckptconv.frameworks.deepspeed import (
    files,
    masters,
    nvme,
    rounding,
    side_files,
    ulysses,
    universal,
)
from ckptconv.frameworks.deepspeed.assembly import ZeroWeights, assemble
from ckptconv.frameworks.deepspeed.files import FilesByRank, ModelFile, Tag
from ckptconv.frameworks.deepspeed.frozen import get_frozen_state, rebuild_frozen_weights
from ckptconv.frameworks.deepspeed.tensor_parallel import SliceJoiner, make_unknown_split_error
from ckptconv.hf.files import collect_assets
from ckptconv.readers import ranks
from ckptconv.storage.tree import Folder
from ckptconv.warning_kinds import Warn

_MAX_VERSION_LENGTH = 40
_FROZEN = Reason("frozen, and excluded on request", is_warning=False)


def read(folder: Folder, without_frozen: bool = False) -> Checkpoint:
    """Read a tag folder of any layout. `without_frozen` leaves out the frozen parameters."""
    model_files = files.group_by_rank(folder, files.MODEL)
    optimizer_files = files.group_by_rank(folder, files.OPTIMIZER)
    first = _open_first_model(folder, model_files)
    if ulysses.was_used(first, optimizer_files, model_files):
        model_files = ulysses.as_data_parallel(folder, model_files)
        optimizer_files = ulysses.as_data_parallel(folder, optimizer_files)
    models = _open_models(folder, first, model_files)
    if first.root.get("ds_autoep_layers"):
        raise UnsupportedError(
            f"{first.label} was saved with AutoEP, whose layout is not supported. "
            "Convert it with DeepSpeed's ds_to_universal.py first."
        )
    if first.is_pipeline:
        side = side_files.read_pipeline_layers(folder)
    else:
        side = side_files.read_experts(folder, first)

    tag = Tag(folder, models, model_files, optimizer_files, side.tensors)
    if "zero" in folder.folders:
        weights = universal.read(tag)
        format_name = "deepspeed-universal"
    else:
        weights = _read_parts(tag)
        format_name = f"deepspeed-zero{weights.stage}" if weights.stage else "deepspeed"

    model = _as_model(folder, first, weights)
    model = model.with_left_out([*first.left_out(), *side.history.left_out])
    if without_frozen:
        frozen = [name for name in model.tensors if name in weights.frozen]
        model = model.without(frozen, _FROZEN)
        model = model.as_complete()
    return Checkpoint(
        format=format_name,
        model_loaders={"model": lambda base: model},
        producer=_get_producer(first),
        may_be_unfinished=weights.lacks_masters,
    )


def _open_first_model(folder: Folder, model_files: FilesByRank) -> ModelFile:
    """Open the model file of the very first rank, which says how the job was split."""
    file = model_files.get(0, {}).get(0)
    if file is None:
        raise _make_no_model_file_error(folder)
    return ModelFile(file)


def _open_models(folder: Folder, first: ModelFile, model_files: FilesByRank) -> list[ModelFile]:
    """Open the first model file of each model-parallel rank, and check that they are one save."""
    first_files = {mp_rank: found[0] for mp_rank, found in model_files.items() if 0 in found}
    count = first.count("mp_world_size") or 1
    name_of = partial(files.get_mp_rank_name, first_files[0])
    ranks.require_all(folder, first_files, count=count, name_of=name_of)
    others = [ModelFile(first_files[mp_rank]) for mp_rank in range(1, count)]
    models = [first, *others]
    ranks.require_agreement("step", {model.label: model.count("global_steps") for model in models})
    return models


def _make_no_model_file_error(folder: Folder) -> IncompleteError:
    """Return the error for a folder that lacks the model file of its first rank."""
    if any(files.is_stage_3_file(file) for _, file in folder.matching(files.MODEL)):
        name = "zero_pp_rank_0_mp_rank_00_model_states.pt"
    else:
        name = "mp_rank_00_model_states.pt"
    return IncompleteError(
        f"{folder.label} lacks its model file ({name}), which names the tensors. "
        "Copy it from the first node, or wait until the save has finished."
    )


def _read_parts(tag: Tag) -> ZeroWeights:
    """Rebuild each model-parallel rank's part of the model, and join the parts."""
    if tag.optimizer_files:
        _require_optimizers(tag)
    parts = [_read_part(tag, mp_rank) for mp_rank in range(len(tag.models))]
    if tag.models[0].is_pipeline:
        return _join_pipeline_stages(parts, tag.models, layers=tag.side_tensors)
    return _join_tensor_parallel(parts, tag.models[0], experts=tag.side_tensors)


def _require_optimizers(tag: Tag) -> None:
    """Raise unless each model-parallel rank, and no other, has at least one optimizer file."""
    first_files = {mp_rank: found[min(found)] for mp_rank, found in tag.optimizer_files.items()}
    all_files = [file for _, file in tag.folder.matching(files.OPTIMIZER)]
    name_of = partial(files.get_mp_rank_name, all_files[0])
    ranks.require_all(tag.folder, first_files, count=len(tag.models), name_of=name_of)


def _read_part(tag: Tag, mp_rank: int) -> ZeroWeights:
    """Rebuild one model-parallel rank's part from the files of its data-parallel ranks."""
    folder, model, side_tensors = tag.folder, tag.models[mp_rank], tag.side_tensors
    optimizer_files = tag.optimizer_files.get(mp_rank)
    if not optimizer_files:
        if model.is_stage_3:
            raise IncompleteError(
                f"{folder.label} is a ZeRO-3 checkpoint without its *_optim_states.pt files, which "
                "are the only place where stage 3 keeps weights. Restore those files."
            )
        part = assemble(model, side_tensors, trained={}, frozen={}, has_placeholders=False)
        part.lacks_masters = bool(model.groups)  # only a partitioning optimizer lists groups
        return part

    optimizers = masters.read_optimizers(folder, optimizer_files)
    stage = optimizers[0].stage
    if stage == 3:
        optimizers = nvme.restore_swapped_vectors(folder, model, optimizers)
    trained = masters.rebuild_master_weights(model, optimizers)
    frozen: dict[str, Tensor] = {}
    if stage == 3:
        frozen = rebuild_frozen_weights(folder, model, tag.model_files[mp_rank], len(optimizers))
    part = assemble(model, side_tensors, trained, frozen, has_placeholders=stage == 3)
    part.stage = stage
    if stage != 3:  # stage 3 saves no second copy to compare with
        part.mismatched = rounding.find_mismatched_names(trained, {**model.module, **side_tensors})
    return part


def _join_tensor_parallel(
    parts: list[ZeroWeights], first: ModelFile, experts: Mapping[str, Tensor]
) -> ZeroWeights:
    """Join the tensor-parallel slices into the first part, and return that."""
    whole = parts[0]
    if len(parts) == 1:
        return whole
    if experts:
        raise make_unknown_split_error(first.label, "each expert")
    whole.tensors = SliceJoiner(first).join([part.tensors for part in parts])
    whole.mismatched = [name for part in parts for name in part.mismatched]
    return whole


def _join_pipeline_stages(
    parts: list[ZeroWeights], models: list[ModelFile], layers: Mapping[str, Tensor]
) -> ZeroWeights:
    """Gather every stage's master weights into the first part, and return that.

    Each part holds all of `layers`, the layer files' tensors, with only its own replaced.
    """
    whole = parts[0]
    for part in parts[1:]:
        for name, tensor in part.tensors.items():
            if tensor is not layers.get(name):
                whole.tensors[name] = tensor
        whole.mismatched += part.mismatched
    whole.tensors = side_files.replace_tied_layers(whole.tensors, layers)

    buffers = {name for model in models for name in model.buffers}
    without_master = {name for name, tensor in whole.tensors.items() if tensor is layers.get(name)}
    whole.frozen = without_master - buffers
    _require_listed_tensors(models, whole.tensors)
    return whole


def _require_listed_tensors(models: list[ModelFile], tensors: Mapping[str, Tensor]) -> None:
    """Raise if a pipeline's model files list a parameter or buffer that is not in `tensors`."""
    listed = {name for model in models for name in chain(model.buffers, *model.groups)}
    not_found = listed - tensors.keys()
    # A layer file has a tied parameter under the layer's number instead.
    missing = sorted(name for name in not_found if not name.startswith(side_files.TIED_PREFIX))
    if missing:
        raise IncompleteError(
            f"{models[0].label} names {format_names(missing)}, but no layer_*-model_states.pt "
            "holds them. Collect the layer files from every node."
        )


def _as_model(folder: Folder, first: ModelFile, weights: ZeroWeights) -> Model:
    """Wrap the joined weights in a Model, with its step, config files and warnings."""
    tensors = weights.tensors
    trained = None
    if weights.stage:
        trained = frozenset(tensors.keys() - weights.frozen - first.buffers)
    model = Model(
        tensors=tensors,
        label=folder.label,
        step=first.count("global_steps"),
        assets=collect_assets(folder, folder.parent),
        absent=dict.fromkeys(weights.absent),  # their shapes are unknown
        trained=trained,
        frozen=get_frozen_state(first, weights),
    )
    if weights.mismatched:
        model = model.with_assumptions(_make_step_mismatch_assumption(folder, weights))
    if weights.lacks_masters:
        return model.with_warnings(Warn.NO_MASTER_WEIGHTS(folder=folder.label))
    return model


def _get_producer(model: ModelFile) -> str:
    """Return "DeepSpeed", with the version that wrote a model file if that is recorded."""
    version = model.root.get("ds_version")
    if isinstance(version, str):
        return f"DeepSpeed {version[:_MAX_VERSION_LENGTH]}"
    return "DeepSpeed"


def _make_step_mismatch_assumption(folder: Folder, weights: ZeroWeights) -> Assumption:
    problem = (
        f"{folder.label}: the master weights don't round to those in the model file "
        f"({format_names(weights.mismatched, limit=3)}), so its files may come from different "
        "steps. Collect the files of one save."
    )
    purpose = "If they are of one save, and the optimizer's weights are the ones to take:"
    suggestion = suggest_setting(purpose, weights="master")
    return Assumption(problem, "weights", "master", [suggestion], IncompleteError)
