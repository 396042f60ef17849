"""Telling quantized weights, and the scales and tables that go with them, from ordinary tensors."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ckptconv.core.tensor import Tensor
from ckptconv.patterns import Pattern

CONFIG_KEY = "quantization_config"

# How bitsandbytes, GPTQ, AWQ, HQQ, compressed-tensors, quanto and MXFP4 name a weight's codes.
_CODES = Pattern(
    r"(?P<module>.*?\.|)(weight|qweight|weight_packed|W_q|weight\._data(\._data)?|\w+_blocks)"
)
_FLOAT8_SCALE_SUFFIXES = ("_scale_inv", "_scale")  # both multiply, whatever the first one says
# These scale the activations or the cache of a float8 model, and mean nothing to a dense one.
_ACTIVATION_SCALE = Pattern(r"(.*\.)?(input_scale(_ub)?|\w*activation_scale|[kvq]_scale|kv_scale)")


def is_float8(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating and tensor.dtype.size == 1


def float8_scales(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """The name of each float8 weight that has a scale, with the name of that scale."""
    scales: dict[str, str] = {}
    for name, tensor in tensors.items():
        if not is_float8(tensor):
            continue
        for suffix in _FLOAT8_SCALE_SUFFIXES:
            if name + suffix in tensors:
                scales.setdefault(name, name + suffix)
    return scales


def activation_scales(tensors: Mapping[str, Tensor]) -> list[str]:
    return list(filter(_ACTIVATION_SCALE.fullmatch, tensors))


def without_float8_scales(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that a float8 model has in common with its dense form, in the same shapes."""
    scales = set(float8_scales(tensors).values())
    if scales:
        scales.update(activation_scales(tensors))
    return {name: tensor for name, tensor in tensors.items() if name not in scales}


def integer_parts(tensors: Mapping[str, Tensor]) -> list[str]:
    """The parts of each weight that is stored as integer codes: the codes, and their scales."""
    modules = set()
    for name, tensor in tensors.items():
        codes = _CODES.fullmatch(name)
        has_a_state = f"{name}.absmax" in tensors  # bitsandbytes can store its codes as floats
        if codes and len(tensor.shape) > 1 and (has_a_state or not tensor.dtype.is_floating):
            modules.add(codes["module"])
    if not modules:
        return []
    return [name for name in tensors if _module_among(name, modules) and not name.endswith("bias")]


def _module_among(name: str, modules: set[str]) -> bool:
    prefixes = [name[: dot.end()] for dot in re.finditer(r"\.", name)] or [""]
    return any(prefix in modules for prefix in prefixes)


def is_quantized(tensors: Mapping[str, Tensor]) -> bool:
    return any(map(is_float8, tensors.values())) or bool(integer_parts(tensors))
