"""One torch.save file for each rank, holding DTensors or ShardedTensors, as verl writes them.

A ShardedTensor says where each of its pieces lies in the whole. A DTensor gives only its rank's
coordinate in a mesh of devices, and which axis of the tensor each dimension of the mesh shards.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ckptconv.core.left_out import LeftOut
from ckptconv.core.model import Checkpoint, Model, Opener, make_single_model_checkpoint
from ckptconv.core.tensor import Shape, Stored, Tensor
from ckptconv.core.tiles import Tile, covers_exactly
from ckptconv.errors import UnsupportedError, format_names, make_damaged_error
from ckptconv.formats.document import Document
from ckptconv.formats.records import Record, get_class_name, get_fields, get_nested
from ckptconv.formats.shapes import as_counts, as_shape
from ckptconv.formats.torch.tensors import parse_dtype
from ckptconv.frameworks.fsdp import replicas
from ckptconv.hf.files import collect_assets
from ckptconv.readers import ranks
from ckptconv.readers.state_dicts import make_tree
from ckptconv.storage.sources import MemorySource
from ckptconv.storage.tree import File, Folder

RANK_FILE = re.compile(
    r"(?P<part>model|optim|extra_state)_world_size_(?P<world>[0-9]{1,6})_rank_(?P<rank>[0-9]{1,6})\.pt"
)
_STEP_FOLDER = re.compile(r"global_step_(?P<step>[0-9]{1,18})")

# torch pickles a subclass of Tensor as a call, and these are paths into its arguments:
#     _rebuild_from_type_v2(function, subclass, (subclass, dtype, shape, ...), state)
_SUBCLASS = (1,)
_DTYPE = (2, 1)
_WHOLE_SHAPE = (2, 2)
_STATE = (3,)


def find(location: File | Folder) -> Opener | None:
    """Return an opener if `location` is a rank's file, or a folder that holds one."""
    if isinstance(location, File):
        return find(location.parent) if RANK_FILE.fullmatch(location.name) else None
    return partial(_read, location) if any(location.matching(RANK_FILE)) else None


@dataclass(frozen=True)
class _Shard:
    """One rank's part of a tensor.

    A DTensor's shard has a `coordinate` and one tile, whose origin is yet to be worked out.
    The tiles of any other shard have their origins already.
    """

    label: str  # of the rank's file
    whole_shape: Shape
    tiles: tuple[Tile, ...]
    coordinate: Shape = ()  # the rank's position along each dimension of the mesh
    shard_axes: tuple[int | None, ...] = ()  # per mesh dimension; None means replicated


def _read(folder: Folder) -> Checkpoint:
    """Join the ranks' shards of each tensor into one model."""
    shards, left_out = _read_ranks(_list_model_files(folder))
    tensors = {name: _join_shards(folder, name, parts) for name, parts in shards.items()}
    step_folder = _STEP_FOLDER.fullmatch(folder.parent.name)
    step = int(step_folder["step"]) if step_folder else None
    inner = folder.folders
    assets = collect_assets(inner.get("huggingface"), folder, inner.get("lora_adapter"))
    model = Model(tensors=tensors, label=folder.label, step=step, assets=assets)
    return make_single_model_checkpoint("fsdp-dtensor", model.with_left_out(left_out))


def _list_model_files(folder: Folder) -> list[File]:
    """Return the model file of each rank in order, after checking that all are there."""
    found = list(folder.matching(RANK_FILE))
    world_sizes = {file.label: int(match["world"]) for match, file in found}
    ranks.require_agreement("world size", world_sizes)
    world_size = max(world_sizes.values()) or 1
    by_rank = {int(match["rank"]): file for match, file in found if match["part"] == "model"}
    template = f"model_world_size_{world_size}_rank_{{}}.pt"
    ranks.require_all(folder, by_rank, count=world_size, name_of=template.format)
    return [by_rank[rank] for rank in range(world_size)]


