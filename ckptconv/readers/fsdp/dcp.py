"""A folder that torch.distributed.checkpoint wrote.

Its .metadata is a pickled index that lists each tensor's chunks. Each chunk is a whole torch.save
zip, and a rank's chunks lie end to end in a .distcp file.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ckptconv import limits
from ckptconv.core.dtypes import DType
from ckptconv.core.left_out import TRAINING_STATE
from ckptconv.core.model import Checkpoint, Model
from ckptconv.core.tensor import Deferred, Shape, Stored, Tensor
from ckptconv.core.views import Tile, covers_exactly, tiled
from ckptconv.errors import IncompleteError, UnsupportedError, damaged
from ckptconv.formats import pickle_machine
from ckptconv.formats.document import Document
from ckptconv.formats.records import Record, class_name, dig, fields
from ckptconv.formats.shapes import as_count, as_shape
from ckptconv.formats.sniff import refuse_stand_in
from ckptconv.formats.torch_tensors import dtype_of
from ckptconv.hf.files import assets_in
from ckptconv.hf.trainer_state import trainer_step
from ckptconv.readers.reader import Reader
from ckptconv.readers.saved_tree import Flattened, SavedTree
from ckptconv.readers.state_dicts import as_model, find_models
from ckptconv.storage.sources import Memory, Source
from ckptconv.storage.tree import File, Folder

_INDEX = ".metadata"
_DATA_SUFFIX = ".distcp"
# Where a checkpoint of transformers' Trainer keeps such a folder.
_TRAINER_SUBFOLDERS = ("pytorch_model_fsdp_0", "pytorch_model_0")
# How much of a file is looked at to tell it from a Git LFS pointer or an error page.
_INDEX_HEAD_BYTES = 512
_DATA_HEAD_BYTES = 64


def find(place: File | Folder) -> Callable[[], Checkpoint] | None:
    """Return a way to open `place` if it is such a folder, a file of one, or a Trainer's save."""
    if isinstance(place, File):
        if place.name == _INDEX or place.name.endswith(_DATA_SUFFIX):
            return find(place.parent)
        return None
    if any(name.endswith(_DATA_SUFFIX) for name in place.files):
        return partial(_read, place)
    for name in _TRAINER_SUBFOLDERS:
        if name in place.folders:
            return partial(_read, place.folders[name])
    return None


# A rank's file goes unread only if it holds nothing but entries that are recorded as left out.
READER = Reader(
    by_name=find,
    spare_files={re.compile(r"((pytorch_model\w*|actor|critic)/)?[^/]*\.distcp"): TRAINING_STATE},
)


def _read(folder: Folder) -> Checkpoint:
    """Read the index, and find the models among everything that was saved."""
    if _INDEX not in folder.files:
        raise IncompleteError(
            f"{folder.label} lacks {_INDEX}, which is written last and is hidden from `cp dir/*`. "
            "Copy it too, or wait until the save has finished."
        )
    index = _Index(folder)
    tree = SavedTree(index.label, _is_flat_name, index.tensor)
    findings = find_models(tree, index.tree())
    if not findings.models:
        raise UnsupportedError(
            f"{folder.label} holds no model's weights; it may be an optimizer's state. "
            "Pass the folder that it is in."
        )
    models = {
        name: partial(_model, folder, tree, contents) for name, contents in findings.models.items()
    }
    checkpoint = Checkpoint("fsdp-dcp", models, producer="torch.distributed.checkpoint")
    return checkpoint.leaving_out(findings.left_out, folder.label)


def _model(folder: Folder, tree: SavedTree, contents: Flattened) -> Model:
    """Make a model of one part of the saved tree, with the step and config that lie around it."""
    is_in_trainer = folder.name in _TRAINER_SUBFOLDERS
    save_folder = folder.parent if is_in_trainer else folder
    return replace(
        as_model(tree, contents),
        label=folder.label,
        step=trainer_step(save_folder),
        assets=assets_in(folder, save_folder),
    )


def _is_flat_name(value: Any) -> bool:
    return isinstance(value, _FlatName)


class _FlatName(str):
    """A tensor's dotted name in the index. It stands in for the tensor while models are sought."""


