"""One torch.save file for each rank, holding DTensors or ShardedTensors, as verl writes them."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ckptconv.core.model import Checkpoint, Model, single
from ckptconv.core.tensor import Shape, Stored, Tensor
from ckptconv.core.views import Tile, covers_exactly, tiled
from ckptconv.errors import UnsupportedError, damaged
from ckptconv.formats.document import Document
from ckptconv.formats.records import Record, class_name, dig, fields
from ckptconv.formats.shapes import as_counts, as_shape
from ckptconv.formats.torch_tensors import dtype_of
from ckptconv.hf.files import assets_in
from ckptconv.readers import ranks
from ckptconv.storage.sources import Memory
from ckptconv.storage.tree import File, Folder

RANK_FILE = re.compile(
    r"(?P<part>model|optim|extra_state)_world_size_(?P<world>[0-9]{1,6})_rank_(?P<rank>[0-9]{1,6})\.pt"
)


def find(place: File | Folder) -> Callable[[], Checkpoint] | None:
    if isinstance(place, File):
        return find(place.parent) if RANK_FILE.fullmatch(place.name) else None
    return partial(_read, place) if any(place.matching(RANK_FILE)) else None


@dataclass(frozen=True)
class _Shard:
    """One rank's part of a tensor: with its origin, or with its place in the device mesh."""

    label: str
    whole: Shape
    tiles: tuple[Tile, ...]
    coordinate: Shape = ()
    axes: tuple[int | None, ...] = ()  # the axis that each mesh dimension cuts; None replicates


def _read(folder: Folder) -> Checkpoint:
    matches = list(folder.matching(RANK_FILE))
    ranks.require_agreement(
        "world size", {file.label: int(match["world"]) for match, file in matches}
    )
    world = int(matches[0][0]["world"]) or 1
    files = {int(match["rank"]): file for match, file in matches if match["part"] == "model"}
    ranks.require_all(folder, files, world, lambda rank: f"model_world_size_{world}_rank_{rank}.pt")
    shards: dict[str, list[_Shard]] = {}
    for rank in range(world):
        document = ranks.open_rank(files[rank])
        state = {
            name: v
            for name, v in fields(document.root).items()
            if isinstance(name, str) and document.is_tensor(v)
        }
        if not state or (rank and state.keys() != shards.keys()):
            raise damaged(document.label, "it doesn't hold the same tensors as the other ranks")
        for name, value in state.items():
            shards.setdefault(name, []).append(_shard(document, name, value))
    tensors = {name: _joined(name, parts) for name, parts in shards.items()}
    step = re.fullmatch(r"global_step_([0-9]{1,18})", folder.parent.name)
    assets = assets_in(
        folder.folders.get("huggingface"), folder, folder.folders.get("lora_adapter")
    )
    return single(
        "fsdp-dtensor", Model(tensors, folder.label, int(step[1]) if step else None, assets)
    )


def _shard(document: Document, name: str, value: Record) -> _Shard:
    """Classes are matched by name, since their modules move between releases."""
    label, kind = document.label, class_name(dig(value.args, 1))
    if kind not in ("DTensor", "ShardedTensor"):
        tensor = document.tensor(value, name)
        return _Shard(label, tensor.shape, (Tile((0,) * len(tensor.shape), tensor),))
    whole, state = as_shape(dig(value.args, 2, 2), label), dig(value.args, 3)
    if kind == "ShardedTensor":
        local = dig(state, 0) if isinstance(dig(state, 0), list) else []
        tiles = [
            Tile(
                as_shape(dig(part, "metadata", "shard_offsets"), label),
                document.tensor(dig(part, "tensor"), name),
            )
            for part in local
        ]
        empty = Stored(dtype_of(dig(value.args, 2, 1), label), (0,) * len(whole), Memory(b""))
        return _Shard(label, whole, tuple(tiles) or (Tile(empty.shape, empty),))
    state = dig(state, 1) if isinstance(state, tuple) else state
    placements = dig(state, "_spec", "placements")
    coordinate = as_counts(dig(state, "_spec", "mesh", "_coordinate_on_dim"), label)
    if not isinstance(placements, list | tuple) or len(placements) != len(coordinate):
        raise damaged(label, f"the placements of {name} don't match its mesh")
    axes = tuple(_axis(placement, len(whole), name, label) for placement in placements)
    tile = Tile((), document.tensor(dig(state, "_local_tensor"), name))
    return _Shard(label, whole, (tile,), coordinate, axes)


def _axis(placement: Any, dimensions: int, name: str, label: str) -> int | None:
    kind, axis = class_name(placement), dig(placement, "dim")
    if kind == "Replicate":
        return None
    if kind == "Shard" and type(axis) is int and -dimensions <= axis < dimensions:
        return axis % dimensions
    raise UnsupportedError(
        f"{label}: {name} has the placement {kind or 'unknown'}, which is not supported. "
        "Save the model with torch.distributed.checkpoint instead."
    )


def _joined(name: str, shards: Sequence[_Shard]) -> Tensor:
    layouts = {s.label: (s.whole, s.axes, s.tiles[0].tensor.dtype.name) for s in shards}
    ranks.require_agreement(f"layout of {name}", layouts)
    whole = shards[0].whole
    tiles: dict[tuple[Shape, Shape], Tile] = {}
    mesh = [max(axis) + 1 for axis in zip(*(shard.coordinate for shard in shards), strict=True)]
    for shard in shards:
        for tile in [_placed(name, shard, mesh)] if shard.coordinate else shard.tiles:
            tiles.setdefault((tile.origin, tile.tensor.shape), tile)  # replicas give the same box
    if not covers_exactly(whole, list(tiles.values())):
        raise damaged(shards[-1].label, f"the ranks' shards of {name} don't add up to it")
    return tiled(whole, list(tiles.values()))


def _placed(name: str, shard: _Shard, mesh: Sequence[int]) -> Tile:
    """Each cut gives pieces of ceil(n / ranks), so the last ones are short or empty."""
    origin, size = [0] * len(shard.whole), list(shard.whole)
    for axis, position, count in zip(shard.axes, shard.coordinate, mesh, strict=True):
        if axis is not None:
            piece = -(-size[axis] // count)
            start = min(position * piece, size[axis])
            origin[axis], size[axis] = origin[axis] + start, min(piece, size[axis] - start)
    local = shard.tiles[0].tensor
    if local.shape != tuple(size) and (local.numel or 0 not in size):
        raise damaged(
            shard.label, f"its shard of {name} has the shape {list(local.shape)}, not {size}"
        )
    return Tile(
        tuple(origin), local if local.numel else Stored(local.dtype, tuple(size), Memory(b""))
    )
