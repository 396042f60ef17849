"""Frozen parameters: whether a save has them, and rebuilding them from stage 3's fragments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

from ckptconv.core.tensor import Shape, Tensor, Unreadable
from ckptconv.errors import make_damaged_error
from ckptconv.frameworks.deepspeed import files
from ckptconv.frameworks.deepspeed.assembly import ZeroWeights
from ckptconv.frameworks.deepspeed.files import ModelFile
from ckptconv.frameworks.deepspeed.partitions import LayoutError, from_stripes
from ckptconv.readers import ranks
from ckptconv.storage.tree import File, Folder

_CODES_WITHOUT_SCALES = (
    "a frozen parameter that was saved as int8 codes without their scales, which is what "
    "zero_quantized_nontrainable_weights leaves; only the model that training started from has it"
)


def get_frozen_state(
    model: ModelFile, weights: ZeroWeights
) -> Literal["saved", "omitted", "unknown"]:
    """Return what the save shows of whether DeepSpeed was told to exclude frozen parameters.

    Stages 2 and 3 list them, even if there are none, and write None in place of the list when
    told to leave them out. The lower stages always write None, so one that was left out leaves no
    trace. But DeepSpeed leaves out all or none, except that it misses a tied one's extra names.
    """
    if model.root.get("frozen_param_shapes") is not None:
        return "saved"
    if "frozen_param_shapes" in model.root:
        stage = weights.stage or model.setting("zero_optimization", "stage")
        if model.is_stage_3 or stage in (2, 3):
            return "omitted"
    holds_frozen = bool(weights.frozen - model.aliases.keys())
    return "saved" if holds_frozen else "unknown"


def rebuild_frozen_weights(
    folder: Folder, first: ModelFile, model_files: Mapping[int, File], rank_count: int
) -> dict[str, Tensor]:
    """Rebuild each frozen parameter of stage 3 whose values were saved, in training precision.

    `model_files` is by data-parallel rank, and `first` is that of rank 0, already open.
    """
    if not first.frozen_shapes:
        return {}  # so the other ranks' model files aren't needed
    name_of = files.make_dp_rank_namer(model_files)
    ranks.require_all(folder, model_files, count=rank_count, name_of=name_of)
    fragments_by_rank = _read_fragments(first, model_files, rank_count)

    tensors: dict[str, Tensor] = {}
    for name, shape in first.frozen_shapes.items():
        pieces = [fragments[name] for fragments in fragments_by_rank]
        if _were_on_nvme(pieces):
            continue  # its placeholder stays, and so it counts as absent
        if _is_quantized(pieces[0], placeholder=first.module.get(name)):
            tensors[name] = Unreadable(
                pieces[0].dtype, shape, label=folder.label, name=name, why=_CODES_WITHOUT_SCALES
            )
        else:
            tensors[name] = _join_fragments(folder, name, shape, pieces)
    return tensors


def _were_on_nvme(pieces: Sequence[Tensor]) -> bool:
    """Return whether offload_param swapped out a fragment, which leaves a dummy scalar."""
    return any(piece.shape == () for piece in pieces)


def _is_quantized(piece: Tensor, placeholder: Tensor | None) -> bool:
    """Return whether a fragment has ZeRO++'s int8 codes.

    A true int8 parameter differs in that its placeholder is int8 too.
    """
    is_int8_parameter = placeholder is not None and placeholder.dtype.name == "int8"
    return piece.dtype.name == "int8" and not is_int8_parameter


def _join_fragments(folder: Folder, name: str, shape: Shape, pieces: Sequence[Tensor]) -> Tensor:
    """Join the ranks' fragments of one parameter."""
    if any(piece.dtype != pieces[0].dtype for piece in pieces):
        raise make_damaged_error(folder.label, f"for the frozen {name}, the ranks' dtypes differ")
    try:
        return from_stripes({name: shape}, pieces)[name]
    except LayoutError as error:
        raise make_damaged_error(folder.label, f"for the frozen {name}, {error}") from error


def _read_fragments(
    first: ModelFile, model_files: Mapping[int, File], rank_count: int
) -> list[dict[str, Tensor]]:
    """Return each rank's fragments, after checking that they have rank 0's names and step."""
    fragments_by_rank = []
    steps = {}
    for rank in range(rank_count):
        model = first if rank == 0 else ModelFile(model_files[rank])
        saved = model.root.get("frozen_param_fragments")
        fragments = dict(files.parse_state_dict(model.document, saved).tensors)
        steps[model.label] = model.count("global_steps")
        if fragments.keys() != first.frozen_shapes.keys():
            cause = "its frozen parameters are not those that rank 0 lists"
            raise make_damaged_error(model.label, cause)
        fragments_by_rank.append(fragments)
    ranks.require_agreement("step", steps)
    return fragments_by_rank
