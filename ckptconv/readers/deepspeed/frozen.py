"""The frozen parameters of ZeRO stage 3, of which each rank's model file holds a fragment."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from ckptconv.core.tensor import Tensor
from ckptconv.errors import damaged
from ckptconv.readers import ranks
from ckptconv.readers.deepspeed import files
from ckptconv.readers.deepspeed.files import ModelFile
from ckptconv.readers.deepspeed.partitions import LayoutError, from_stripes
from ckptconv.storage.tree import File, Folder


def frozen_weights(
    folder: Folder, first: ModelFile, model_files: Mapping[int, File], rank_count: int
) -> dict[str, Tensor]:
    """Rebuild each frozen parameter, in training precision.

    `model_files` is by data-parallel rank, and `first` is that of rank 0, already open.
    """
    if not first.frozen_shapes:
        return {}  # so the other ranks' model files aren't needed
    name_of = partial(files.name_for_dp_rank, model_files[0])
    ranks.require_all(folder, model_files, count=rank_count, name_of=name_of)
    fragments_by_rank = _read_fragments(first, model_files, rank_count)

    tensors: dict[str, Tensor] = {}
    for name, shape in first.frozen_shapes.items():
        pieces = [fragments[name] for fragments in fragments_by_rank]
        if any(piece.dtype != pieces[0].dtype for piece in pieces):
            raise damaged(folder.label, f"for the frozen {name}, the ranks' dtypes differ")
        try:
            tensors |= from_stripes({name: shape}, pieces)
        except LayoutError as error:
            raise damaged(folder.label, f"for the frozen {name}, {error}") from error
    return tensors


def _read_fragments(
    first: ModelFile, model_files: Mapping[int, File], rank_count: int
) -> list[dict[str, Tensor]]:
    """Return each rank's fragments, after checking that they have rank 0's names and step."""
    fragments_by_rank = []
    steps = {}
    for rank in range(rank_count):
        model = first if rank == 0 else ModelFile(model_files[rank])
        saved = model.root.get("frozen_param_fragments")
        fragments = dict(files.state_dict_in(model.document, saved).tensors)
        steps[model.label] = model.count("global_steps")
        if fragments.keys() != first.frozen_shapes.keys():
            raise damaged(
                model.label, "its frozen parameters are quantized, or are not those of rank 0"
            )
        fragments_by_rank.append(fragments)
    ranks.require_agreement("step", steps)
    return fragments_by_rank
