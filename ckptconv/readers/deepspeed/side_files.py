"""Weights that lie outside the model file: a mixture's experts, and a pipeline's layers."""

from __future__ import annotations

from collections.abc import Mapping

from ckptconv import limits
from ckptconv.core.tensor import Tensor
from ckptconv.errors import IncompleteError, listing
from ckptconv.formats.shapes import as_count
from ckptconv.readers import ranks
from ckptconv.readers.deepspeed import files
from ckptconv.readers.deepspeed.masters import rounds_to
from ckptconv.readers.deepspeed.tensor_parallel import unrecorded
from ckptconv.storage.tree import File, Folder


def _state_dict(file: File) -> dict[str, Tensor]:
    document = ranks.open_rank(file)
    return files.tensors_in(document, document.root)


def experts(folder: Folder, model: files.ModelFile) -> dict[str, Tensor]:
    found = list(folder.matching(files.EXPERT))
    counts = model.root.get("num_experts")
    # Before 0.6 a file held one expert of every layer, and the count was a single number.
    if isinstance(counts, list) and all(match["layer"] for match, _ in found):
        limits.check(
            model.label, "experts", sum(as_count(n, model.label) for n in counts), limits.TENSORS
        )
        wanted = (
            f"layer_{i}_expert_{e}_mp_rank_00_model_states.pt"
            for i, n in enumerate(counts)
            for e in range(n)
        )
        if missing := [name for name in wanted if name not in folder.files]:
            raise IncompleteError(
                f"{folder.label} lacks {listing(missing)}. Collect the files from every node."
            )
    return {name: tensor for _, file in found for name, tensor in _state_dict(file).items()}


def pipeline_layers(folder: Folder) -> dict[str, Tensor]:
    found = list(folder.matching(files.LAYER))
    if any(int(match["slice"] or 0) for match, _ in found):
        raise unrecorded(folder.label, "each pipeline layer")
    if not found and "zero" not in folder.folders:
        raise IncompleteError(
            f"{folder.label} is a pipeline's checkpoint without its layer_*-model_states.pt files. "
            "Collect them from every node."
        )
    return {
        f"{int(match['layer'])}.{name}": tensor
        for match, file in found
        for name, tensor in _state_dict(file).items()
    }


def with_tied_layers(
    tensors: Mapping[str, Tensor], layers: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The optimizer calls a tied layer tied_modules.KEY, and only its values tell which."""
    tied = [
        (name.split(".", 2)[-1], t)
        for name, t in tensors.items()
        if name.startswith("tied_modules.")
    ]
    result = dict(tensors)
    for name, copy in layers.items():
        if tensors[name] is copy:
            owners = (t for own, t in tied if own == name.partition(".")[2] and rounds_to(t, copy))
            result[name] = next(owners, copy)
    return result
