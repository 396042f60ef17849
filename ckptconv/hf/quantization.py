"""Detection of quantized weights, and of the scales and tables that go with them."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ckptconv.core.tensor import Tensor

CONFIG_KEY = "quantization_config"

# How bitsandbytes, GPTQ, AWQ, HQQ, compressed-tensors, quanto and MXFP4 name quantized values.
_QUANTIZED_WEIGHT = re.compile(
    r"(?P<module>.*?\.|)(weight|qweight|weight_packed|W_q|weight\._data(\._data)?|\w+_blocks)"
)
_MXFP4_SUFFIX = "_blocks"
_FLOAT8_SCALE_SUFFIXES = ("_scale_inv", "_scale")  # both multiply, whatever the first one says
# These scale the activations or the cache of a float8 model, and mean nothing to a dense one.
_ACTIVATION_SCALE = re.compile(
    r"(.*\.)?(input_scale(_ub)?|\w*activation_scale|[kvq]_scale|kv_scale)"
)
_SCALE = re.compile(r"scale|zero_point|absmax|qzeros")


def is_float8(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating and tensor.dtype.size == 1


def find_float8_scales(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Map the name of each scaled float8 weight to the name of its scale."""
    scales: dict[str, str] = {}
    for name, tensor in tensors.items():
        if not is_float8(tensor):
            continue
        for suffix in _FLOAT8_SCALE_SUFFIXES:
            if name + suffix in tensors:
                scales.setdefault(name, name + suffix)
    return scales


def list_activation_scales(tensors: Mapping[str, Tensor]) -> list[str]:
    return list(filter(_ACTIVATION_SCALE.fullmatch, tensors))


def without_float8_scales(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors that a float8 model shares, by name and shape, with its dense form."""
    scales = set(find_float8_scales(tensors).values())
    if scales:
        scales.update(list_activation_scales(tensors))
    return {name: tensor for name, tensor in tensors.items() if name not in scales}


def group_scales_by_weight(tensors: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """Map the name of each quantized weight to the tensors needed to dequantize it."""
    by_module = _group_by_module(tensors)
    scales = {name: [scale] for name, scale in find_float8_scales(tensors).items()}
    for parts in by_module.values():
        weights = list(filter(_QUANTIZED_WEIGHT.fullmatch, parts))
        scales |= {name: [part for part in parts if part not in weights] for name in weights}
    return scales


def list_int_quantized(tensors: Mapping[str, Tensor]) -> list[str]:
    """Return the names of all integer-quantized weights and of their scales."""
    return [name for parts in _group_by_module(tensors).values() for name in parts]


def list_packed_codes(tensors: Mapping[str, Tensor]) -> list[str]:
    """List the tensors whose bytes are 4-bit codes, though their dtype is floating."""
    return [name for name in tensors if f"{name}.absmax" in tensors]


def to_dense_names(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Replace each quantized weight's tensors with one `weight`. Only its name is valid."""
    by_module = _group_by_module(tensors)
    parts = {name for names in by_module.values() for name in names}
    dense = {name: tensor for name, tensor in tensors.items() if name not in parts}
    for module, names in by_module.items():
        blocks = [name for name in names if name.endswith(_MXFP4_SUFFIX)]
        experts = [name.removesuffix(_MXFP4_SUFFIX) for name in blocks]
        dense |= dict.fromkeys(experts or [f"{module}weight"], tensors[names[0]])
    return dense


def _group_by_module(tensors: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """Return the tensor names of each integer-quantized module, by its path with a trailing dot."""
    by_module: dict[str, list[str]] = {}
    for name, tensor in tensors.items():
        match = _QUANTIZED_WEIGHT.fullmatch(name)
        has_quant_state = f"{name}.absmax" in tensors  # bitsandbytes can pack into float dtypes
        if match and len(tensor.shape) > 1 and (has_quant_state or not tensor.dtype.is_floating):
            by_module[match["module"]] = []
    for name in tensors if by_module else ():
        prefixes = [name[: dot.end()] for dot in re.finditer(r"\.", name)] or [""]
        modules = [prefix for prefix in prefixes if prefix in by_module]
        if modules and not name.endswith("bias"):
            by_module[modules[-1]].append(name)
    return by_module


def is_scale(name: str) -> bool:
    """Return whether a name looks like that of a quantized weight's scale."""
    return bool(_SCALE.search(name.rpartition(".")[2]))


def is_quantized(tensors: Mapping[str, Tensor]) -> bool:
    return any(map(is_float8, tensors.values())) or bool(list_int_quantized(tensors))
