"""The index of a torch.distributed.checkpoint folder: what was saved, and where each chunk lies.

It is one pickle, .metadata. With use_collectives=False each rank instead writes a __RANK.metadata
that lists only its own chunks, and nothing records how many ranks there were.
"""

from __future__ import annotations

import math
import re
from functools import partial, reduce
from itertools import product
from operator import add
from typing import Any

from ckptconv import limits
from ckptconv.core import dtypes
from ckptconv.core.dtypes import DType
from ckptconv.core.stacking import select_row
from ckptconv.core.tensor import Deferred, Shape, Stored, Tensor, Unreadable
from ckptconv.core.tiles import Tile, assemble_tiles, covers_exactly
from ckptconv.errors import CkptconvError, IncompleteError, UnsupportedError, make_damaged_error
from ckptconv.formats.pickle import machine
from ckptconv.formats.records import Record, get_class_name, get_fields, get_nested
from ckptconv.formats.shapes import as_count, as_shape
from ckptconv.formats.sniff import HEAD_BYTES, require_real_content
from ckptconv.formats.torch.tensors import parse_dtype
from ckptconv.frameworks.fsdp import replicas
from ckptconv.frameworks.fsdp.dcp_chunks import DataFile, DcpChunk
from ckptconv.frameworks.fsdp.zipped_chunks import ZippedChunks
from ckptconv.readers import ranks
from ckptconv.storage.sources import MemorySource, Source
from ckptconv.storage.tree import File, Folder

INDEX_NAME = re.compile(r"(__[0-9]{1,6})?\.metadata")

_GLOBAL_INDEX = ".metadata"
_RANK_INDEX = re.compile(r"__(?P<rank>[0-9]{1,6})\.metadata")
_RANK_DATA = re.compile(r"__(?P<rank>[0-9]{1,6})_[0-9]+\.distcp")
# torch's classes for the index's entries.
_TENSOR_ENTRY = "TensorStorageMetadata"
_OBJECT_ENTRY = "BytesStorageMetadata"
# How much of a data file is looked at to tell it from a Git LFS pointer or an error page.
_DATA_HEAD_BYTES = 64


class FlatName(str):
    """A tensor's dotted name in the index: its placeholder during the search for models."""


