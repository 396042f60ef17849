"""NumPy's arrays and scalars, as pickle, msgpack-numpy and RLlib's text form store them."""

from __future__ import annotations

import base64
import codecs
import io
import math
from collections.abc import Iterator
from typing import Any

from zlib_ng import zlib_ng

from ckptconv import limits
from ckptconv.core import dtypes
from ckptconv.core.tensor import Stored, Tensor
from ckptconv.core.views import contiguous_strides, view
from ckptconv.errors import UnsupportedError, damaged
from ckptconv.formats.msgpack_file import ARRAY
from ckptconv.formats.records import Global, LongText, Record, dig
from ckptconv.formats.shapes import as_shape
from ckptconv.storage.sources import Decoded, Memory, Source


def _parts(record: Record) -> tuple[Any, Any, Any, Any] | None:
    """(dtype, shape, order, data), if the record is an array or a scalar."""
    callee, args = record.callee, record.args
    if callee is ARRAY:
        return args[0].get(b"type"), args[0].get(b"shape", ()), "C", args[0].get(b"data")
    if not isinstance(callee, Global) or callee.module.partition(".")[0] != "numpy":
        return None
    if callee.name == "_frombuffer" and len(args) >= 4:
        return args[1], args[2], args[4] if args[3] == "K" and len(args) > 4 else args[3], args[0]
    if callee.name == "scalar" and len(args) == 2:
        return args[0], (), "C", args[1]
    if callee.name == "_reconstruct" and isinstance(record.state, tuple) and len(record.state) == 5:
        _, shape, dtype, fortran, data = record.state
        return dtype, shape, "F" if fortran else "C", data
    return None


def dtype_code(dtype: Any) -> str:
    """Such as "<f4", from a pickled dtype or from msgpack's string."""
    if isinstance(dtype, Record):
        order, code = dig(dtype.state, 1), dig(dtype.args, 0)
        return order + code if isinstance(order, str) and isinstance(code, str) else ""
    text = dtype.decode("latin-1") if isinstance(dtype, bytes) else dtype
    return text if isinstance(text, str) else ""


def is_array(record: Record) -> bool:
    """Whether the record is an array of numbers, rather than of strings or objects."""
    parts = _parts(record)
    return parts is not None and dtype_code(parts[0])[1:] in dtypes.BY_NUMPY


def array_tensor(record: Record, label: str) -> Tensor:
    code, sizes, order, data = _parts(record) or (None,) * 4
    code, shape = dtype_code(code), as_shape(sizes, label)
    dtype = dtypes.BY_NUMPY[code[1:]]
    if code[0] == ">" and dtype.size > 1:
        raise UnsupportedError(f"{label} holds big-endian arrays. Save them as little-endian.")
    source = as_source(data, label, math.prod(shape) * dtype.size)
    stored = Stored(dtype, shape, source)
    if source.size != stored.nbytes:
        raise damaged(label, f"an array of shape {list(shape)} has {source.size:,} bytes")
    if order == "C":
        return stored
    if order == "F":
        return view(stored, 0, shape, contiguous_strides(shape[::-1])[::-1])
    # NumPy 2.3 keeps any dense layout: the data has `shape`, and is then transposed by `order`.
    axes = as_shape(order, label)
    if sorted(axes) != list(range(len(shape))):
        raise damaged(label, "an array's axis order is not a permutation")
    strides = contiguous_strides(shape)
    return view(stored, 0, tuple(shape[a] for a in axes), tuple(strides[a] for a in axes))


def as_source(data: Any, label: str, size: int | None = None) -> Source:
    """Pickled bytes, in any protocol's form. `size` spares decoding them to learn it."""
    for _ in range(2):  # bytearray(encode(text, "latin1"))
        if isinstance(data, Record) and isinstance(data.callee, Global) and data.args:
            data = data.args[0] if data.callee.name in ("encode", "bytearray") else None
    if isinstance(data, LongText):
        size = sum(map(len, _latin1(data.source))) if size is None else size
        if size > data.source.size:
            raise damaged(label, "an array's data is shorter than its shape")
        return Decoded(data.source, size, _latin1)
    if isinstance(data, str) and max(data, default="") <= "\xff":
        data = data.encode("latin-1")
    if isinstance(data, bytes):
        return Memory(data, label)
    if isinstance(data, Source):
        return data
    raise damaged(label, "bytes that it should hold are missing")


def _latin1(source: Source) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(source.chunks(), "utf-8"):
            yield text.encode("latin-1")
    except UnicodeError as error:
        raise damaged(source.label, "an array's bytes are garbled") from error


def array_from_text(text: str | LongText, label: str) -> Any:
    """RLlib's form for arrays in JSON and filter state: base64 of zlib of a .npy file."""
    import numpy as np

    try:
        packed = base64.b64decode(text.source.read() if isinstance(text, LongText) else text)
        file = io.BytesIO(zlib_ng.decompressobj().decompress(packed, limits.PICKLE_BYTES))
        np.lib.format.read_magic(file)
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
        return np.frombuffer(file.read(), dtype).reshape(shape, order="F" if fortran else "C")
    except Exception as error:  # NumPy's header parser lets the tokenizer's errors through
        raise damaged(label, "an array stored as text cannot be decoded") from error
