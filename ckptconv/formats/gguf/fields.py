"""The typed values in a GGUF header, and their binary encoding."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from gguf import GGUFValueType as ValueType
from zlib_ng import zlib_ng

from ckptconv.core.dtypes import UINT8
from ckptconv.core.tensor import Deferred, Stored, Tensor
from ckptconv.storage.sources import MemorySource

UINT32 = struct.Struct("<I")
UINT64 = struct.Struct("<Q")
NUMBERS = {
    ValueType.UINT8: struct.Struct("<B"),
    ValueType.INT8: struct.Struct("<b"),
    ValueType.UINT16: struct.Struct("<H"),
    ValueType.INT16: struct.Struct("<h"),
    ValueType.UINT32: UINT32,
    ValueType.INT32: struct.Struct("<i"),
    ValueType.UINT64: UINT64,
    ValueType.INT64: struct.Struct("<q"),
    ValueType.FLOAT32: struct.Struct("<f"),
    ValueType.FLOAT64: struct.Struct("<d"),
    ValueType.BOOL: struct.Struct("<?"),
}
_VALUE_TYPES = {bool: ValueType.BOOL, int: ValueType.UINT32, float: ValueType.FLOAT32}
_ITEM_TYPES = {bool: ValueType.BOOL, float: ValueType.FLOAT32}
_CHUNK_BYTES = 1 << 16
_COMPRESSION_LEVEL = 2  # still fast, and smaller than 1


class TextList:
    """A list of strings in the file's encoding, compressed. A large vocabulary has a million."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self.count = 0
        self._compressed: list[tuple[bytes, int]] = []  # each with its size before compression
        self._newest = bytearray()
        for text in texts:
            self.append(text)

    def append(self, text: str) -> None:
        self._newest += encode_text(text)
        self.count += 1
        if len(self._newest) >= _CHUNK_BYTES:
            chunk = zlib_ng.compress(self._newest, _COMPRESSION_LEVEL)
            self._compressed.append((chunk, len(self._newest)))
            self._newest.clear()

    def iter_chunks(self) -> Iterator[bytes]:
        """Yield the encoded strings, in chunks that each hold whole ones."""
        yield from (zlib_ng.decompress(chunk) for chunk, _ in self._compressed)
        yield bytes(self._newest)

    def iter_parts(self) -> Iterator[bytes | Tensor]:
        """Yield the same bytes as parts of a file, which are decompressed as they are written."""
        for chunk, size in self._compressed:
            yield Deferred(UINT8, (size,), partial(_decompress, chunk))
        yield bytes(self._newest)

    def __iter__(self) -> Iterator[str]:
        for chunk in self.iter_chunks():
            end = 0
            while end < len(chunk):
                start = end + UINT64.size
                end = start + UINT64.unpack_from(chunk, end)[0]
                yield chunk[start:end].decode()


def _decompress(chunk: bytes) -> Tensor:
    source = MemorySource(zlib_ng.decompress(chunk))
    return Stored(UINT8, (source.size,), source)


FieldValue = bool | int | float | str | TextList | Sequence[int] | Sequence[float]


def encode_text(text: str) -> bytes:
    data = text.encode(errors="replace")  # JSON can hold a lone surrogate
    return UINT64.pack(len(data)) + data


def encode_field(key: str, value: FieldValue) -> Iterator[bytes | Tensor]:
    """Yield a field in pieces. An int becomes a uint32, or in a list an int32; a float, float32."""
    yield encode_text(key)
    if isinstance(value, str):
        yield UINT32.pack(ValueType.STRING) + encode_text(value)
    elif isinstance(value, int | float):
        value_type = _VALUE_TYPES[type(value)]
        yield UINT32.pack(value_type) + NUMBERS[value_type].pack(value)
    elif isinstance(value, TextList):
        yield _encode_array_header(ValueType.STRING, value.count)
        yield from value.iter_parts()
    else:
        item_type = _ITEM_TYPES.get(type(value[0]), ValueType.INT32)
        yield _encode_array_header(item_type, len(value))
        items = io.BytesIO()  # join() would first hold an object for each
        items.writelines(map(NUMBERS[item_type].pack, value))
        yield items.getvalue()


def _encode_array_header(item_type: ValueType, count: int) -> bytes:
    return UINT32.pack(ValueType.ARRAY) + UINT32.pack(item_type) + UINT64.pack(count)