def _read_ranks(model_files: Sequence[File]) -> tuple[dict[str, list[_Shard]], list[LeftOut]]:
    """Return every tensor's shards in rank order, and the entries that are not tensors.

    A name need not be on every rank: a pipeline's stages, and named experts, are only on some.
    """
    shards: dict[str, list[_Shard]] = {}
    left_out: dict[LeftOut, None] = {}  # each once, though every rank has it
    for file in model_files:
        document = ranks.open_rank(file)
        contents = make_tree(document).flatten(get_fields(document.root))
        left_out |= dict.fromkeys(contents.left_out)
        if not contents.arrays:
            raise make_damaged_error(document.label, "it holds no tensors")
        for name, value in contents.arrays.items():
            tensor_shards = shards.setdefault(name, [])
            if not _is_outside_mesh(value):
                tensor_shards.append(_read_shard(document, name, value))
    if unsaved := [name for name, tensor_shards in shards.items() if not tensor_shards]:
        cause = f"no rank holds {format_names(unsaved)}"
        raise make_damaged_error(model_files[0].parent.label, cause)
    return shards, list(left_out)


def _is_outside_mesh(value: Record) -> bool:
    """Return whether a DTensor lives only on other ranks. Here it has no coordinate or values."""
    mesh = get_fields(get_nested(_get_dtensor_state(value), "_spec", "mesh"))
    return mesh.get("_coordinate_on_dim", ()) is None


def _get_dtensor_state(value: Record) -> Any:
    """Return the attributes of a pickled DTensor."""
    state = get_nested(value.args, *_STATE)
    if isinstance(state, tuple):  # (__dict__, slots), and the slots are wanted
        return get_nested(state, 1)
    return state


def _read_shard(document: Document, name: str, value: Record) -> _Shard:
    """Read one value of a rank's state dict. A plain tensor is a shard that covers the whole."""
    # Classes are matched by name, since their modules move between releases.
    subclass = get_class_name(get_nested(value.args, *_SUBCLASS))
    if subclass == "DTensor":
        return _read_dtensor(document, name, value)
    if subclass == "ShardedTensor":
        return _read_sharded_tensor(document, name, value)
    tensor = document.tensor(value, name)
    origin = (0,) * len(tensor.shape)
    return _Shard(document.label, whole_shape=tensor.shape, tiles=(Tile(origin, tensor),))


def _read_sharded_tensor(document: Document, name: str, value: Record) -> _Shard:
    """Read a ShardedTensor, whose state starts with a list of the pieces that this rank has."""
    label = document.label
    whole_shape = as_shape(get_nested(value.args, *_WHOLE_SHAPE), label)
    pieces = get_nested(value.args, *_STATE, 0)
    tiles = []
    if isinstance(pieces, list):
        for piece in pieces:
            origin = as_shape(get_nested(piece, "metadata", "shard_offsets"), label)
            tiles.append(Tile(origin, document.tensor(get_nested(piece, "tensor"), name)))
    dtype = parse_dtype(get_nested(value.args, *_DTYPE))
    if not tiles:  # an empty tile still carries the dtype
        zeros = (0,) * len(whole_shape)
        tiles.append(Tile(zeros, Stored(dtype, zeros, MemorySource(b""))))
    return _Shard(label, whole_shape=whole_shape, tiles=tuple(tiles))


def _read_dtensor(document: Document, name: str, value: Record) -> _Shard:
    """Read a DTensor, whose state has this rank's piece and its coordinate in the mesh."""
    label = document.label
    whole_shape = as_shape(get_nested(value.args, *_WHOLE_SHAPE), label)
    state = _get_dtensor_state(value)
    placements = get_nested(state, "_spec", "placements")
    coordinate = as_counts(get_nested(state, "_spec", "mesh", "_coordinate_on_dim"), label)
    if not isinstance(placements, list | tuple) or len(placements) != len(coordinate):
        raise make_damaged_error(label, f"the placements of {name} don't match its mesh")
    axis_count = len(whole_shape)
    axes = tuple(_get_shard_axis(placement, axis_count, name, label) for placement in placements)
    piece = document.tensor(get_nested(state, "_local_tensor"), name)
    tiles = (Tile((), piece),)
    return _Shard(label, whole_shape, tiles, coordinate, shard_axes=axes)


