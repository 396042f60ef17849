"""One state dict as torch.save lays it out, for torch.load(weights_only=True).

The pickle is assembled from its opcodes, since `pickle` only names classes that it can import.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping

from ckptconv.core.plan import FilePlan
from ckptconv.core.tensor import Shape, Tensor
from ckptconv.core.views import contiguous_strides
from ckptconv.formats.safetensors_file import SOURCE_KEY
from ckptconv.writers import zip_file

_PROTOCOL_2, _STOP, _EMPTY_DICT, _SET_ITEM = b"\x80\x02", b".", b"}", b"s"
_MARK, _TUPLE, _EMPTY_TUPLE, _CALL, _FALSE, _PERSISTENT = b"(", b"t", b")", b"R", b"\x89", b"Q"


def plan(name: str, tensors: Mapping[str, Tensor], source: str) -> FilePlan:
    """Tied names share one storage."""
    keys = {tensor: key for key, tensor in enumerate(dict.fromkeys(tensors.values()))}
    pickler = _Pickler()
    items = (_text(n) + pickler.tensor(t, keys[t]) + _SET_ITEM for n, t in tensors.items())

    def members() -> Iterator[tuple[str, bytes | Tensor]]:
        yield "archive/data.pkl", _PROTOCOL_2 + _EMPTY_DICT + b"".join(items) + _STOP
        yield "archive/byteorder", b"little"
        for tensor, key in keys.items():
            yield f"archive/data/{key}", tensor
        yield "archive/version", b"3\n"
        yield f"archive/{SOURCE_KEY}", source.encode()

    return zip_file.plan(name, members())


class _Pickler:
    def __init__(self) -> None:
        self._memo: dict[str, bytes] = {}

    def tensor(self, tensor: Tensor, key: int) -> bytes:
        """A dtype that is too new for a storage class of its own is named after the arguments."""
        dtype = tensor.dtype
        if dtype.storage:
            function, storage, count = "_rebuild_tensor_v2", f"torch\n{dtype.storage}", tensor.numel
        else:
            function, storage = "_rebuild_tensor_v3", "torch.storage\nUntypedStorage"
            count = tensor.nbytes
        strides = contiguous_strides(tuple(size or 1 for size in tensor.shape))
        return b"".join([
            self._global(f"torch._utils\n{function}"), _MARK,
            _MARK, _text("storage"), self._global(storage), _text(str(key)), _text("cpu"),
            _int(count), _TUPLE, _PERSISTENT,
            _int(0), _ints(tensor.shape), _ints(strides), _FALSE,
            self._global("collections\nOrderedDict"), _EMPTY_TUPLE, _CALL,
            b"" if dtype.storage else self._global(f"torch\n{dtype.name}"),
            _TUPLE, _CALL,
        ])  # fmt: skip

    def _global(self, name: str) -> bytes:
        if name in self._memo:
            return b"h" + self._memo[name]
        self._memo[name] = bytes([len(self._memo)])
        return f"c{name}\nq".encode() + self._memo[name]


def _text(value: str) -> bytes:
    data = value.encode(errors="surrogatepass")
    return b"X" + struct.pack("<I", len(data)) + data


def _int(value: int) -> bytes:
    return (
        b"J" + struct.pack("<i", value)
        if value < 1 << 31
        else b"\x8a\x08" + struct.pack("<q", value)
    )


def _ints(values: Shape) -> bytes:
    return _MARK + b"".join(map(_int, values)) + _TUPLE
