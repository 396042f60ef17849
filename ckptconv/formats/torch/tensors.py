"""Building lazy tensors from the records of torch's rebuild functions.

torch pickles a plain tensor as one of these calls:

    _rebuild_tensor   (storage, offset, shape, strides)
    _rebuild_tensor_v2(storage, offset, shape, strides, requires_grad, hooks[, flags])
    _rebuild_tensor_v3(storage, offset, shape, strides, requires_grad, hooks, dtype[, flags])

The first two take their dtype from the storage's class. The offset and strides count elements.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ckptconv.core import dtypes
from ckptconv.core.boxes import compute_extent, is_contiguous
from ckptconv.core.tensor import Shape, Stored, Tensor, Unreadable
from ckptconv.core.views import view
from ckptconv.errors import UnsupportedError, make_damaged_error
from ckptconv.formats.records import Global, Record, get_class_name, get_nested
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
_MAX_WRAPPERS = 8
_COMMON_ARGUMENTS = 4  # storage, offset, shape, strides
_V2_ARGUMENTS = 6  # without the flags
_V3_DTYPE_ARGUMENT = 6

# The dtypes that torch can save and we cannot read, by the name of the dtype or its storage class.
_RARE_DTYPES = {
    "complex32": dtypes.make_unsupported("complex32", size=4),
    "float4_e2m1fn_x2": dtypes.make_unsupported("float4_e2m1fn_x2"),
    "bits1x8": dtypes.make_unsupported("bits1x8"),
    "bits2x4": dtypes.make_unsupported("bits2x4"),
    "bits4x2": dtypes.make_unsupported("bits4x2"),
    "bits8": dtypes.make_unsupported("bits8"),
    "bits16": dtypes.make_unsupported("bits16", size=2),
    "QInt8Storage": dtypes.make_unsupported("qint8"),
    "QUInt8Storage": dtypes.make_unsupported("quint8"),
    "QInt32Storage": dtypes.make_unsupported("qint32", size=4),
    "QUInt4x2Storage": dtypes.make_unsupported("quint4x2"),
    "QUInt2x4Storage": dtypes.make_unsupported("quint2x4"),
}
_UNKNOWN_DTYPE = dtypes.make_unsupported("unknown")


@dataclass(frozen=True)
class TorchStorage:
    """The bytes that one or more tensors are views of."""

    storage_class: Any  # as it was pickled, such as torch.FloatStorage
    source: Source


@dataclass(frozen=True)
class _TensorInfo:
    """A tensor's dtype and shape, as far as its record gives them. The shape is not yet checked."""

    dtype: dtypes.DType = _UNKNOWN_DTYPE
    shape: Any = None


def is_tensor(record: Record) -> bool:
    """Return whether the record is a call that makes a torch tensor, even one we cannot read."""
    callee = record.callee
    if type(callee) is not Global:
        return False
    return callee.name in _TENSOR_CALLS and callee.module.startswith("torch")


def unwrap_tensor(record: Record) -> Record:
    """Return the call that makes the data, inside Parameter and subclass wrappers."""
    for _ in range(_MAX_WRAPPERS):
        function, args = record.callee.name, record.args
        if function in _SUBCLASSES and isinstance(get_nested(args, 2), tuple):
            inner_function, _subclass, inner_args = args[:3]
            inner = Record(inner_function, inner_args)
        elif function in _PARAMETERS or function in _FROM_DEVICE:
            inner = get_nested(args, 0)
        else:
            break
        if not isinstance(inner, Record) or not is_tensor(inner):
            break
        record = inner
    return record


def parse_dtype(value: Any) -> dtypes.DType:
    """Return the dtype that a pickled `torch.float32` or `torch.FloatStorage` stands for.

    It may be one that we cannot read, whose name is then not in `dtypes.BY_NAME`.
    """
    name = get_class_name(value)
    if name == "UntypedStorage":
        return dtypes.UINT8
    for table in (dtypes.BY_NAME, dtypes.BY_STORAGE, _RARE_DTYPES):
        if name in table:
            return table[name]
    return dtypes.make_unsupported(name) if name else _UNKNOWN_DTYPE


def parse_supported_dtype(value: Any, label: str) -> dtypes.DType:
    """Return the dtype for a pickled dtype or storage class. Raise if we cannot read it."""
    dtype = parse_dtype(value)
    if dtype.name not in dtypes.BY_NAME:
        raise UnsupportedError(
            f"{label} holds tensors of type {dtype}, which is not supported. "
            "Save the model in a plain dtype."
        )
    return dtype


def get_element_size(storage_class: Any, label: str) -> int:
    """Return the bytes in one element of a storage, even of a dtype that we cannot read."""
    if rare := _RARE_DTYPES.get(get_class_name(storage_class)):
        return rare.size
    return parse_supported_dtype(storage_class, label).size


