"""torch.distributed.checkpoint: a pickled index, and a torch.save zip for each chunk."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ckptconv import limits
from ckptconv.core.dtypes import DType
from ckptconv.core.model import Checkpoint, Model
from ckptconv.core.tensor import Deferred, Shape, Stored, Tensor
from ckptconv.core.views import Tile, covers_exactly, tiled
from ckptconv.errors import IncompleteError, UnsupportedError, damaged, listing
from ckptconv.formats import pickle_machine
from ckptconv.formats.document import Document
from ckptconv.formats.records import Record, class_name, dig, fields
from ckptconv.formats.shapes import as_count, as_shape
from ckptconv.formats.sniff import refuse_stand_in
from ckptconv.formats.torch_tensors import dtype_of
from ckptconv.hf.files import assets_in
from ckptconv.hf.trainer_state import trainer_step
from ckptconv.readers.state_dicts import Finder, Found
from ckptconv.storage.sources import Memory, Source
from ckptconv.storage.tree import File, Folder

_INDEX = ".metadata"
_INSIDE_A_TRAINER = ("pytorch_model_fsdp_0", "pytorch_model_0")


def find(place: File | Folder) -> Callable[[], Checkpoint] | None:
    if isinstance(place, File):
        return (
            find(place.parent) if place.name == _INDEX or place.name.endswith(".distcp") else None
        )
    if any(name.endswith(".distcp") for name in place.files):
        return partial(_read, place)
    inner = next((place.folders[name] for name in _INSIDE_A_TRAINER if name in place.folders), None)
    return partial(_read, inner) if inner else None


def _read(folder: Folder) -> Checkpoint:
    if _INDEX not in folder.files:
        raise IncompleteError(
            f"{folder.label} lacks {_INDEX}, which is written last and is hidden from `cp dir/*`. "
            "Copy it too, or wait until the save has finished."
        )
    index = _Index(folder)
    found = Finder(index.label, lambda entry: isinstance(entry, _Entry)).models(index.tree())
    if not found:
        raise UnsupportedError(
            f"{folder.label} holds no model's weights; it may be an optimizer's state. "
            "Pass the folder that it is in."
        )
    names = ["model"] if len(found) == 1 else list(found)
    models = {
        name: partial(index.model, entry) for name, entry in zip(names, found.values(), strict=True)
    }
    return Checkpoint("fsdp-dcp", models, "torch.distributed.checkpoint")


class _Entry(str):
    """A tensor's flattened name."""


class _Index:
    def __init__(self, folder: Folder) -> None:
        self.folder, self.file = folder, folder.files[_INDEX]
        self.label = self.file.label
        refuse_stand_in(self.label, self.file.read(0, 512))
        root = fields(pickle_machine.load_index(self.file, limits.DCP_METADATA_BYTES))
        self.entries, self.paths = (
            fields(root.get("state_dict_metadata")),
            fields(root.get("planner_data")),
        )
        self.places: dict[str, list[tuple[Any, Any]]] = {}
        for key, place in fields(root.get("storage_data")).items():
            if isinstance(name := dig(key, "fqn"), str):
                self.places.setdefault(name, []).append((dig(key, "offset"), place))
        if not self.entries or not self.places:
            raise damaged(self.label, "it lists no tensors")
        self._files: dict[str, File] = {}

    def tree(self) -> dict[Any, Any]:
        """The nested dict that was saved, with names in the tensors' places."""
        root: dict[Any, Any] = {}
        for name, entry in self.entries.items():
            path = self.paths.get(name, (name,))
            if not isinstance(name, str) or not isinstance(path, tuple) or not path:
                raise damaged(self.label, "a name in it is malformed")
            node = root
            for key in path[:-1]:
                node = node.setdefault(key, {}) if isinstance(key, str | int) else None  # type: ignore[assignment]
                if not isinstance(node, dict):
                    raise damaged(self.label, "a name in it is malformed")
            if isinstance(path[-1], str | int):
                node[path[-1]] = (
                    _Entry(name) if class_name(entry) == "TensorStorageMetadata" else None
                )
        return root

    def model(self, found: Found) -> Model:
        tensors = {name: self._tensor(str(entry)) for name, entry in found.arrays.items()}
        around = self.folder.parent if self.folder.name in _INSIDE_A_TRAINER else self.folder
        model = Model(
            tensors, self.folder.label, trainer_step(around), assets_in(self.folder, around)
        )
        if found.skipped:
            return model.warned(
                f"{self.label}: these entries are not tensors and are left out:"
                f" {listing(found.skipped)}."
            )
        return model

    def _tensor(self, name: str) -> Tensor:
        entry = self.entries[name]
        shape, properties = as_shape(dig(entry, "size"), self.label), dig(entry, "properties")
        state = properties.state if isinstance(properties, Record) else None
        dtype = dtype_of(dig(state, 0) or dig(state, "dtype"), self.label)
        if 0 in shape:
            return Stored(dtype, shape, Memory(b""))
        places = {
            as_shape(origin, self.label): place for origin, place in self.places.get(name, ())
        }
        chunks, tiles = dig(entry, "chunks"), {}
        for chunk in chunks if isinstance(chunks, list) else ():
            origin, size = (as_shape(dig(chunk, key), self.label) for key in ("offsets", "sizes"))
            if origin in places and 0 not in size:
                opener = partial(_open_chunk, self._window(places[origin]), dtype, size)
                tiles[origin] = Tile(origin, Deferred(dtype, size, opener))
        if not covers_exactly(shape, list(tiles.values())):
            raise damaged(self.label, f"the chunks of {name} don't add up to it")
        return tiled(shape, list(tiles.values()))

    def _window(self, place: Any) -> Source:
        if dig(place, "transform_descriptors"):
            raise UnsupportedError(
                f"{self.label} describes compressed chunks. Save it again without extensions."
            )
        name = dig(place, "relative_path")
        if not isinstance(name, str) or name not in self._files:
            if not (file := self.folder.named_by(self.file, name)):
                raise IncompleteError(
                    f"{self.folder.label} lacks {name}. Collect the files from every node."
                )
            refuse_stand_in(file.label, file.read(0, 64))
            self._files[name] = file
        return self._files[name].window(
            *(as_count(dig(place, k), self.label) for k in ("offset", "length"))
        )


def _open_chunk(window: Source, dtype: DType, shape: Shape) -> Tensor:
    document = Document(window)
    tensor = document.tensor(document.root, "a chunk")
    if (tensor.dtype, tensor.shape) != (dtype, shape):
        raise damaged(window.label, f"a chunk in it is not the one that {_INDEX} describes")
    return tensor
