"""Casting floating tensors, bit for bit as torch does. Overflow is an error."""

from __future__ import annotations

from typing import Any

from ckptconv.core import dtypes
from ckptconv.core.model import Model
from ckptconv.core.tensor import Tensor
from ckptconv.errors import UnsupportedError, UsageError, listing
from ckptconv.hf import quantization
from ckptconv.storage.ledger import Ledger

_ALIASES = {
    "fp64": "float64",
    "double": "float64",
    "fp32": "float32",
    "float": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
}
_TARGETS = (dtypes.FLOAT32, dtypes.BFLOAT16, dtypes.FLOAT16, dtypes.FLOAT64)
# The least magnitude that rounds to infinity.
_OVERFLOWS_AT = {"float16": 65520.0, "bfloat16": 2.0**128 - 2.0**119}
_BLOCK = 1 << 17  # elements: the wide copy stays in the processor's cache


def parse_dtype(text: object) -> dtypes.DType | None:
    """The target of --dtype, from its name or a torch dtype. None means that nothing is cast."""
    if text is None:
        return None
    name = str(text).lower().removeprefix("torch.")
    dtype = dtypes.BY_NAME.get(_ALIASES.get(name, name))
    if dtype is None or dtype not in _TARGETS:
        raise UsageError(f"--dtype {text} is not one of {', '.join(map(str, _TARGETS))}.")
    return dtype


def cast(model: Model, dtype: dtypes.DType) -> Model:
    """Cast the floating tensors, but for a quantized weight's parts and those kept in float32."""
    packed = quantization.integer_parts(model.tensors)
    spared = set(packed)
    casts: dict[Tensor, Tensor] = {}  # so that ties stay ties
    for name, tensor in model.tensors.items():
        if not tensor.dtype.is_floating or name in spared:
            continue
        target = _target(tensor, dtype, is_kept=name in model.kept_in_float32)
        if target != tensor.dtype:
            casts.setdefault(tensor, Cast(tensor, target, f"{model.label}: {name}"))

    result = model.with_tensors({name: casts.get(t, t) for name, t in model.tensors.items()})
    kept = [name for name in model.tensors if name in model.kept_in_float32]
    if kept := [name for name in kept if result.tensors[name].dtype == dtypes.FLOAT32]:
        result = result.noted(f"left {listing(kept, 2)} in float32, as transformers does")
    if packed:
        result = result.warned(
            f"{model.label} is quantized, and --dtype leaves its codes and their scales as they "
            f"are ({listing(packed, 3)})."
        )
    return result


def _target(tensor: Tensor, dtype: dtypes.DType, is_kept: bool) -> dtypes.DType:
    """One that is kept in float32 and was saved in fewer bits gains nothing by being widened."""
    if not is_kept:
        return dtype
    return tensor.dtype if tensor.dtype in (dtypes.BFLOAT16, dtypes.FLOAT16) else dtypes.FLOAT32


class Cast(Tensor):
    """Another tensor in another floating dtype. `label` names it if a value overflows."""

    __slots__ = ("base", "label")

    def __init__(self, base: Tensor, dtype: dtypes.DType, label: str) -> None:
        super().__init__(dtype, base.shape)
        self.base, self.label = base, label

    @property
    def best_read(self) -> int:
        return self.base.best_read

    def read_into(self, start: int, out: memoryview, ledger: Ledger | None) -> None:
        import numpy as np

        from ckptconv.core.arrays import values

        size, count = self.dtype.size, len(out) // self.dtype.size
        wide = np.empty(count * self.base.dtype.size, np.uint8)
        self.base.read_into(start, wide.data, ledger)
        blocks = wide.reshape(count, -1)
        for first in range(0, count, _BLOCK):
            block = values(blocks[first : first + _BLOCK], self.base.dtype)
            out[first * size : (first + block.size) * size] = self._converted(block)

    def _converted(self, block: Any) -> Any:
        import numkong
        import numpy as np

        from ckptconv.core.arrays import bfloat16_bits

        name: Any = self.dtype.name
        if name not in _OVERFLOWS_AT:
            return self._with_numpy(block, name).view(np.uint8).data
        block = self._with_numpy(block, "float32")  # torch, too, narrows float64 in two steps
        limit = _OVERFLOWS_AT[name]
        if -limit < block.min() and block.max() < limit:  # false for NaN, which numkong can lose
            return memoryview(numkong.astype(block, name)).cast("B")
        finite = block[np.isfinite(block)]
        if (abs(finite) >= limit).any():
            raise self._overflow(block)
        narrow = bfloat16_bits(block) if name == "bfloat16" else self._with_numpy(block, name)
        return narrow.view(np.uint8).data

    def _with_numpy(self, block: Any, name: str) -> Any:
        import numpy as np

        if block.dtype == name:
            return block
        with np.errstate(all="ignore"):
            result = block.astype(name)
        if result.itemsize < block.itemsize and (np.isinf(result) & np.isfinite(block)).any():
            raise self._overflow(block)
        return result

    def _overflow(self, block: Any) -> UnsupportedError:
        import numpy as np

        largest = abs(block[np.isfinite(block)]).max()
        wider = "bfloat16 or float32" if self.dtype == dtypes.FLOAT16 else "a wider one"
        return UnsupportedError(
            f"{self.label} holds {largest:.6g}, which overflows {self.dtype}. "
            f"For --dtype, use {wider}."
        )
