"""Rotary position embeddings, as either version of transformers records them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gguf import MODEL_TENSOR as Role
from gguf import Keys

from ckptconv.core.arrays import from_numpy
from ckptconv.core.tensor import Tensor
from ckptconv.gguf.options import Allowed, Fields, ModelOptions
from ckptconv.gguf.settings.windows import FULL, SLIDING

_Settings = dict[str, Any]

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_PARTIAL = "partial_rotary_factor"
_QUERY_TEMPERATURE = "llama_4_scaling_beta"
_YARN_ASSUMED: Allowed = {
    "beta_fast": (None, 32),
    "beta_slow": (None, 1),
    "mscale": (None,),
    "mscale_all_dim": (None,),
    "truncate": (None, True),
}
_YARN_BETAS = {
    "beta_fast": Keys.Rope.SCALING_YARN_BETA_FAST,
    "beta_slow": Keys.Rope.SCALING_YARN_BETA_SLOW,
}
_NOT_ROTATED = 1e30  # as a frequency's divisor
_SECTIONS = 4  # of llama.cpp's positions: time, height, width, and one that Qwen lacks


@dataclass
class Rope:
    """The RoPE fields, and the tensors of each frequency's divisor."""

    fields: Fields = field(default_factory=dict)
    divisors: dict[Role, Tensor] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def build_rope(options: ModelOptions, head_size: int) -> Rope:
    family = options.family
    if not family.rope_types:
        return Rope()
    settings, fields = _read_rope_settings(options)
    rope_type = _get_rope_type(settings)
    rope_type = family.rope_aliases.get(str(rope_type), rope_type)
    options.require("rope_type", rope_type, family.rope_types)
    is_whole_head = rope_type == "proportional"
    rotated = head_size if is_whole_head else _count_rotated(options, settings, head_size)
    base = options.get("rotary_emb_base" if "rotary_pct" in family.defaults else "rope_theta")
    base = options.as_number("rope_theta", settings.get("rope_theta", base))

    scale = _SCALINGS.get(rope_type)
    rope = scale(options, {**settings, "rope_theta": base}, rotated) if scale else Rope()
    rope.fields |= {**fields, Keys.Rope.FREQ_BASE: base, Keys.Rope.DIMENSION_COUNT: rotated}
    if "mrope_section" in family.defaults:
        rope.fields[Keys.Rope.DIMENSION_SECTIONS] = _get_sections(options, settings, rotated)
    if _QUERY_TEMPERATURE in family.defaults and settings.get(_QUERY_TEMPERATURE):
        beta = options.as_number(_QUERY_TEMPERATURE, settings[_QUERY_TEMPERATURE])
        rope.fields[Keys.Attention.TEMPERATURE_SCALE] = beta
        rope.fields[Keys.Rope.SCALING_ORIG_CTX_LEN] = _get_original_length(options, settings)
    return rope


def _read_rope_settings(options: ModelOptions) -> tuple[_Settings, Fields]:
    """Return the full-attention layers' settings, and the fields for any others."""
    defaults = options.family.defaults
    old = _as_dict(options, "rope_scaling", options.get("rope_scaling"))
    new = _as_dict(options, "rope_parameters", options.get("rope_parameters"))
    new = new or defaults.get("rope_parameters", {})
    if "rope_local_base_freq" not in defaults:
        return old or new, {}
    if new.keys() - {FULL, SLIDING}:
        raise options.make_malformed_error("rope_parameters", new, "those of each type of layer")
    full = _as_dict(options, FULL, new.get(FULL)) | old
    sliding = _as_dict(options, SLIDING, new.get(SLIDING))
    options.require("rope_type of the sliding layers", _get_rope_type(sliding), ("default",))
    options.require(f"{_PARTIAL} of the sliding layers", sliding.get(_PARTIAL), (None, 1))
    if defaults["rope_local_base_freq"] is None:  # the family has one base for all layers
        base = full.get("rope_theta", options.get("rope_theta"))
        sliding_base = sliding.get("rope_theta", base)
        options.require("rope_theta of the sliding layers", sliding_base, (base,))
        return full, {}
    base = sliding.get("rope_theta", options.get("rope_local_base_freq"))
    return full, {Keys.Rope.FREQ_BASE_SWA: options.as_number("rope_theta", base)}


def _count_rotated(options: ModelOptions, settings: _Settings, head_size: int) -> int:
    option = "rotary_pct" if "rotary_pct" in options.family.defaults else _PARTIAL
    share = settings.get(_PARTIAL, options.get(option))
    if option not in options.family.defaults:
        options.require(_PARTIAL, share, (None, 1))
        share = 1
    rotated = int(head_size * options.as_number(_PARTIAL, share))
    if rotated % 2 or not 0 < rotated <= head_size:
        raise options.make_unsupported_error("a rotated size of each head", rotated, "an even one")
    return rotated


def _get_sections(options: ModelOptions, settings: _Settings, rotated: int) -> list[int]:
    """Return how many frequencies follow each of an image's axes."""
    sections = settings.get("mrope_section", options.family.defaults["mrope_section"])
    is_list = isinstance(sections, list) and len(sections) == _SECTIONS - 1
    are_counts = is_list and all(type(count) is int and count >= 0 for count in sections)
    if not are_counts or sum(sections) * 2 != rotated:
        needed = f"three numbers whose sum is {rotated // 2}"
        raise options.make_malformed_error("mrope_section", sections, needed)
    return [*sections, 0]


