"""A pickle, torch or msgpack file as one tree of plain values, records and lazy tensors."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator
from typing import Any

from ckptconv import limits
from ckptconv.core.tensor import Tensor, Unreadable
from ckptconv.errors import DamagedError, UnsupportedError, make_damaged_error
from ckptconv.formats import msgpack_file, numpy_arrays
from ckptconv.formats.pickle import machine
from ckptconv.formats.records import (
    Global,
    LongText,
    Record,
    get_class_name,
    get_fields,
    get_nested,
    get_qualified_name,
)
from ckptconv.formats.sniff import detect_kind
from ckptconv.formats.text import read_json
from ckptconv.formats.torch import tensors
from ckptconv.formats.torch.storages import Storages
from ckptconv.formats.torch.tensors import TorchStorage
from ckptconv.formats.zip_archive import read_members
from ckptconv.storage.checksums import ChecksummedSource, verify
from ckptconv.storage.sources import Source

_MAX_PLAIN_VALUES = 20_000  # in one setting, since shared references can make it endless
_MAX_PLAIN_LIST_LENGTH = 100


class Document:
    """An opened file. `root` is the saved object, whose arrays stay records until asked for."""

    def __init__(self, source: Source, json_too: bool = False) -> None:
        """Open a file. With `json_too`, one in none of the binary formats is read as JSON."""
        self.label = source.label
        self.archive_name = ""  # torch names a zip's inner folder after the file it first wrote
        self.members: dict[str, Source] = {}  # by their path in that folder, except storages
        self.storages = Storages(self.label, _open_embedded_storage)
        self._arrays: dict[Record, Tensor] = {}  # so that one array under two names stays tied
        self._maker = tensors.TensorMaker(self.label, self.storages.find)
        self.kind = detect_kind(source)
        self.root: Any
        if self.kind == "zip":
            self._open_zip(source)
        elif self.kind == "torch-legacy":
            self._open_legacy(source)
        elif self.kind == "pickle":
            self.root = machine.load(source)
        elif self.kind == "msgpack":
            self.root = msgpack_file.load(source)
        elif json_too:
            self.root = read_json(source)
        else:
            cause = "it should be a torch file, a pickle or msgpack, and is not"
            raise make_damaged_error(self.label, cause)

    def _open_zip(self, source: Source) -> None:
        """Open torch's zip: one folder with the object in data.pkl, and storages in data/KEY."""
        members = read_members(source)
        pickles = [name for name in members if _strip_top_folder(name) == "data.pkl"]
        if not pickles:
            raise UnsupportedError(
                f"{self.label} is a zip, but not one that torch.save wrote. Unpack it first."
            )
        pickle_name = pickles[0]
        self.archive_name = pickle_name.partition("/")[0]
        for name, member in members.items():
            path = _strip_top_folder(name)
            if path.startswith("data/"):
                self.storages.by_key[path.removeprefix("data/")] = member
            else:
                self.members[path] = member
        if byte_order := self.members.get("byteorder"):
            verify(byte_order)
            self._require_little_endian(byte_order.read(0, 8) == b"little")
        pickle = members[pickle_name]
        del members  # to make room for the pickle's records
        verify(pickle)
        self.root = machine.load(pickle)
        # Where torch was told to write no checksums, the pickle has none either.
        if isinstance(pickle, ChecksummedSource) and self.storages.were_skipped():
            raise DamagedError(
                f"{self.label} holds only zeros, since it was saved under "
                "torch.serialization.skip_data(). Save it again without that."
            )

    def _open_legacy(self, source: Source) -> None:
        """Open what torch wrote before it used zips: five pickles, and then the storages.

        magic | version | system | object | keys | count, elements | count, elements | ...
        """
        magic = machine.load_at(source, 0)
        version = machine.load_at(source, magic.end)
        system = machine.load_at(source, version.end)
        self._require_little_endian(get_nested(system.value, "little_endian") is not False)
        saved = machine.load_at(source, system.end)
        keys = machine.load_at(source, saved.end)
        self.root = saved.value
        self.storages.add_legacy(source, keys.end, keys.value, saved.persistent_ids)

    def _require_little_endian(self, is_little: bool) -> None:
        if not is_little:
            raise UnsupportedError(
                f"{self.label} was saved on a big-endian machine. Load and save it with torch"
                " first."
            )

    @staticmethod
    def is_tensor(value: Any) -> bool:
        """Return whether a value is the record of a torch tensor or of a numeric NumPy array."""
        if type(value) is not Record:
            return False
        return tensors.is_tensor(value) or numpy_arrays.is_array(value)

    def tensor(self, value: Any, name: str = "a tensor") -> Tensor:
        """Return the lazy tensor for a torch tensor's or a NumPy array's record, called `name`.

        One in a form that we cannot read, such as a sparse one, comes back as `Unreadable`.
        """
        if isinstance(value, Record):
            if tensors.is_tensor(value):
                return self._maker.make(value, name)
            if numpy_arrays.is_array(value):
                if value not in self._arrays:
                    self._arrays[value] = numpy_arrays.make_array_tensor(value, self.label, name)
                return self._arrays[value]
        raise make_damaged_error(self.label, f"{name} is missing, or is not a tensor")

    def array(self, value: Any) -> Any:
        """Load a small array, such as a bound or a mean, from whichever form it is in."""
        import numpy as np

        from ckptconv.core.arrays import to_numpy

        if isinstance(value, str | LongText):
            return numpy_arrays.array_from_text(value, self.label)
        if type(value) in (int, float, bool):
            return np.asarray(value)
        if isinstance(value, list | tuple) and all(self.number(item) is not None for item in value):
            return np.asarray([self.number(item) for item in value])
        tensor = self.tensor(value, "an array")
        limits.check(self.label, "bytes in one setting", tensor.nbytes, limits.PICKLE_BYTES)
        return to_numpy(tensor)

    def number(self, value: Any) -> Any:
        """Return a Python number for a number or a one-element array; None for anything else."""
        if type(value) is int:
            return value if value.bit_length() <= 64 else None
        if type(value) in (float, bool):
            return value
        if not self.is_tensor(value):
            return None
        tensor = self.tensor(value)
        if isinstance(tensor, Unreadable) or tensor.numel != 1 or tensor.dtype.struct is None:
            return None
        return struct.unpack(tensor.dtype.struct, tensor.load())[0]

    def plain(self, value: Any, depth: int = 4) -> Any:
        """Convert a setting to JSON types, down to `depth` levels of containers.

        A class becomes its name. An object, or a container that is too large, becomes "<Name>".
        """
        return self._plain(value, depth, visits=itertools.count(1))

    def _plain(self, value: Any, depth: int, visits: Iterator[int]) -> Any:
        has_room = next(visits) < _MAX_PLAIN_VALUES
        if value is None or isinstance(value, str):
            return value
        number = self.number(value)
        if number is not None:
            return number
        if isinstance(value, Global):
            return get_qualified_name(value)
        if depth and has_room:
            if _is_mapping(value):
                return {
                    key: self._plain(item, depth - 1, visits)
                    for key, item in get_fields(value).items()
                    if isinstance(key, str)
                }
            if isinstance(value, list | tuple) and len(value) <= _MAX_PLAIN_LIST_LENGTH:
                return [self._plain(item, depth - 1, visits) for item in value]
        return f"<{get_class_name(value) or 'object'}>"


def _strip_top_folder(path: str) -> str:
    return path.partition("/")[2]


def _open_embedded_storage(file: Source) -> TorchStorage:
    inner = Document(file)
    return inner.storages.find_by_id(inner.root)


def _is_mapping(value: Any) -> bool:
    """Return whether a value is a dict, or the record of a dict's subclass that has entries."""
    return isinstance(value, dict) or (isinstance(value, Record) and bool(value.entries))
