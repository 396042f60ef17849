"""Dequantization of float8 weights with per-tensor, per-row or per-block scales."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

from ckptconv.core import stacking
from ckptconv.core.left_out import Reason
from ckptconv.core.model import Model
from ckptconv.core.tensor import Tensor
from ckptconv.errors import UnsupportedError, format_names
from ckptconv.formats.records import get_fields, get_nested
from ckptconv.hf import quantization
from ckptconv.hf.config import Config
from ckptconv.hf.quantized.scaled import Scaled

_ACTIVATION_SCALES = Reason(
    "scales of float8 activations, which a dense model doesn't have", is_warning=False
)
_BLOCK_TEXT = re.compile(r"([0-9]{1,9})x([0-9]{1,9})")  # as older compressed-tensors write it


def dequantize(model: Model, config: Config | None) -> Model:
    """Return the model with each scaled float8 weight in float32. Raise for unsupported scales."""
    scales = quantization.find_float8_scales(model.tensors)
    _reject_unknown_scales(model, scales)
    _require_scales(model, config)
    if not scales:
        return model
    block = _get_block_size(config)
    new_by_old_name = {}
    for name, scale_name in scales.items():
        dense = _apply_scales(model.tensors[name], model.tensors[scale_name], block)
        if dense is None:
            raise UnsupportedError(
                f"{model.label}: it is not clear which elements of {name} each of {scale_name} "
                "applies to. Pass a --base whose config has weight_block_size, or leave out "
                "--dtype."
            )
        new_by_old_name[name] = new_by_old_name[scale_name] = {name: dense}
    model = model.with_replacements(new_by_old_name)
    model = model.without(quantization.list_activation_scales(model.tensors), _ACTIVATION_SCALES)
    return model.with_notes(f"applied the scales of {len(scales):,} float8 weights")


def _require_scales(model: Model, config: Config | None) -> None:
    """Raise if the config says that float8 weights are scaled, and one has lost its scale."""
    if config is None or quantization.CONFIG_KEY not in config.values:
        return
    with_scales = {name.rpartition(".")[0] for name in model.tensors if quantization.is_scale(name)}
    unscaled = [
        name
        for name, tensor in model.tensors.items()
        if quantization.is_float8(tensor) and name.rpartition(".")[0] not in with_scales
    ]
    if unscaled:
        raise UnsupportedError(
            f"{model.label} has float8 weights without their scales ({format_names(unscaled, 3)}), "
            "so they cannot be used. Convert the checkpoint that has the scales."
        )


def _reject_unknown_scales(model: Model, scales: Mapping[str, str]) -> None:
    """Raise if a float8 tensor has an unsupported scale or zero point: it would come out wrong."""
    quantized = [name for name, tensor in model.tensors.items() if quantization.is_float8(tensor)]
    modules = {name.rpartition(".")[0] for name in quantized}
    known = {*scales.values(), *quantization.list_activation_scales(model.tensors)}
    for name in model.tensors:
        module = name.rpartition(".")[0]
        is_in_float8_module = module in modules or module.rpartition(".")[0] in modules
        if quantization.is_scale(name) and is_in_float8_module and name not in known:
            raise UnsupportedError(
                f"{model.label} is quantized to float8 with scales ({name}) of a kind that "
                "ckptconv cannot apply. Leave out --dtype, or dequantize it first."
            )


def _get_block_size(config: Config | None) -> tuple[int, int] | None:
    """Return the one block size that the config states, as DeepSeek or compressed-tensors does."""
    scheme = get_fields(config.values.get(quantization.CONFIG_KEY)) if config else {}
    groups = get_fields(scheme.get("config_groups")).values()
    stated = [get_nested(group, "weights", "block_structure") for group in groups]
    blocks = set(filter(None, map(_parse_block, [scheme.get("weight_block_size"), *stated])))
    return blocks.pop() if len(blocks) == 1 else None


def _parse_block(value: object) -> tuple[int, int] | None:
    if isinstance(value, str) and (match := _BLOCK_TEXT.fullmatch(value)):
        value = list(map(int, match.groups()))
    if not isinstance(value, list) or len(value) != 2:
        return None
    return (value[0], value[1]) if all(type(size) is int and size > 0 for size in value) else None


def _apply_scales(
    quantized: Tensor, scales: Tensor, stated_block: tuple[int, int] | None
) -> Tensor | None:
    """Return the scaled weight, or None if the scales' shape doesn't say what they apply to."""
    if not quantized.numel or not scales.numel:
        return None
    if scales.numel == 1:
        width = quantized.shape[-1] if quantized.shape else 1
        as_matrix = stacking.reshape(quantized, (quantized.numel // width, width))
        whole = Scaled(as_matrix, stacking.reshape(scales, (1, 1)), (quantized.numel, width))
        return stacking.reshape(whole, quantized.shape)
    if len(quantized.shape) == 3 and scales.shape[0] == quantized.shape[0]:  # fused experts
        return _apply_expert_scales(quantized, scales, stated_block)
    if scales.shape == quantized.shape[:1]:
        scales = stacking.reshape(scales, (scales.numel, 1))
    if len(quantized.shape) != 2 or len(scales.shape) != 2:
        return None
    stated = stated_block or (None, None)
    block_rows, block_columns = map(_infer_block_length, quantized.shape, scales.shape, stated)
    if not block_rows or not block_columns:
        return None
    return Scaled(quantized, scales, (block_rows, block_columns))


def _apply_expert_scales(
    quantized: Tensor, scales: Tensor, stated_block: tuple[int, int] | None
) -> Tensor | None:
    experts = []
    for number in range(quantized.shape[0]):
        expert = stacking.select_row(quantized, number)
        dense = _apply_scales(expert, stacking.select_row(scales, number), stated_block)
        if dense is None:
            return None
        experts.append(dense)
    return stacking.stack(experts)


def _infer_block_length(length: int, blocks: int, stated: int | None) -> int | None:
    """Return how many elements share a scale, if it is clear: 200 may be 2 * 100 or 128 + 72."""
    if stated and math.ceil(length / stated) == blocks:
        return min(stated, length)
    if length % blocks:
        return None
    block_length = length // blocks
    is_power_of_two = block_length & (block_length - 1) == 0
    return block_length if blocks == 1 or is_power_of_two else None
