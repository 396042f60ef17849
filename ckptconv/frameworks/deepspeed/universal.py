"""A universal checkpoint, in which ds_to_universal.py has already joined each parameter.

The tag folder keeps its model files, and gains zero/NAME/fp32.pt for each parameter.
"""

from __future__ import annotations

from collections.abc import Sequence

from ckptconv.core.tensor import Segment, Shape, Tensor
from ckptconv.errors import IncompleteError, format_names, make_damaged_error
from ckptconv.formats.document import Document
from ckptconv.formats.records import get_nested
from ckptconv.frameworks.deepspeed import files
from ckptconv.frameworks.deepspeed.assembly import ZeroWeights, assemble
from ckptconv.frameworks.deepspeed.frozen import rebuild_frozen_weights
from ckptconv.frameworks.deepspeed.tensor_parallel import make_unknown_split_error
from ckptconv.storage.tree import Folder


def read(tag: files.Tag) -> ZeroWeights:
    """Return the whole model's weights."""
    first = tag.models[0]
    trained = _read_master_weights(tag.folder, tag.models)
    frozen: dict[str, Tensor] = {}
    if first.is_stage_3:
        rank_count = first.count("dp_world_size") or 1
        frozen = rebuild_frozen_weights(tag.folder, first, tag.model_files[0], rank_count)
    weights = assemble(first, tag.side_tensors, trained, frozen, has_placeholders=first.is_stage_3)
    is_tensor_parallel = len(tag.models) > 1 and not first.is_pipeline
    if is_tensor_parallel and weights.frozen:  # these came from the first rank's slice alone
        raise make_unknown_split_error(first.label, format_names(sorted(weights.frozen), limit=2))
    return weights


def _read_master_weights(folder: Folder, models: Sequence[files.ModelFile]) -> dict[str, Tensor]:
    """Read the parameters in param_shapes. The other folders hold upcast 16-bit values."""
    is_model_parallel = len(models) > 1  # then a listed shape may be that of one rank's slice
    masters = {}
    for model in models:
        for group in model.groups:
            for name, shape in group.items():
                masters[name] = _read_master(folder, name, None if is_model_parallel else shape)
    return masters


def _read_master(folder: Folder, name: str, shape: Shape | None) -> Tensor:
    """Read one parameter from its own folder, and give it `shape` if that is known."""
    parameter_folder = folder.find_subfolder("zero", name)
    if not parameter_folder or "fp32.pt" not in parameter_folder.files:
        raise IncompleteError(
            f"{folder.label} lacks zero/{name}/fp32.pt. Run ds_to_universal.py again."
        )
    document = Document(parameter_folder.files["fp32.pt"])
    # Stages 1 and 2 give {"param": tensor} in full shape, and stage 3 a bare, flat tensor.
    tensor = document.tensor(get_nested(document.root, "param") or document.root, name)
    if shape is None or tensor.shape == shape:
        return tensor
    reshaped = Segment(tensor, 0, shape)
    if reshaped.numel != tensor.numel:
        raise make_damaged_error(document.label, f"it doesn't have the shape {list(shape)}")
    return reshaped
