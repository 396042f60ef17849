"""The dense form of a quantized model."""

from __future__ import annotations

from collections.abc import Mapping

from ckptconv.core import dtypes
from ckptconv.core.model import Base, Model
from ckptconv.core.tensor import Tensor
from ckptconv.formats.records import get_fields, get_nested
from ckptconv.hf import quantization
from ckptconv.hf.config import Config, read_config
from ckptconv.hf.quantized import float8, four_bit
from ckptconv.hf.quantized.four_bit import FourBitWeight


def dequantize(model: Model, config: Config | None) -> Model:
    """Return the model with its float8 and 4-bit weights as values. Other codes stay."""
    weights = four_bit.find_weights(model.tensors, model.label, config)
    if weights:
        note = f"dequantized {len(weights):,} 4-bit weights"
        model = replace_codes(model, weights).with_notes(note)
    has_float8 = any(map(quantization.is_float8, model.tensors.values()))
    return float8.dequantize(model, config) if has_float8 else model


def dequantize_base(base: Base) -> tuple[Mapping[str, Tensor], list[FourBitWeight]]:
    """Return a base's dense tensors, and those of them that it stores in 4 bits."""
    config = read_config(base.assets)
    weights = four_bit.find_weights(base.tensors(), base.label, config)
    model = replace_codes(Model(base.tensors(), base.label), weights)
    return dequantize(model, config).tensors, list(weights.values())


def to_dense_shapes(
    tensors: Mapping[str, Tensor], label: str, config: Config | None
) -> dict[str, Tensor]:
    """Return tensors that have the dense model's names and shapes, as far as those are known."""
    model = replace_codes(Model(tensors, label), four_bit.find_weights(tensors, label, config))
    return quantization.without_float8_scales(model.tensors)


def replace_codes(model: Model, weights: Mapping[str, FourBitWeight]) -> Model:
    new_by_old_name: dict[str, Mapping[str, Tensor]] = {}
    for name, weight in weights.items():
        replacement = {name: weight.dense}
        new_by_old_name |= {name + suffix: replacement for suffix in weight.parts}
    return model.with_replacements(new_by_old_name)


def get_compute_dtype(config: Config | None) -> dtypes.DType:
    """Return the dtype that a quantized model computes in, which is the one to dequantize it to."""
    values = config.values if config else {}
    stated = values.get("dtype") or values.get("torch_dtype")
    return four_bit.DENSE_DTYPES.get(str(stated), dtypes.BFLOAT16)


def count_parameters(model: Model) -> int:
    """Count a model's weights, and not the bytes and scales that store them."""
    if not quantization.is_quantized(model.tensors):
        return model.parameters
    weights = four_bit.find_stored_weights(model.tensors, model.label)
    tensors = quantization.without_float8_scales(replace_codes(model, weights).tensors)
    bits = _get_bits(read_config(model.assets))
    packed = quantization.group_scales_by_weight(tensors) if bits else {}
    counts = {tensor: tensor.numel for tensor in tensors.values()}
    for name, scales in packed.items():
        counts |= {tensors[scale]: 0 for scale in scales}
        counts[tensors[name]] = tensors[name].nbytes * 8 // (bits or 8)
    return sum(counts.values())


def describe_quantization(config: Config) -> str | None:
    """Describe a config's quantization, as in "bitsandbytes, nf4" or "gptq, 4 bits"."""
    scheme = _get_scheme(config)
    if not scheme:
        return None
    bits = _get_bits(config)
    width = f"{bits} bits" if bits else None
    kind = scheme.get("bnb_4bit_quant_type") if scheme.get("load_in_4bit") else width
    words = [scheme.get("quant_method") or "unknown", kind]
    return ", ".join(str(word)[:60] for word in words if word)


def _get_scheme(config: Config | None) -> dict[str, object]:
    parts = (config, config.text) if config else ()
    schemes = (get_fields(part.values.get(quantization.CONFIG_KEY)) for part in parts)
    return next(filter(None, schemes), {})


def _get_bits(config: Config | None) -> int | None:
    scheme = _get_scheme(config)
    groups = get_fields(scheme.get("config_groups")).values()  # of compressed-tensors
    stated = [get_nested(group, "weights", "num_bits") for group in groups]
    stated += [scheme.get("bits"), 8 if scheme.get("load_in_8bit") else None]
    return next((bits for bits in stated if type(bits) is int and 0 < bits <= 8), None)