class DcpIndex:
    """The combined contents of a folder's index files."""

    def __init__(self, folder: Folder) -> None:
        self._is_per_rank = _GLOBAL_INDEX not in folder.files
        files = _list_index_files(folder)
        self.label = folder.label if self._is_per_rank else files[0].label
        self._rank_count = len(files)
        self._listed_in: dict[Any, list[_IndexFile]] = {}  # by flat name
        for index in ranks.read_each(files, partial(_IndexFile, folder, ZippedChunks())):
            for name in index.entries:
                self._listed_in.setdefault(name, []).append(index)

    def count_unconfirmed_ranks(self) -> int | None:
        """Return the number of ranks found, if missing ranks could hold other tensors, or None.

        Several ranks that all list the same tensors are data-parallel, and their shapes are whole.
        """
        listed_by = {len(indexes) for indexes in self._listed_in.values()}
        is_data_parallel = listed_by == {self._rank_count} and self._rank_count > 1
        return self._rank_count if self._is_per_rank and not is_data_parallel else None

    def tree(self) -> dict[Any, Any]:
        """Rebuild the nested dict that was saved: a FlatName for a tensor, None for the rest."""
        root: dict[Any, Any] = {}
        for name, (index, *_) in self._listed_in.items():
            path = index.paths.get(name, (name,))
            parent = _make_parent(root, path)
            if not isinstance(name, str) or parent is None or path[-1] in parent:
                raise make_damaged_error(index.label, "a name in it is malformed")
            parent[path[-1]] = FlatName(name) if index.is_tensor(name) else None
        return root

    def tensor(self, flat_name: FlatName, name_in_model: str) -> Tensor:
        """Assemble a tensor from its chunks, without opening them yet."""
        name = str(flat_name)
        if special := self._get_empty_or_unreadable(name, name_in_model):
            return special
        return assemble_tiles(self._shape(name), self._list_covering_tiles(name, name_in_model))

    def _shape(self, name: str) -> Shape:
        return self._listed_in[name][0].shape(name)

    def _get_empty_or_unreadable(self, name: str, name_in_model: str) -> Tensor | None:
        """Return the tensor if it is empty or unreadable, and None otherwise."""
        indexes = self._listed_in[name]
        shape, dtype = indexes[0].shape(name), indexes[0].dtype(name)
        if dtype.name not in dtypes.BY_NAME:
            why = f"of the dtype {dtype}, which is not supported; save it in a plain dtype"
            size = math.prod(shape) * dtype.size
            return Unreadable(
                dtype, shape, label=self.label, name=name_in_model, why=why, stored_bytes=size
            )
        if any(index.shape(name) != shape or index.dtype(name) != dtype for index in indexes):
            return replicas.make_conflicting_tensor(
                dtype, shape, label=self.label, name=name_in_model
            )
        is_empty = 0 in shape and not any(index.tiles(name) for index in indexes)
        return Stored(dtype, shape, MemorySource(b"")) if is_empty else None

    def _list_covering_tiles(self, name: str, name_in_model: str) -> list[Tile]:
        shape = self._shape(name)
        saved = [tile for index in self._listed_in[name] for tile in index.tiles(name)]
        tiles = replicas.merge_replicas(saved, label=self.label, name=name_in_model)
        if not covers_exactly(shape, tiles):
            raise self._make_coverage_error(name, shape, tiles)
        return tiles

    def names(self) -> dict[str, bool]:
        """Return each flat name, and whether it names a tensor."""
        if not all(isinstance(name, str) for name in self._listed_in):
            raise make_damaged_error(self.label, "a name in it is malformed")
        return {name: index.is_tensor(name) for name, (index, *_) in self._listed_in.items()}

    def saved_object(self, name: str) -> Source:
        """Return the torch file that holds an entry which is not a tensor."""
        return self._listed_in[name][0].saved_object(name)

    def unstack_axes(self, name: str, axes: int) -> dict[Shape, Tensor]:
        """Split a tensor along its first `axes` axes. Each slice uses only its own chunks."""
        shape = self._shape(name)
        if not axes or len(shape) <= axes or self._get_empty_or_unreadable(name, name):
            return {(): self.tensor(FlatName(name), name)}
        limits.check(self.label, "tensors", math.prod(shape[:axes]), limits.TENSORS)
        by_position: dict[Shape, list[Tile]] = {}
        for tile in self._list_covering_tiles(name, name):
            for within in product(*map(range, tile.tensor.shape[:axes])):
                position = tuple(map(add, tile.origin, within))
                piece = reduce(select_row, within, tile.tensor)
                by_position.setdefault(position, []).append(Tile(tile.origin[axes:], piece))
        return {
            position: assemble_tiles(shape[axes:], by_position[position])
            for position in sorted(by_position)
        }

    def _make_coverage_error(self, name: str, shape: Shape, tiles: list[Tile]) -> CkptconvError:
        """Return the error for a tensor whose chunks leave a gap, or overlap."""
        has_too_few = sum(tile.tensor.numel for tile in tiles) < math.prod(shape)
        if self._is_per_rank and has_too_few:
            return IncompleteError(
                f"{self.label} lacks the files of its last ranks, which hold a part of {name}. "
                "Collect the files from every node, or wait until the save has finished."
            )
        return make_damaged_error(self.label, f"the chunks of {name} don't add up to it")


def _list_index_files(folder: Folder) -> list[File]:
    """Return the one index, or that of each rank in order."""
    by_rank = {int(match["rank"]): file for match, file in folder.matching(_RANK_INDEX)}
    if _GLOBAL_INDEX in folder.files:
        if by_rank:  # both kinds of save give their data files the same names
            raise ranks.make_mixed_saves_error(folder, [_GLOBAL_INDEX, by_rank[min(by_rank)].name])
        return [folder.files[_GLOBAL_INDEX]]
    if not by_rank:
        raise IncompleteError(
            f"{folder.label} lacks {_GLOBAL_INDEX}, which is written last and is hidden from "
            "`cp dir/*`. Copy it too, or wait until the save has finished."
        )
    ranks_with_data = [int(match["rank"]) for match, _ in folder.matching(_RANK_DATA)]
    count = max([*by_rank, *ranks_with_data]) + 1
    ranks.require_all(folder, by_rank, count=count, name_of="__{}.metadata".format)
    return [by_rank[rank] for rank in range(count)]


def _make_parent(root: dict[Any, Any], path: Any) -> dict[Any, Any] | None:
    """Return the dict for the last key of `path`, created as needed, or None if it is malformed."""
    if not (isinstance(path, tuple) and path and all(isinstance(key, str | int) for key in path)):
        return None
    node = root
    for key in path[:-1]:
        node = node.setdefault(key, {})
        if not isinstance(node, dict):
            return None
    return node


