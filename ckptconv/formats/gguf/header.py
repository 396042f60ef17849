"""Reading a GGUF file's header. The tensors' bytes stay on disk."""

from __future__ import annotations

import io
import math
import struct
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import gguf
from gguf import GGMLQuantizationType as TensorType
from gguf import GGUFValueType as ValueType
from zlib_ng.zlib_ng import crc32

from ckptconv import limits
from ckptconv.core.tensor import Shape, Stored, Tensor, Unreadable
from ckptconv.errors import UnsupportedError, make_damaged_error
from ckptconv.formats.gguf import ALIGNMENT, MAGIC, VERSION, blocks
from ckptconv.formats.gguf.fields import NUMBERS, UINT32, UINT64, TextList, encode_field
from ckptconv.formats.safetensors.header import CHECKSUM_KEY
from ckptconv.formats.shapes import as_shape
from ckptconv.formats.source_file import SourceFile
from ckptconv.storage.checksums import ChecksummedSource
from ckptconv.storage.sources import CHUNK, MemorySource, Source

_VERSIONS = (2, VERSION)  # which differ only in that the later may be big-endian
_MAX_FIELDS = 100_000
_MAX_TEXTS = 5_000_000  # in all of a header's lists: tokens and merges
_TENSOR_TYPES = {int(member): member for member in TensorType}


@dataclass(frozen=True)
class ListDigest:
    """The length and CRC of a field's list, such as the tokens, for comparing it with another."""

    length: int
    crc: int

    def __str__(self) -> str:
        return f"{self.length:,} items with the CRC {self.crc:08x}"


@dataclass(frozen=True)
class GgufFile:
    """A file's lazy tensors, and its fields."""

    tensors: dict[str, Tensor]
    fields: dict[str, Any]


@dataclass(frozen=True)
class _TensorEntry:
    """What the header says of one tensor. Its offset counts from the end of the padded header."""

    name: str
    shape: Shape
    tensor_type: TensorType
    offset: int


def read_gguf(source: Source) -> GgufFile:
    label = source.label
    header = _HeaderCursor(source)
    header.take(len(MAGIC))
    if header.number(UINT32) not in _VERSIONS:
        raise UnsupportedError(
            f"{label} is big-endian GGUF, or of a version other than 2 and 3. "
            "Make it again from its checkpoint."
        )
    tensor_count, field_count = header.number(UINT64), header.number(UINT64)
    limits.check(label, "tensors", tensor_count, limits.TENSORS)
    limits.check(label, "fields", field_count, _MAX_FIELDS)
    pairs = [(header.name(), header.value()) for _ in range(field_count)]
    entries = [header.read_tensor_entry() for _ in range(tensor_count)]

    fields = dict(pairs)
    alignment = fields.get(gguf.Keys.General.ALIGNMENT, ALIGNMENT)
    if type(alignment) is not int or alignment < 1:
        raise make_damaged_error(label, "its alignment is not a positive number")
    start = min(header.position + -header.position % alignment, source.size)
    data: Source = source.window(start, source.size - start)
    # llama-quantize copies our checksum, and then adds its own fields. So it counts only if last.
    if pairs and pairs[-1][0] == CHECKSUM_KEY and type(pairs[-1][1]) is int:
        data = ChecksummedSource(data, fields[CHECKSUM_KEY], "its content")
    return GgufFile(_make_tensors(entries, data, alignment), fields)


def read_back(value: Any) -> Any:
    """Return a field's value as it would be after writing and reading: rounded, or a digest."""
    if isinstance(value, TextList):
        crc = 0
        for chunk in value.iter_chunks():
            crc = crc32(chunk, crc)
        return ListDigest(value.count, crc)
    if not isinstance(value, float | list | tuple | array):
        return value
    pieces: Iterable[Any] = encode_field("", value)  # only a TextList has lazy ones
    cursor = _HeaderCursor(MemorySource(b"".join(pieces)))
    cursor.name()
    return cursor.value()


