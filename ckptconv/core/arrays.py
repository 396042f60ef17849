"""Between lazy tensors and NumPy arrays."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptconv.core import dtypes
from ckptconv.core.tensor import Stored, Tensor
from ckptconv.storage.sources import Memory

Array = NDArray[Any]

# name: (mantissa bits, exponent bias, codes that are NaN, codes that are infinite)
_FLOAT8 = {
    "float8_e4m3fn": (3, 7, [0x7F, 0xFF], []),
    "float8_e5m2": (2, 15, [0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF], [0x7C, 0xFC]),
    "float8_e4m3fnuz": (3, 8, [0x80], []),
    "float8_e5m2fnuz": (2, 16, [0x80], []),
}


def values(data: Any, dtype: dtypes.DType) -> Array:
    """A vector of the numbers in `data`. Types that NumPy lacks become float32, exactly."""
    if dtype.numpy:
        return np.frombuffer(data, dtype.numpy)
    if dtype == dtypes.BFLOAT16:
        wide = np.frombuffer(data, np.uint16).astype(np.uint32)
        wide <<= 16
        return wide.view(np.float32)
    return _float8_table(dtype.name)[np.frombuffer(data, np.uint8)]


@cache
def _float8_table(name: str) -> Array:
    """A table, since ml_dtypes takes a second to import."""
    codes = np.arange(256)
    if name == "float8_e8m0fnu":
        return np.where(codes == 255, np.nan, 2.0 ** (codes - 127)).astype(np.float32)
    bits, bias, nans, infinities = _FLOAT8[name]
    exponent, fraction = (codes & 0x7F) >> bits, (codes % (1 << bits)) / (1 << bits)
    table: Array = (fraction + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    table[infinities] = np.inf
    table[nans] = np.nan
    return np.where(codes > 0x7F, -table, table).astype(np.float32)


def to_numpy(tensor: Tensor) -> Array:
    return values(tensor.load(), tensor.dtype).reshape(tensor.shape)


def from_numpy(array: Array) -> Tensor:
    return Stored(dtypes.BY_NAME[array.dtype.name], array.shape, Memory(array.tobytes()))
