"""A pickle, torch or msgpack file as one tree of plain values, records and lazy tensors."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any

from ckptconv import limits
from ckptconv.core.tensor import Tensor
from ckptconv.errors import UnsupportedError, damaged
from ckptconv.formats import msgpack_file, numpy_arrays, pickle_machine, torch_tensors
from ckptconv.formats.records import (
    PERSISTENT,
    Global,
    LongText,
    Record,
    class_name,
    dig,
    fields,
    qualified_name,
)
from ckptconv.formats.shapes import as_count
from ckptconv.formats.sniff import kind_of
from ckptconv.formats.text import read_json
from ckptconv.formats.zip_archive import read_members
from ckptconv.storage.checksums import verify
from ckptconv.storage.sources import Source

_STRUCT_CODES = {"f8": "d", "f4": "f", "f2": "e", "i8": "q", "i4": "i", "i2": "h", "i1": "b",
                 "u8": "Q", "u4": "I", "u2": "H", "u1": "B", "b1": "?"}  # fmt: skip


class Document:
    """`root` is the saved object. Arrays in it stay records until `tensor` is asked for them."""

    def __init__(self, source: Source, json_too: bool = False) -> None:
        self.label = source.label
        self.archive_name = ""  # torch names a zip's inner folder after the file it first wrote
        self.members: dict[str, Source] = {}
        self._storages: dict[str, Source] = {}
        self._nested: dict[Record, tuple[Any, Source]] = {}
        self._arrays: dict[Record, Tensor] = {}
        self._maker = torch_tensors.TensorMaker(self.label, self._storage)
        self.kind = kind_of(source)
        self.root: Any
        if self.kind == "zip":
            self._open_zip(read_members(source))
        elif self.kind == "torch-legacy":
            self._open_legacy(source)
        elif self.kind == "pickle":
            self.root = pickle_machine.load(source)
        elif self.kind == "msgpack":
            self.root = msgpack_file.load(source)
        elif json_too:
            self.root = read_json(source)
        else:
            raise damaged(self.label, "it should be a torch file, a pickle or msgpack, and is not")

    def _open_zip(self, members: Mapping[str, Source]) -> None:
        name = next((n for n in members if n.partition("/")[2] == "data.pkl"), None)
        if name is None:
            raise UnsupportedError(
                f"{self.label} is a zip, but not one that torch.save wrote. Unpack it first."
            )
        self.archive_name = name.partition("/")[0]
        self.members = {name.partition("/")[2]: member for name, member in members.items()}
        self._storages = {n[5:]: m for n, m in self.members.items() if n.startswith("data/")}
        if order := self.members.get("byteorder"):
            verify(order)
            self._require_little_endian(order.read(0, 8) == b"little")
        verify(members[name])
        self.root = pickle_machine.load(members[name])

    def _open_legacy(self, source: Source) -> None:
        """Five pickles (magic, version, system, object, keys), and then the storages."""
        position = 0
        for _ in range(3):
            system, position, _ = pickle_machine.load_at(source, position)
        self._require_little_endian(dig(system, "little_endian") is not False)
        self.root, position, references = pickle_machine.load_at(source, position)
        keys, position, _ = pickle_machine.load_at(source, position)
        classes = {dig(r, 2): dig(r, 1) for r in references if isinstance(dig(r, 2), str)}
        if not isinstance(keys, list) or not all(isinstance(k, str) and k in classes for k in keys):
            raise damaged(self.label, "its list of storages doesn't match its tensors")
        for key in keys:
            count = int.from_bytes(source.window(position, 8).read(), "little")
            size = count * torch_tensors.dtype_of(classes[key], self.label).size
            self._storages[key] = source.window(position + 8, size)
            position += 8 + size

    def _require_little_endian(self, is_little: bool) -> None:
        if not is_little:
            raise UnsupportedError(
                f"{self.label} was saved on a big-endian machine. Load and save it with torch"
                " first."
            )

    def _storage(self, reference: Any) -> tuple[Any, Source]:
        if class_name(reference) == "_load_from_bytes" and isinstance(reference, Record):
            # A tensor in a plain pickle carries its storage as a whole legacy file.
            if reference not in self._nested:
                inner = Document(numpy_arrays.as_source(dig(reference.args, 0), self.label))
                self._nested[reference] = inner._stored(inner.root)
            return self._nested[reference]
        return self._stored(reference)

    def _stored(self, reference: Any) -> tuple[Any, Source]:
        is_reference = isinstance(reference, Record) and reference.callee is PERSISTENT
        parts = reference.args[0] if is_reference else ()
        key = dig(parts, 2)
        if not isinstance(key, str) or key not in self._storages:
            raise damaged(self.label, "a tensor's data is missing from it")
        source = self._storages[key]
        if part := dig(parts, 5):  # before torch 1.0 a storage could be a view of another
            size = torch_tensors.dtype_of(dig(parts, 1), self.label).size
            start, count = (as_count(dig(part, index), self.label) * size for index in (1, 2))
            source = self._storages.setdefault(
                f"{key} {start} {count}", source.window(start, count)
            )
        return dig(parts, 1), source

    @staticmethod
    def is_tensor(value: Any) -> bool:
        return type(value) is Record and (
            torch_tensors.is_tensor(value) or numpy_arrays.is_array(value)
        )

    def tensor(self, value: Any, name: str = "a tensor") -> Tensor:
        if isinstance(value, Record):
            if torch_tensors.is_tensor(value):
                return self._maker.make(value, name)
            if numpy_arrays.is_array(value):
                if value not in self._arrays:
                    self._arrays[value] = numpy_arrays.array_tensor(value, self.label)
                return self._arrays[value]
        raise damaged(self.label, f"{name} is missing, or is not a tensor")

    def array(self, value: Any) -> Any:
        """A small array in memory, such as a bound or a mean, from whichever form it is in."""
        import numpy as np

        from ckptconv.core.arrays import to_numpy

        if isinstance(value, str | LongText):
            return numpy_arrays.array_from_text(value, self.label)
        if type(value) in (int, float, bool):
            return np.asarray(value)
        if isinstance(value, list | tuple) and all(self.number(v) is not None for v in value):
            return np.asarray([self.number(item) for item in value])
        tensor = self.tensor(value, "an array")
        limits.check(self.label, "bytes in one setting", tensor.nbytes, limits.PICKLE_BYTES)
        return to_numpy(tensor)

    def number(self, value: Any) -> Any:
        """A Python number from a number or a one-element array; None from anything else."""
        if type(value) is int:
            return value if value.bit_length() <= 64 else None
        if type(value) in (float, bool):
            return value
        if self.is_tensor(value):
            tensor = self.tensor(value)
            if tensor.numel == 1 and tensor.dtype.numpy in _STRUCT_CODES:
                return struct.unpack("<" + _STRUCT_CODES[tensor.dtype.numpy], tensor.load())[0]
        return None

    def plain(self, value: Any, depth: int = 4) -> Any:
        """A setting as JSON would hold it. A class becomes its name, and an object "<Name>"."""
        return self._plain(value, depth, [20_000])

    def _plain(self, value: Any, depth: int, budget: list[int]) -> Any:
        budget[0] -= 1
        if value is None or isinstance(value, str):
            return value
        if (number := self.number(value)) is not None:
            return number
        is_mapping = isinstance(value, dict) or (isinstance(value, Record) and value.entries)
        if depth and budget[0] > 0 and is_mapping:
            items = fields(value).items()
            return {k: self._plain(v, depth - 1, budget) for k, v in items if isinstance(k, str)}
        if depth and budget[0] > 0 and isinstance(value, list | tuple) and len(value) <= 100:
            return [self._plain(item, depth - 1, budget) for item in value]
        if isinstance(value, Global):
            return qualified_name(value)
        return f"<{class_name(value) or 'object'}>"