class TensorMaker:
    """A factory that makes each distinct view once, so that tied names get the same Tensor."""

    def __init__(self, label: str, find_storage: Callable[[Any], TorchStorage]) -> None:
        """Take `find_storage`, which resolves a rebuild function's first argument to a storage."""
        self.label = label
        self.find_storage = find_storage
        self._made: dict[tuple[Any, ...], Tensor] = {}

    def make(self, record: Record, name: str) -> Tensor:
        """Return the lazy tensor for a record that `is_tensor` accepts. `name` is for messages.

        One of a dtype or a layout that we cannot read comes back as `Unreadable`.
        """
        label = self.label
        record = unwrap_tensor(record)
        function, args = record.callee.name, record.args
        if function not in _PLAIN:
            return self._make_unreadable(record, name)
        has_dtype = function == "_rebuild_tensor_v3"
        min_arguments = _V3_DTYPE_ARGUMENT + 1 if has_dtype else _COMMON_ARGUMENTS
        if len(args) < min_arguments:
            raise make_damaged_error(label, f"{name} is incomplete")
        reference, offset, shape, strides = args[:_COMMON_ARGUMENTS]
        storage = self.find_storage(reference)
        dtype = parse_dtype(args[_V3_DTYPE_ARGUMENT] if has_dtype else storage.storage_class)
        offset = as_count(offset, label)
        shape = as_shape(shape, label)
        strides = as_counts(strides, label)
        if len(strides) != len(shape):
            raise make_damaged_error(label, f"the strides of {name} don't match its shape")
        if why := _get_unreadable_reason(dtype, args):
            size = math.prod(shape) * dtype.size
            return Unreadable(dtype, shape, label=label, name=name, why=why, stored_bytes=size)
        return self._view(storage.source, dtype, offset=offset, shape=shape, strides=strides)

    def _view(
        self, source: Source, dtype: dtypes.DType, offset: int, shape: Shape, strides: Shape
    ) -> Tensor:
        if 0 in shape:  # an empty tensor is tied to nothing
            return Stored(dtype, shape, source)
        identity = (id(source), dtype.name, offset, shape, strides)
        if identity in self._made:
            return self._made[identity]
        tensor: Tensor
        if is_contiguous(shape, strides):
            tensor = Stored(dtype, shape, source, offset * dtype.size)
        else:
            span = Stored(dtype, (compute_extent(shape, strides),), source, offset * dtype.size)
            tensor = view(span, offset=0, shape=shape, strides=strides)
        self._made[identity] = tensor
        return tensor

    def _make_unreadable(self, record: Record, name: str) -> Unreadable:
        """Return the `Unreadable` for a tensor that is not a plain view of one storage."""
        why = _UNSUPPORTED.get(record.callee.name, "a kind of tensor that is not supported")
        info = self._get_unusual_info(record)
        shape = as_shape(info.shape, self.label) if isinstance(info.shape, list | tuple) else ()
        return Unreadable(info.dtype, shape, label=self.label, name=name, why=why)

    def _get_unusual_info(self, record: Record) -> _TensorInfo:
        """Find the dtype and shape among the arguments of a call for an unusual layout."""
        args = record.args
        match record.callee.name:
            case "_rebuild_qtensor":  # (storage, offset, shape, ...), as a plain tensor has
                return self._get_plain_info(record)
            case "_rebuild_meta_tensor_no_storage":  # (dtype, shape, ...)
                return _TensorInfo(parse_dtype(get_nested(args, 0)), get_nested(args, 1))
            case "_rebuild_wrapper_subclass":  # (class, dtype, shape, ...)
                return _TensorInfo(parse_dtype(get_nested(args, 1)), get_nested(args, 2))
            case "_rebuild_nested_tensor":  # (one vector of all its elements, ...)
                return self._get_plain_info(get_nested(args, 0))
            case "_rebuild_sparse_tensor":  # (layout, parts)
                return self._get_sparse_info(get_nested(args, 1))
        return _TensorInfo()

    def _get_sparse_info(self, parts: Any) -> _TensorInfo:
        """Find the dtype and shape among a sparse tensor's parts.

        The parts are (indices, values, shape), or (indices, more indices, values, shape).
        """
        has_more_indices = isinstance(get_nested(parts, 2), Record)
        values_at = 2 if has_more_indices else 1
        values, shape = get_nested(parts, values_at), get_nested(parts, values_at + 1)
        return _TensorInfo(self._get_plain_info(values).dtype, shape)

    def _get_plain_info(self, value: Any) -> _TensorInfo:
        """Find the dtype and shape in a call whose arguments begin (storage, offset, shape)."""
        if not isinstance(value, Record) or len(value.args) < _COMMON_ARGUMENTS:
            return _TensorInfo()
        reference, _offset, shape, _strides = value.args[:_COMMON_ARGUMENTS]
        if get_class_name(value) == "_rebuild_tensor_v3":
            return _TensorInfo(parse_dtype(get_nested(value.args, _V3_DTYPE_ARGUMENT)), shape)
        return _TensorInfo(parse_dtype(self.find_storage(reference).storage_class), shape)


def _get_unreadable_reason(dtype: dtypes.DType, args: tuple[Any, ...]) -> str | None:
    """Return why we cannot read a plain tensor with these arguments, or None if we can."""
    if dtype.name not in dtypes.BY_NAME:
        return f"of the dtype {dtype}, which is not supported; save it in a plain dtype"
    flags = args[-1] if len(args) > _V2_ARGUMENTS else None
    if isinstance(flags, dict) and any(flags.values()):  # such as {"conj": True}
        return "a lazily conjugated or negated view; save it after .resolve_conj().resolve_neg()"
    return None