class _IndexFile:
    """One index file, of the whole save or of one rank."""

    def __init__(self, folder: Folder, zipped_chunks: ZippedChunks, file: File) -> None:
        self._folder = folder
        self._zipped_chunks = zipped_chunks
        self._file = file
        self.label = file.label
        require_real_content(self.label, file.read(0, HEAD_BYTES))
        root = get_fields(machine.load_index(file, limits.DCP_METADATA_BYTES))
        # All three are keyed by flat name.
        self.entries = get_fields(root.get("state_dict_metadata"))  # shape, dtype and chunks
        self.paths = get_fields(root.get("planner_data"))  # its keys in the saved dict
        self._locations = _group_locations_by_name(root.get("storage_data"))
        is_idle_rank = file.name != _GLOBAL_INDEX and root.get("state_dict_metadata") == {}
        if not is_idle_rank and not (self.entries and self._locations):
            raise make_damaged_error(self.label, "it lists no tensors")
        self._require_described_chunks()
        self._data_files: dict[str, DataFile] = {}

    def _require_described_chunks(self) -> None:
        """Raise if a stored chunk has no description.

        The index has no checksum, so a changed byte could otherwise hide a tensor.
        """
        for name, locations in self._locations.items():
            if len(locations) > _count_chunks(self.entries.get(name)):
                cause = f"it doesn't describe all that is stored of {name}"
                raise make_damaged_error(self.label, cause)

    def is_tensor(self, name: str) -> bool:
        return get_class_name(self.entries[name]) == _TENSOR_ENTRY

    def shape(self, name: str) -> Shape:
        """Return the shape of the whole tensor."""
        return as_shape(get_nested(self.entries[name], "size"), self.label)

    def dtype(self, name: str) -> DType:
        """Read a tensor's dtype, from properties that are pickled as a tuple or as a dict."""
        properties = get_nested(self.entries[name], "properties")
        state = properties.state if isinstance(properties, Record) else None
        return parse_dtype(get_nested(state, 0) or get_nested(state, "dtype"))

    def tiles(self, name: str) -> list[Tile]:
        """Return each chunk of a tensor that is stored and not empty, with its origin."""
        stored = self._locations.get(name, ())
        locations = {as_shape(origin, self.label): location for origin, location in stored}
        dtype = self.dtype(name)
        by_origin = {}
        for chunk in _list_chunks(self.entries[name]):
            origin = as_shape(get_nested(chunk, "offsets"), self.label)
            shape = as_shape(get_nested(chunk, "sizes"), self.label)
            if origin not in locations or 0 in shape:
                continue
            location = locations[origin]
            described = DcpChunk(name, dtype, origin, shape, *self._get_byte_range(location))
            by_origin[origin] = Tile(origin, self._make_lazy_chunk(described, location))
        return list(by_origin.values())

    def saved_object(self, name: str) -> Source:
        if not self._locations.get(name):
            raise make_damaged_error(self.label, f"it doesn't say where {name} is")
        _, location = self._locations[name][0]
        offset, length = self._get_byte_range(location)
        return self._get_data_file(location).file.window(offset, length)

    def _get_byte_range(self, location: Any) -> tuple[int, int]:
        """Return a location's offset and length in its file."""
        offset, length = get_nested(location, "offset"), get_nested(location, "length")
        return as_count(offset, self.label), as_count(length, self.label)

    def _make_lazy_chunk(self, chunk: DcpChunk, location: Any) -> Tensor:
        """Return a chunk as a lazy tensor. Raise if its file is missing or too short."""
        if get_nested(location, "transform_descriptors"):
            raise UnsupportedError(
                f"{self.label} describes compressed chunks. Save it again without extensions."
            )
        data = self._get_data_file(location)
        data.file.window(chunk.offset, chunk.length)  # raises if the file is truncated
        return Deferred(chunk.dtype, chunk.shape, partial(data.open, chunk))

    def _get_data_file(self, location: Any) -> DataFile:
        """Find the .distcp file that a location names, and check it on first use."""
        name = get_nested(location, "relative_path")
        if isinstance(name, str) and name in self._data_files:
            return self._data_files[name]
        file = self._folder.find_listed_file(self._file, name)
        if not file:
            raise IncompleteError(
                f"{self._folder.label} lacks {name}. Collect the files from every node."
            )
        require_real_content(file.label, file.read(0, _DATA_HEAD_BYTES))
        self._data_files[name] = DataFile(file, self._zipped_chunks)
        return self._data_files[name]


def _count_chunks(entry: Any) -> int:
    """Return how many chunks an entry describes. Anything but a tensor is saved as one."""
    if get_class_name(entry) == _OBJECT_ENTRY:
        return 1
    if get_class_name(entry) == _TENSOR_ENTRY:
        return len(_list_chunks(entry))
    return 0


def _list_chunks(entry: Any) -> list[Any]:
    chunks = get_nested(entry, "chunks")
    return chunks if isinstance(chunks, list) else []


def _group_locations_by_name(storage_data: Any) -> dict[str, list[tuple[Any, Any]]]:
    """List, for each flat name, its chunks as (origin in the tensor, location in a file)."""
    locations: dict[str, list[tuple[Any, Any]]] = {}
    for chunk, location in get_fields(storage_data).items():
        name = get_nested(chunk, "fqn")  # torch's "fully qualified name"
        if isinstance(name, str):
            origin = get_nested(chunk, "offset")
            locations.setdefault(name, []).append((origin, location))
    return locations
