"""Quantized tensors. llama.cpp splits each row into blocks, and gives each block a scale."""

from __future__ import annotations

from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType

from ckptconv.core import dtypes
from ckptconv.core.arithmetic import decode_numbers
from ckptconv.core.blockwise import Blockwise
from ckptconv.core.scratch import scratch
from ckptconv.core.tensor import Shape, Tensor
from ckptconv.errors import UnsupportedError
from ckptconv.storage.checksum_tracker import ChecksumTracker

PLAIN_DTYPES = {
    TensorType.F64: dtypes.FLOAT64,
    TensorType.F32: dtypes.FLOAT32,
    TensorType.F16: dtypes.FLOAT16,
    TensorType.BF16: dtypes.BFLOAT16,
    TensorType.I64: dtypes.INT64,
    TensorType.I32: dtypes.BY_NAME["int32"],
    TensorType.I16: dtypes.BY_NAME["int16"],
    TensorType.I8: dtypes.BY_NAME["int8"],
}
Q8_WIDTH = 32  # elements in a block

_Q8_BLOCK = np.dtype([("scale", "<f2"), ("codes", "i1", Q8_WIDTH)])
_MXFP4_WIDTH = 32
_MXFP4_BLOCK = np.dtype([("exponent", "u1"), ("codes", "u1", _MXFP4_WIDTH // 2)])
_MAX_CODE = np.float32(127)
_BATCH_ELEMENTS = 1 << 16  # elements, whose copies then stay in the processor's cache
_BLOCK_STARTS = np.arange(0, _BATCH_ELEMENTS, Q8_WIDTH)
_SIGN = np.uint32(1 << 31)
# Adding this and truncating is C's roundf. With 0.5 itself, the float below 0.5 would round up.
_NEARLY_HALF = np.nextafter(np.float32(0.5), np.float32(0)).view(np.uint32)


def get_block_dtype(tensor_type: TensorType) -> dtypes.DType:
    """Return the dtype whose one element is a whole block."""
    _, size = gguf.GGML_QUANT_SIZES[tensor_type]
    return dtypes.make_unsupported(f"block of {tensor_type.name}", size)


class BlockQuantized(Blockwise):
    """The dequantized float32 values of a vector of `blocks`."""

    __slots__ = ("blocks", "tensor_type")

    def __init__(self, tensor_type: TensorType, shape: Shape, blocks: Tensor) -> None:
        super().__init__(shape, block=gguf.GGML_QUANT_SIZES[tensor_type][0])
        self.dtype = dtypes.make_quantized(tensor_type.name.lower())
        self.tensor_type = tensor_type
        self.blocks = blocks

    @property
    def stored(self) -> Tensor:
        return self.blocks

    def compute(self, first: int, result: Any, tracker: ChecksumTracker | None) -> None:
        # A damaged scale is for --check to report.
        with scratch(len(result) * self.blocks.dtype.size) as data, np.errstate(all="ignore"):
            self.blocks.read_into(first, data, tracker)
            if self.tensor_type == TensorType.Q8_0:
                _dequantize(np.frombuffer(data, _Q8_BLOCK), result)
            else:
                numbers = gguf.quants.dequantize(np.frombuffer(data, np.uint8), self.tensor_type)
                result[:] = numbers.reshape(result.shape)


def _dequantize(blocks: Any, rows: Any) -> None:
    """Fill `rows` from q8_0. The gguf package does the same, through three temporary copies."""
    rows[:] = blocks["codes"]
    rows *= blocks["scale"].astype(np.float32)[:, None]


def can_dequantize(tensor_type: TensorType) -> bool:
    try:
        gguf.quants.dequantize(np.zeros(get_block_dtype(tensor_type).size, np.uint8), tensor_type)
    except NotImplementedError:
        return False
    return True


def join_mxfp4(codes: Tensor, scales: Tensor) -> BlockQuantized:
    """Return transformers' MXFP4 as llama.cpp's. `codes` has an axis of 16 bytes for each scale."""
    shape = (*scales.shape[:-1], scales.shape[-1] * _MXFP4_WIDTH)
    return BlockQuantized(TensorType.MXFP4, shape, _Mxfp4Blocks(codes, scales))


class _Mxfp4Blocks(Tensor):
    """Blocks of an exponent and 16 bytes.

    A byte of transformers' has two neighbours, and one of llama.cpp's two codes that are 16 apart.
    """

    __slots__ = ("codes", "scales")

    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        super().__init__(get_block_dtype(TensorType.MXFP4), (scales.numel,))
        self.codes = codes
        self.scales = scales

    def read_into(self, start: int, out: memoryview, tracker: ChecksumTracker | None) -> None:
        blocks = np.frombuffer(out, _MXFP4_BLOCK)
        size = _MXFP4_WIDTH // 2
        data = self.codes.read(start * size, blocks.size * size, tracker)
        halves = np.frombuffer(data, np.uint64).reshape(-1, 2)
        first, second = (np.ascontiguousarray(half).view(np.uint8) for half in halves.T)
        pairs = np.empty((first.size, 2), np.uint8)
        pairs[:, 0] = first & 0x0F | second << 4
        pairs[:, 1] = first >> 4 | second & 0xF0
        blocks["codes"] = pairs.reshape(-1, size)
        blocks["exponent"] = np.frombuffer(self.scales.read(start, blocks.size, tracker), np.uint8)


def as_q8_0(tensor: Tensor, label: str) -> BlockQuantized:
    """Lazily quantize a tensor whose rows are whole blocks. `label` names it in errors."""
    return BlockQuantized(TensorType.Q8_0, tensor.shape, _Q8Blocks(tensor, label))


class _Q8Blocks(Tensor):
    """The q8_0 blocks of another tensor, bit for bit as llama.cpp makes them."""

    __slots__ = ("base", "label")

    def __init__(self, base: Tensor, label: str) -> None:
        super().__init__(get_block_dtype(TensorType.Q8_0), (base.numel // Q8_WIDTH,))
        self.base = base
        self.label = label

    def read_into(self, start: int, out: memoryview, tracker: ChecksumTracker | None) -> None:
        blocks = np.frombuffer(out, _Q8_BLOCK)
        # The base has up to four times the bytes, so it is read in several pieces.
        step = self.base.preferred_read_size // (Q8_WIDTH * self.base.dtype.size)
        for first in range(0, blocks.size, step):
            self._fill(blocks[first:][:step], start + first, tracker)

    def _fill(self, blocks: Any, start: int, tracker: ChecksumTracker | None) -> None:
        step, size = _BATCH_ELEMENTS // Q8_WIDTH, Q8_WIDTH * self.base.dtype.size
        with scratch(blocks.size * size) as data, scratch(4 * _BATCH_ELEMENTS) as buffer:
            self.base.read_into(start * Q8_WIDTH, data, tracker)
            for first in range(0, blocks.size, step):
                batch = data[first * size : (first + step) * size]
                _quantize(decode_numbers(batch, self.base.dtype, buffer), blocks[first:][:step])
        if not np.isfinite(blocks["scale"]).all():
            raise UnsupportedError(
                f"{self.label} holds NaN, infinity or a value over 8 million, which q8_0 cannot. "
                "`ckptconv inspect --check` says which; --dtype bfloat16 holds them all."
            )


@np.errstate(all="ignore")
def _quantize(numbers: Any, blocks: Any) -> None:
    """Fill `blocks` from a vector, which is overwritten."""
    numbers = numbers.astype(np.float32, copy=False)
    bits = numbers.view(np.uint32)
    work = bits & ~_SIGN  # magnitudes, which compare as integers do, and faster
    largest = np.maximum.reduceat(work, _BLOCK_STARTS[: blocks.size]).view(np.float32)
    scales = largest / _MAX_CODE
    inverses = 1 / scales
    inverses[np.isinf(inverses)] = 0
    rows = numbers.reshape(-1, Q8_WIDTH)
    rows *= inverses[:, None]

    np.bitwise_and(bits, _SIGN, out=work)
    work |= _NEARLY_HALF
    numbers += work.view(np.float32)
    blocks["scale"] = scales
    blocks["codes"] = numbers.astype(np.int8).reshape(rows.shape)