def _make_tensors(entries: list[_TensorEntry], data: Source, alignment: int) -> dict[str, Tensor]:
    """Make the lazy tensors, which must be in the header's order, each padded to the alignment."""
    tensors: dict[str, Tensor] = {}
    position = 0
    for entry in entries:
        width, block_bytes = gguf.GGML_QUANT_SIZES[entry.tensor_type]
        size = math.prod(entry.shape) // width * block_bytes
        has_whole_blocks = math.prod(entry.shape[-1:]) % width == 0
        if entry.offset != position or entry.name in tensors or not has_whole_blocks:
            cause = f"the entry of {entry.name} doesn't match its neighbours"
            raise make_damaged_error(data.label, cause)
        if position + size > data.size:
            raise make_damaged_error(data.label, f"it is cut off before the end of {entry.name}")
        tensors[entry.name] = _make_tensor(entry, data, size)
        position += size + -size % alignment
    if position < data.size:
        raise make_damaged_error(data.label, "there are bytes after its last tensor")
    return tensors


def _make_tensor(entry: _TensorEntry, data: Source, size: int) -> Tensor:
    if entry.tensor_type in blocks.PLAIN_DTYPES:
        return Stored(blocks.PLAIN_DTYPES[entry.tensor_type], entry.shape, data, entry.offset)
    block = blocks.get_block_dtype(entry.tensor_type)
    stored = Stored(block, (size // block.size,), data, entry.offset)
    tensor = blocks.BlockQuantized(entry.tensor_type, entry.shape, stored)
    if blocks.can_dequantize(entry.tensor_type):
        return tensor
    why = f"of the type {tensor.dtype}, which the gguf package cannot decode"
    return Unreadable(
        tensor.dtype, entry.shape, label=data.label, name=entry.name, why=why, stored_bytes=size
    )


class _HeaderCursor:
    """A cursor that reads one value after another from the start of a file."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._label = source.label
        self._file = io.BufferedReader(SourceFile(source), CHUNK // 4)
        self._end = min(source.size, limits.HEADER_BYTES)
        self._texts = 0
        self.position = 0

    def take(self, size: int) -> bytes:
        self.position += size
        if self.position <= self._end:
            return self._file.read(size)
        if self.position > self._source.size:
            cause = "it is cut off, or a length in its header is wrong"
            raise make_damaged_error(self._label, cause)
        raise limits.make_limit_error(self._label, "bytes of header", limits.HEADER_BYTES)

    def number(self, layout: struct.Struct) -> Any:
        return layout.unpack(self.take(layout.size))[0]

    def text(self) -> str:
        return self.take(self.number(UINT64)).decode(errors="replace")

    def name(self) -> str:
        name = self.text()
        limits.check(self._label, "characters in a name", len(name), limits.NAME_LENGTH)
        return name

    def value(self) -> Any:
        """Read a field's value."""
        value_type = self.number(UINT32)
        if value_type == ValueType.STRING:
            return self.text()
        if value_type != ValueType.ARRAY:
            return self.number(self._get_struct(value_type))

        item_type, count = self.number(UINT32), self.number(UINT64)
        if item_type != ValueType.STRING:
            return ListDigest(count, crc32(self.take(count * self._get_struct(item_type).size)))
        self._texts += count
        limits.check(self._label, "tokens and merges", self._texts, _MAX_TEXTS)
        crc = 0
        for _ in range(count):
            length = self.take(UINT64.size)
            crc = crc32(length + self.take(UINT64.unpack(length)[0]), crc)
        return ListDigest(count, crc)

    def _get_struct(self, value_type: int) -> struct.Struct:
        if value_type not in NUMBERS:
            raise make_damaged_error(self._label, "a field in its header is of no known type")
        return NUMBERS[value_type]

    def read_tensor_entry(self) -> _TensorEntry:
        name = self.name()
        axes = self.number(UINT32)
        limits.check(self._label, "dimensions in one tensor", axes, limits.DIMENSIONS)
        fastest_first = [self.number(UINT64) for _ in range(axes)]
        shape = as_shape(fastest_first[::-1], self._label)
        type_number = self.number(UINT32)
        if type_number not in _TENSOR_TYPES:
            raise UnsupportedError(
                f"{self._label}: {name} is of the type {type_number}, which the gguf package "
                "doesn't know. Upgrade that package."
            )
        return _TensorEntry(name, shape, _TENSOR_TYPES[type_number], self.number(UINT64))
