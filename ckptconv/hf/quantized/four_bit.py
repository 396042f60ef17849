"""Weights in bitsandbytes' NF4 and FP4, and gpt-oss's experts in MXFP4."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

from ckptconv import limits
from ckptconv.core import dtypes, stacking
from ckptconv.core.arithmetic import as_dtype
from ckptconv.core.tensor import Tensor, Unreadable
from ckptconv.errors import UsageError, make_damaged_error
from ckptconv.hf.advice import SUGGEST_BASE
from ckptconv.hf.catalogue.model_spec import build_spec, list_classes
from ckptconv.hf.config import Config
from ckptconv.hf.quantized.coded import MXFP4_BLOCK, Coded, Mxfp4Experts

DENSE_DTYPES = {dtype.name: dtype for dtype in (dtypes.FLOAT32, dtypes.FLOAT16, dtypes.BFLOAT16)}

_MXFP4_CODES = re.compile(r"(?P<weight>(.*\.)?(gate_up|down)_proj)_blocks")
_QUANT_STATE = re.compile(r"(?P<weight>.*)(?P<suffix>\.quant_state\.bitsandbytes__(nf4|fp4))")
_CONV1D_WEIGHT = re.compile(r"(^|\.)(?P<module>c_attn|q_attn|c_proj|c_fc)(\.base_layer)?\.weight$")
_TABLES = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")
_BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
_MAX_STATE_BYTES = 4096


@dataclass(frozen=True)
class FourBitWeight:
    """A weight's values, and the tensors that store them, by what their names add to its own."""

    dense: Tensor
    parts: Mapping[str, Tensor]


def find_weights(
    tensors: Mapping[str, Tensor], label: str, config: Config | None
) -> dict[str, FourBitWeight]:
    """Return the 4-bit weights by their dense names, oriented as the dense model has them."""
    return {
        name: replace(weight, dense=_restore_orientation(weight.dense, name, config, label))
        for name, weight in find_stored_weights(tensors, label).items()
    }


def find_stored_weights(tensors: Mapping[str, Tensor], label: str) -> dict[str, FourBitWeight]:
    """Return the 4-bit weights by their dense names. Raise if the parts of one don't fit."""
    weights = {}
    for name, tensor in tensors.items():
        if (match := _QUANT_STATE.fullmatch(name)) and match["weight"] in tensors:
            suffixes, build = ["", match["suffix"], *_TABLES], _build_bitsandbytes
        elif (match := _MXFP4_CODES.fullmatch(name)) and tensor.dtype == dtypes.UINT8:
            suffixes, build = ["_blocks", "_scales"], _build_mxfp4
        else:
            continue
        weight = match["weight"]
        parts = {
            suffix: tensors[weight + suffix] for suffix in suffixes if weight + suffix in tensors
        }
        if any(isinstance(part, Unreadable) for part in parts.values()):
            continue
        dense = build(parts, f"{label}: {weight}")
        if dense is None:
            raise make_damaged_error(label, f"the codes and scales of {weight} don't fit together")
        weights[weight] = FourBitWeight(dense, parts)
    return weights


def _restore_orientation(dense: Tensor, name: str, config: Config | None, label: str) -> Tensor:
    """Transpose the weight of a Conv1D, which was quantized as that of a Linear."""
    layer = _CONV1D_WEIGHT.search(name)
    if layer is None or len(dense.shape) != 2:
        return dense
    if config is None or config.family is None:
        raise UsageError(
            f"{label}: only the config of a known model type can show whether the 4-bit {name} "
            "is stored transposed.",
            [SUGGEST_BASE],
        )
    specs = (build_spec(model_class, config) for model_class in list_classes(config))
    modules = (m for spec in specs for part in spec.parts for m in part.model_class.transposed)
    is_conv1d = any(module.endswith(layer["module"]) for module in modules)
    return stacking.transpose(dense, 0, 1) if is_conv1d else dense


def _build_mxfp4(parts: Mapping[str, Tensor], label: str) -> Tensor | None:
    blocks, scales = parts["_blocks"], parts.get("_scales")
    if not scales or len(scales.shape) != 3 or scales.dtype.size != 1 or not scales.numel:
        return None
    fits = blocks.shape == (*scales.shape, MXFP4_BLOCK // 2)
    return Mxfp4Experts(blocks, scales) if fits else None


def _build_bitsandbytes(parts: Mapping[str, Tensor], label: str) -> Tensor | None:
    """Return the values in the dtype that they were quantized from, as bitsandbytes does."""
    codes, levels = parts[""], parts.get(".quant_map")
    state = _read_state(next(part for suffix, part in parts.items() if "quant_state" in suffix))
    shape, block, dtype = state.get("shape"), state.get("blocksize"), str(state.get("dtype"))
    if not _is_shape(shape) or not _is_block_size(block) or dtype not in DENSE_DTYPES:
        return None
    count = math.prod(shape)
    padding = codes.nbytes - (count + 1) // 2
    scales = _build_scales(parts, state)
    if not scales or scales.numel != -(-count // block) or not 0 <= padding < codes.dtype.size:
        return None
    if not _is_table(levels, 16):
        return None
    return as_dtype(Coded(tuple(shape), block, codes, levels, scales), DENSE_DTYPES[dtype], label)


def _build_scales(parts: Mapping[str, Tensor], state: Mapping[str, Any]) -> Tensor | None:
    """Return each block's scale. Double quantization stores those as 8-bit codes in turn."""
    scales, outer = parts.get(".absmax"), parts.get(".nested_absmax")
    if not scales or not outer:
        return scales if scales and scales.dtype.is_floating else None
    levels, block = parts.get(".nested_quant_map"), state.get("nested_blocksize")
    offset = state.get("nested_offset")
    if not _is_table(levels, 256) or not _is_block_size(block) or type(offset) is not float:
        return None
    fits = scales.dtype == dtypes.UINT8 and _is_table(outer, -(-scales.numel // block))
    return Coded((scales.numel,), block, scales, levels, outer, offset) if fits else None


def _read_state(packed: Tensor) -> dict[str, Any]:
    """Read the JSON that bitsandbytes stores as a tensor of bytes. It is empty if it isn't one."""
    if packed.nbytes > _MAX_STATE_BYTES:
        return {}
    try:
        state = json.loads(packed.read(0, packed.numel, None))
    except (ValueError, RecursionError):
        return {}
    return state if isinstance(state, dict) else {}


def _is_shape(value: object) -> TypeGuard[list[int]]:
    if not isinstance(value, list) or not 0 < len(value) <= limits.DIMENSIONS:
        return False
    return all(type(size) is int and size > 0 for size in value)


def _is_block_size(value: object) -> TypeGuard[int]:
    return type(value) is int and value in _BLOCK_SIZES


def _is_table(tensor: Tensor | None, size: int) -> TypeGuard[Tensor]:
    return tensor is not None and tensor.dtype.is_floating and tensor.numel == size