def _get_shard_axis(placement: Any, axis_count: int, name: str, label: str) -> int | None:
    """Return the axis that a DTensor's placement shards, or None if it replicates the tensor."""
    kind = get_class_name(placement)
    if kind == "Replicate":
        return None
    axis = get_nested(placement, "dim")
    if kind == "Shard" and type(axis) is int and -axis_count <= axis < axis_count:
        return axis % axis_count  # a negative axis counts from the end
    raise UnsupportedError(
        f"{label}: {name} has the placement {kind or 'unknown'}, which is not supported. "
        "Save the model with torch.distributed.checkpoint instead."
    )


def _join_shards(folder: Folder, name: str, shards: Sequence[_Shard]) -> Tensor:
    """Join the shards of one tensor, after checking that they agree and cover it exactly."""
    whole_shape = shards[0].whole_shape
    dtype = shards[0].tiles[0].tensor.dtype
    unreadable = replicas.make_conflicting_tensor(dtype, whole_shape, label=folder.label, name=name)
    is_on_one_mesh = _are_on_one_mesh(shards)
    if not is_on_one_mesh and any(shard.whole_shape != whole_shape for shard in shards):
        return unreadable
    layouts = {
        shard.label: (shard.whole_shape, shard.shard_axes, shard.tiles[0].tensor.dtype.name)
        for shard in shards
    }
    ranks.require_agreement(f"layout of {name}", layouts)

    tiles = replicas.merge_replicas(
        _list_tiles(name, shards), label=folder.label, name=name, are_replicas=is_on_one_mesh
    )
    if not covers_exactly(whole_shape, tiles):
        cause = f"the ranks' shards of {name} don't add up to it"
        raise make_damaged_error(shards[-1].label, cause)
    for tile in tiles:
        if isinstance(tile.tensor, replicas.Replicated) and tile.tensor.has_differing_sample():
            return unreadable
    return replicas.join_tiles(whole_shape, tiles)


def _are_on_one_mesh(shards: Sequence[_Shard]) -> bool:
    """Return whether the shards form one DTensor, whose placements then identify the replicas.

    Where two ranks have the same coordinate, each is on a sub-mesh of its own.
    """
    coordinates = {shard.coordinate for shard in shards}
    return len(coordinates) == len(shards) and () not in coordinates


def _list_tiles(name: str, shards: Sequence[_Shard]) -> list[Tile]:
    """Return every rank's pieces of a tensor, each with its origin in the whole."""
    # The ranks along each dimension of the mesh are counted by their coordinates.
    coordinates = [shard.coordinate for shard in shards]
    mesh_shape = [max(positions) + 1 for positions in zip(*coordinates, strict=True)]
    tiles: list[Tile] = []
    for shard in shards:
        if shard.coordinate:
            tiles.append(_locate_shard(name, shard, mesh_shape))
        else:
            tiles += shard.tiles
    return tiles


def _locate_shard(name: str, shard: _Shard, mesh_shape: Sequence[int]) -> Tile:
    """Compute a DTensor piece's origin, by applying each mesh dimension's split in turn.

    A split gives pieces of ceil(size / ranks), so the last ones are short or empty: 5 rows on 4
    ranks become 2, 2, 1 and 0.
    """
    origin = [0] * len(shard.whole_shape)
    shape = list(shard.whole_shape)
    splits = zip(shard.shard_axes, shard.coordinate, mesh_shape, strict=True)
    for axis, position, rank_count in splits:
        if axis is None:
            continue
        full_length = (shape[axis] + rank_count - 1) // rank_count  # rounded up
        start = min(position * full_length, shape[axis])
        origin[axis] += start
        shape[axis] = min(full_length, shape[axis] - start)

    piece = shard.tiles[0].tensor
    if piece.numel == 0 and 0 in shape:  # an empty piece may be saved in any empty shape
        return Tile(tuple(origin), Stored(piece.dtype, tuple(shape), MemorySource(b"")))
    if piece.shape != tuple(shape):
        cause = f"its shard of {name} has the shape {list(piece.shape)}, not {shape}"
        raise make_damaged_error(shard.label, cause)
    return Tile(tuple(origin), piece)
