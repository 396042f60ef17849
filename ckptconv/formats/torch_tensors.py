"""From the records of torch's rebuild functions to lazy tensors.

torch pickles a plain tensor as one of these calls:

    _rebuild_tensor   (storage, offset, shape, strides)
    _rebuild_tensor_v2(storage, offset, shape, strides, requires_grad, hooks[, flags])
    _rebuild_tensor_v3(storage, offset, shape, strides, requires_grad, hooks, dtype[, flags])

The first two take their dtype from the storage's class. The offset and strides count elements.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ckptconv.core import dtypes
from ckptconv.core.tensor import Shape, Stored, Tensor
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
_MOST_WRAPPERS = 8
_COMMON_ARGUMENTS = 4  # storage, offset, shape, strides
_V2_ARGUMENTS = 6  # without the flags
_V3_DTYPE_ARGUMENT = 6


class TorchStorage(NamedTuple):
    """The bytes that one or more tensors are views of."""

    storage_class: Any  # as it was pickled, such as torch.FloatStorage
    source: Source


def is_tensor(record: Record) -> bool:
    """Whether the record is a call that makes a torch tensor, even of a kind that we refuse."""
    callee = record.callee
    return (
        type(callee) is Global
        and callee.name in _TENSOR_CALLS
        and callee.module.startswith("torch")
    )


def unwrapped(record: Record) -> Record:
    """The call that makes the data, inside Parameter and subclass wrappers."""
    for _ in range(_MOST_WRAPPERS):
        function, args = record.callee.name, record.args
        if function in _SUBCLASSES and isinstance(dig(args, 2), tuple):
            inner_function, _subclass, inner_args = args[:3]
            inner = Record(inner_function, inner_args)
        elif function in _PARAMETERS or function in _FROM_DEVICE:
            inner = dig(args, 0)
        else:
            break
        if not isinstance(inner, Record) or not is_tensor(inner):
            break
        record = inner
    return record


def dtype_of(value: Any, label: str) -> dtypes.DType:
    """The dtype that a pickled `torch.float32` or `torch.FloatStorage` stands for."""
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

    def __init__(self, label: str, storage_of: Callable[[Any], TorchStorage]) -> None:
        """`storage_of` finds the storage that a rebuild function's first argument refers to."""
        self.label = label
        self.storage_of = storage_of
        self._made: dict[tuple[Any, ...], Tensor] = {}

    def make(self, record: Record, name: str) -> Tensor:
        """The lazy tensor for a record that `is_tensor` has accepted. `name` is for messages."""
        label = self.label
        record = unwrapped(record)
        function, args = record.callee.name, record.args
        if function not in _PLAIN:
            what = _UNSUPPORTED.get(function, "a kind of tensor that is not supported")
            raise UnsupportedError(f"{label}: {name} is {what}.")
        names_its_dtype = function == "_rebuild_tensor_v3"
        fewest_arguments = _V3_DTYPE_ARGUMENT + 1 if names_its_dtype else _COMMON_ARGUMENTS
        if len(args) < fewest_arguments:
            raise damaged(label, f"{name} is incomplete")
        if _has_flag_set(args):
            raise UnsupportedError(
                f"{label}: {name} is a lazily conjugated or negated view. "
                "Save it after .resolve_conj().resolve_neg()."
            )
        reference, offset, shape, strides = args[:_COMMON_ARGUMENTS]
        storage_class, source = self.storage_of(reference)
        dtype = dtype_of(args[_V3_DTYPE_ARGUMENT] if names_its_dtype else storage_class, label)
        offset = as_count(offset, label)
        shape = as_shape(shape, label)
        strides = as_counts(strides, label)
        if len(strides) != len(shape):
            raise damaged(label, f"the strides of {name} don't match its shape")
        return self._view(source, dtype, offset=offset, shape=shape, strides=strides)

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
            span = Stored(dtype, (extent(shape, strides),), source, offset * dtype.size)
            tensor = Strided(span, offset=0, shape=shape, strides=strides)
        self._made[identity] = tensor
        return tensor


def _has_flag_set(args: tuple[Any, ...]) -> bool:
    """Whether a rebuild function's arguments end in flags such as {"conj": True}."""
    flags = args[-1]
    return len(args) > _V2_ARGUMENTS and isinstance(flags, dict) and any(flags.values())
