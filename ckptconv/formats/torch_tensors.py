"""From the records of torch's rebuild functions to lazy tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ckptconv.core import dtypes
from ckptconv.core.tensor import Stored, Tensor
from ckptconv.core.views import Strided, extent, is_contiguous
from ckptconv.errors import UnsupportedError, damaged
from ckptconv.formats.records import Global, Record, class_name, dig
from ckptconv.formats.shapes import as_count, as_counts, as_shape
from ckptconv.storage.sources import Source

_PLAIN = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
_PARAMETERS = ("_rebuild_parameter", "_rebuild_parameter_with_state", "Parameter")
_SUBCLASSES = ("_rebuild_from_type", "_rebuild_from_type_v2")
_FROM_DEVICE = ("_rebuild_device_tensor_from_cpu_tensor", "_rebuild_device_tensor_from_numpy")
_UNSUPPORTED = {
    "_rebuild_sparse_tensor": "a sparse tensor; save it after .to_dense()",
    "_rebuild_qtensor": "a quantized tensor; save it after .dequantize()",
    "_rebuild_nested_tensor": "a nested tensor; save it padded",
    "_rebuild_meta_tensor_no_storage": "a meta tensor, which has no data; load real weights first",
    "_rebuild_wrapper_subclass": "a tensor subclass, such as one rank's DTensor; "
    "pass the folder with every rank's file, or save plain tensors",
    "ShardedTensor": "one rank's ShardedTensor; pass the folder with every rank's file",
}
_TENSOR_CALLS = {*_PLAIN, *_PARAMETERS, *_SUBCLASSES, *_FROM_DEVICE, *_UNSUPPORTED}


def is_tensor(record: Record) -> bool:
    callee = record.callee
    return (
        type(callee) is Global
        and callee.name in _TENSOR_CALLS
        and callee.module.startswith("torch")
    )


def unwrapped(record: Record) -> Record:
    """The call that makes the data, inside Parameter and subclass wrappers."""
    for _ in range(8):
        name, args = record.callee.name, record.args
        if name in _SUBCLASSES and isinstance(dig(args, 2), tuple):
            inner = Record(args[0], args[2])
        elif name in _PARAMETERS or name in _FROM_DEVICE:
            inner = dig(args, 0)
        else:
            break
        if not isinstance(inner, Record) or not is_tensor(inner):
            break
        record = inner
    return record


def dtype_of(value: Any, label: str) -> dtypes.DType:
    """From `torch.float32` or `torch.FloatStorage`."""
    name = class_name(value)
    if dtype := dtypes.BY_NAME.get(name) or dtypes.BY_STORAGE.get(name):
        return dtype
    if name == "UntypedStorage":
        return dtypes.UINT8
    raise UnsupportedError(
        f"{label} holds tensors of type {name or 'unknown'}, which is not supported. "
        "Save the model in a plain dtype."
    )


class TensorMaker:
    """Makes each distinct view once, so that tied names get the same Tensor."""

    def __init__(self, label: str, storage_of: Callable[[Any], tuple[Any, Source]]) -> None:
        """`storage_of` gives a pickled storage's class and bytes."""
        self.label, self.storage_of = label, storage_of
        self._made: dict[tuple[Any, ...], Tensor] = {}

    def make(self, record: Record, name: str) -> Tensor:
        record, label = unwrapped(record), self.label
        function, args = record.callee.name, record.args
        if function not in _PLAIN:
            what = _UNSUPPORTED.get(function, "a kind of tensor that is not supported")
            raise UnsupportedError(f"{label}: {name} is {what}.")
        if len(args) < (7 if function == "_rebuild_tensor_v3" else 4):
            raise damaged(label, f"{name} is incomplete")
        if len(args) > 6 and isinstance(args[-1], dict) and any(args[-1].values()):
            raise UnsupportedError(
                f"{label}: {name} is a lazily conjugated or negated view. "
                "Save it after .resolve_conj().resolve_neg()."
            )
        storage_class, source = self.storage_of(args[0])
        dtype = dtype_of(args[6] if function == "_rebuild_tensor_v3" else storage_class, label)
        offset, shape = as_count(args[1], label), as_shape(args[2], label)
        strides = as_counts(args[3], label)
        if len(strides) != len(shape):
            raise damaged(label, f"the strides of {name} don't match its shape")
        if 0 in shape:
            return Stored(dtype, shape, source)
        key = (id(source), dtype.name, offset, shape, strides)
        if key not in self._made:
            if is_contiguous(shape, strides):
                self._made[key] = Stored(dtype, shape, source, offset * dtype.size)
            else:
                span = Stored(dtype, (extent(shape, strides),), source, offset * dtype.size)
                self._made[key] = Strided(span, 0, shape, strides)
        return self._made[key]