def _as_dict(options: ModelOptions, name: str, value: Any) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise options.make_malformed_error(name, value, "an object")
    return value or {}


def _get_rope_type(settings: _Settings) -> Any:
    return settings.get("rope_type", settings.get("type", "default"))


def _get_original_length(options: ModelOptions, settings: _Settings) -> int:
    length = options.get(_ORIGINAL_LENGTH) or settings.get(_ORIGINAL_LENGTH)
    length = length or options.get("max_position_embeddings")
    return options.as_positive_int(_ORIGINAL_LENGTH, length)


def _scale_linearly(options: ModelOptions, settings: _Settings, rotated: int) -> Rope:
    factor = options.as_number("factor", settings.get("factor"))
    return Rope({Keys.Rope.SCALING_TYPE: "linear", Keys.Rope.SCALING_FACTOR: factor})


def _scale_by_yarn(options: ModelOptions, settings: _Settings, rotated: int) -> Rope:
    family, factor = options.family, options.as_number("factor", settings.get("factor"))
    rope = Rope({Keys.Rope.SCALING_TYPE: "yarn", Keys.Rope.SCALING_FACTOR: factor})
    for name, allowed in {**_YARN_ASSUMED, **family.yarn_assumed}.items():
        if name in _YARN_BETAS and family.reads_yarn_betas and settings.get(name):
            rope.fields[_YARN_BETAS[name]] = options.as_number(name, settings[name])
        else:
            options.require(name, settings.get(name), allowed)
    rope.fields[Keys.Rope.SCALING_ORIG_CTX_LEN] = _get_original_length(options, settings)
    usual = 1 + 0.1 * math.log(max(factor, 1))
    if family.yarn_log_multiplier and settings.get("mscale") and settings.get("mscale_all_dim"):
        rope.fields[Keys.Rope.SCALING_YARN_LOG_MUL] = family.yarn_log_multiplier
        usual = 1.0
    stated = settings.get("attention_factor")
    if stated is not None and abs(options.as_number("attention_factor", stated) - usual) > 1e-6:
        raise options.make_unsupported_error("attention_factor", stated, str(usual))
    if settings.get("truncate") is False:
        rope.notes.append("llama.cpp rounds the ends of YaRN's ramp, which moves logits slightly")
    return rope


def _scale_as_llama3(options: ModelOptions, settings: _Settings, rotated: int) -> Rope:
    """Divide each frequency by `factor` if it is low, by 1 if high, and by a blend in between."""
    names = ("factor", "low_freq_factor", "high_freq_factor")
    factor, slow, fast = (options.as_number(name, settings.get(name)) for name in names)
    if fast <= slow:
        raise options.make_unsupported_error("high_freq_factor", fast, "more than low_freq_factor")
    frequencies = settings["rope_theta"] ** -(np.arange(0, rotated, 2) / rotated)
    turns = _get_original_length(options, settings) * frequencies / (2 * np.pi)
    kept = np.clip((turns - slow) / (fast - slow), 0, 1)
    return Rope(divisors={Role.ROPE_FREQS: _as_tensor(1 / (kept + (1 - kept) / factor))})


def _scale_by_longrope(options: ModelOptions, settings: _Settings, rotated: int) -> Rope:
    original = _get_original_length(options, settings)
    stated = settings.get("factor")
    factor = stated or options.get_positive_int("max_position_embeddings") / original
    growth = math.log(max(options.as_number("factor", factor), 1)) / math.log(max(original, 2))
    scale = settings.get("attention_factor") or math.sqrt(1 + growth)
    rope = Rope({Keys.Rope.SCALING_ORIG_CTX_LEN: original})
    rope.fields[Keys.Rope.SCALING_ATTN_FACTOR] = options.as_number("attention_factor", scale)
    roles = {"long_factor": Role.ROPE_FACTORS_LONG, "short_factor": Role.ROPE_FACTORS_SHORT}
    for name, role in roles.items():
        factors = settings.get(name)
        if not isinstance(factors, list) or len(factors) != rotated // 2:
            raise options.make_malformed_error(name, factors, f"{rotated // 2} numbers")
        rope.divisors[role] = _as_tensor([options.as_number(name, one) for one in factors])
    rope.notes.append(
        f"llama.cpp takes LongRoPE's long factors if its context (-c) is over {original:,}, and "
        "transformers if the text is"
    )
    return rope


def _scale_proportionally(options: ModelOptions, settings: _Settings, rotated: int) -> Rope:
    """Keep the highest frequencies of a whole head, and leave the other pairs as they are."""
    kept = int(options.as_number(_PARTIAL, settings.get(_PARTIAL, 1)) * rotated // 2)
    factor = options.as_number("factor", settings.get("factor", 1))
    divisors = np.where(np.arange(rotated // 2) < kept, factor, _NOT_ROTATED)
    return Rope(divisors={Role.ROPE_FREQS: _as_tensor(divisors)})


def _as_tensor(numbers: Any) -> Tensor:
    return from_numpy(np.array(numbers, np.float32))


_SCALINGS = {
    "linear": _scale_linearly,
    "yarn": _scale_by_yarn,
    "llama3": _scale_as_llama3,
    "longrope": _scale_by_longrope,
    "proportional": _scale_proportionally,
}