class _Index:
    """The .metadata file: what was saved, and where each chunk of each tensor lies."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.file = folder.files[_INDEX]
        self.label = self.file.label
        refuse_stand_in(self.label, self.file.read(0, _INDEX_HEAD_BYTES))
        root = fields(pickle_machine.load_index(self.file, limits.DCP_METADATA_BYTES))
        # All three are keyed by flat name.
        self.entries = fields(root.get("state_dict_metadata"))  # shape, dtype and chunks
        self.paths = fields(root.get("planner_data"))  # the keys that led to it in the saved dict
        self.locations = _locations_by_name(root.get("storage_data"))
        if not self.entries or not self.locations:
            raise damaged(self.label, "it lists no tensors")
        self._checked_files: dict[str, File] = {}

    def tree(self) -> dict[Any, Any]:
        """Rebuild the nested dict that was saved: a _FlatName for a tensor, None for the rest."""
        root: dict[Any, Any] = {}
        for name, entry in self.entries.items():
            path = self.paths.get(name, (name,))
            if not isinstance(name, str) or not isinstance(path, tuple) or not path:
                raise damaged(self.label, "a name in it is malformed")
            *outer_keys, key = path
            parent = self._inner_dict(root, outer_keys)
            if isinstance(key, str | int):
                is_tensor = class_name(entry) == "TensorStorageMetadata"
                parent[key] = _FlatName(name) if is_tensor else None
        return root

    def _inner_dict(self, root: dict[Any, Any], keys: list[Any]) -> dict[Any, Any]:
        """Return the dict that `keys` lead to, making the dicts on the way as needed."""
        node = root
        for key in keys:
            if not isinstance(key, str | int):
                raise damaged(self.label, "a name in it is malformed")
            node = node.setdefault(key, {})
            if not isinstance(node, dict):
                raise damaged(self.label, "a name in it is malformed")
        return node

    def tensor(self, flat_name: _FlatName, name_in_model: str) -> Tensor:
        """Put a tensor together from its chunks, without opening them yet."""
        name = str(flat_name)
        entry = self.entries[name]
        shape = as_shape(dig(entry, "size"), self.label)
        dtype = self._dtype(entry)
        if 0 in shape:
            return Stored(dtype, shape, Memory(b""))
        tiles = self._tiles(name, dtype)
        if not covers_exactly(shape, tiles):
            raise damaged(self.label, f"the chunks of {name} don't add up to it")
        return tiled(shape, tiles)

    def _dtype(self, entry: Any) -> DType:
        """Read an entry's dtype, from properties that are pickled as a tuple or as a dict."""
        properties = dig(entry, "properties")
        state = properties.state if isinstance(properties, Record) else None
        return dtype_of(dig(state, 0) or dig(state, "dtype"), self.label)

    def _tiles(self, name: str, dtype: DType) -> list[Tile]:
        """Return each chunk of a tensor that is stored and not empty, with its origin."""
        locations = {
            as_shape(origin, self.label): location
            for origin, location in self.locations.get(name, ())
        }
        chunks = dig(self.entries[name], "chunks")
        if not isinstance(chunks, list):
            return []
        by_origin = {}
        for chunk in chunks:
            origin = as_shape(dig(chunk, "offsets"), self.label)
            shape = as_shape(dig(chunk, "sizes"), self.label)
            if origin in locations and 0 not in shape:
                opener = partial(_open_chunk, self._chunk_bytes(locations[origin]), dtype, shape)
                by_origin[origin] = Tile(origin, Deferred(dtype, shape, opener))
        return list(by_origin.values())

    def _chunk_bytes(self, location: Any) -> Source:
        """Return the stretch of a .distcp file that a chunk's location names."""
        if dig(location, "transform_descriptors"):
            raise UnsupportedError(
                f"{self.label} describes compressed chunks. Save it again without extensions."
            )
        file = self._data_file(dig(location, "relative_path"))
        offset = as_count(dig(location, "offset"), self.label)
        length = as_count(dig(location, "length"), self.label)
        return file.window(offset, length)

    def _data_file(self, name: Any) -> File:
        """Find a .distcp file that the index names, and check it on first use."""
        if isinstance(name, str) and name in self._checked_files:
            return self._checked_files[name]
        file = self.folder.named_by(self.file, name)
        if not file:
            raise IncompleteError(
                f"{self.folder.label} lacks {name}. Collect the files from every node."
            )
        refuse_stand_in(file.label, file.read(0, _DATA_HEAD_BYTES))
        self._checked_files[name] = file
        return file


def _locations_by_name(storage_data: Any) -> dict[str, list[tuple[Any, Any]]]:
    """List, for each flat name, its chunks as (origin in the tensor, location in a file)."""
    locations: dict[str, list[tuple[Any, Any]]] = {}
    for chunk, location in fields(storage_data).items():
        name = dig(chunk, "fqn")  # torch's "fully qualified name"
        if isinstance(name, str):
            origin = dig(chunk, "offset")
            locations.setdefault(name, []).append((origin, location))
    return locations


def _open_chunk(source: Source, dtype: DType, shape: Shape) -> Tensor:
    """Open a chunk's zip, and check that it has the dtype and shape that the index gave."""
    document = Document(source)
    tensor = document.tensor(document.root, "a chunk")
    if tensor.dtype != dtype or tensor.shape != shape:
        raise damaged(source.label, f"a chunk in it is not the one that {_INDEX} describes")
    return tensor
