"""Merging a LoRA adapter into its base: W + scale * B @ A."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptconv.core import dtypes
from ckptconv.core.model import Base, Model
from ckptconv.core.tensor import Tensor
from ckptconv.errors import UsageError, damaged, listing
from ckptconv.formats.text import read_json
from ckptconv.hf import files as hf_files
from ckptconv.hf import peft_names
from ckptconv.hf.kinds import with_its_kind
from ckptconv.hf.peft_lora import Factors, factors_of, is_number, settings_of, unsupported_variant
from ckptconv.hf.peft_names import FACTOR, plain_name
from ckptconv.hf.prefixes import aligned
from ckptconv.transforms.cast import Cast
from ckptconv.transforms.lora_sum import LoraSum

_VARIANTS = re.compile(
    r"use_(?!rslora)\w+|lora_bias|target_parameters|layer_replication|trainable_token_indices"
    r"|alora_invocation_tokens|megatron_config|(?!loftq|eva|corda|lora_ga)\w+_config"
)
# These start from a changed base, which the adapter's file doesn't hold.
_CHANGES_THE_BASE = re.compile(r"pissa.*|olora|corda|loftq|lora_ga")
_SIMPLE_PATTERN = re.compile(r"[\w.^$|\\\[\]()+*?:-]{1,500}")
_NESTED_REPEAT = re.compile(r"\)[+*]")


def merge(
    model: Model, base: Base | None, alpha: float | None, dtype: dtypes.DType | None
) -> Model:
    if model.kind != "adapter":
        return model.warned(f"{model.label} holds no LoRA weights, so there is nothing to merge.")
    settings, factors = settings_of(model, alpha), factors_of(model)
    _refuse_variants(model, settings)
    tensors = _without_adapter(model, base, factors, settings)
    missing = [plain for name in model.absent if (plain := plain_name(name)) not in tensors]
    if missing := missing + [f"{m}.weight" for m in factors if f"{m}.weight" not in tensors]:
        lacks = f"{base.label} lacks" if base else f"{model.label} doesn't hold"
        raise UsageError(
            f"{lacks} the weights that the adapter changes ({listing(missing, 3)}). "
            "Pass --base with the model that training started from."
        )
    any_transposed = any(
        not pair.is_embedding
        and tensors[f"{module}.weight"].shape == pair.shape[::-1] != pair.shape
        for module, pair in factors.items()
    )
    config = model.assets.get(hf_files.CONFIG) or (
        base.assets.get(hf_files.CONFIG) if base else None
    )
    is_gpt2 = config is not None and read_json(config).get("model_type") == "gpt2"
    for module, pair in factors.items():
        name, weight = f"{module}.weight", tensors[f"{module}.weight"]
        # GPT-2's Conv1D stores [in, out]. Only a square weight leaves any doubt.
        is_conv1d = (is_gpt2 or any_transposed) and module.rpartition(".")[2].startswith("c_")
        transposed = pair.is_embedding or (
            is_conv1d or settings.get("fan_in_fan_out") is True
            if weight.shape == pair.shape == pair.shape[::-1]
            else weight.shape != pair.shape
        )
        _check_fit(model, name, weight, pair, transposed)
        total = LoraSum(weight, pair.a, pair.b, _scale(model, module, pair, settings), transposed)
        target = dtype or weight.dtype
        tensors[name] = (
            total if target == total.dtype else Cast(total, target, f"{model.label}: {name}")
        )
    assets = {
        n: a
        for n, a in model.assets.items()
        if n not in (hf_files.ADAPTER_CONFIG, hf_files.VERL_LORA)
    }
    successors = {name: _successor(name, tensors) for name in model.tensors}
    merged = model.regrouped(successors).with_tensors(tensors)
    merged = replace(merged, assets=assets, absent={}, trained=None, lacks_frozen=False)
    return with_its_kind(merged).noted(
        f"merged LoRA into {len(factors):,} weights, with alpha {settings['lora_alpha']:g}"
    )


def _successor(name: str, merged: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensor of the merged model that one of the adapter's has gone into."""
    factor = FACTOR.fullmatch(name)
    target = plain_name(f"{factor['module']}.weight" if factor else name)
    return {target: merged[target]}


def _without_adapter(
    model: Model, base: Base | None, factors: Mapping[str, Factors], settings: Mapping[str, Any]
) -> dict[str, Tensor]:
    """Every other tensor of an adapter replaces the base's."""
    names = sorted(model.tensors, key=lambda name: peft_names.ORIGINAL not in name)
    own = {plain_name(name): model.tensors[name] for name in names if not FACTOR.fullmatch(name)}
    targets = [f"{module}.weight" for module in factors]
    if all(name in own for name in targets) and not model.absent and not model.lacks_frozen:
        return own
    if _CHANGES_THE_BASE.fullmatch(start := str(settings.get("init_lora_weights"))):
        raise unsupported_variant(model, f"init_lora_weights={start}")
    theirs = aligned(base.tensors(), targets) if base else {}
    if model.role == "critic" or "score.weight" in own:
        theirs = {
            n: t for n, t in theirs.items() if n not in ("lm_head.weight", "embed_out.weight")
        }
    return theirs | own


def _refuse_variants(model: Model, settings: Mapping[str, Any]) -> None:
    if settings.get("peft_type", "LORA") != "LORA" or not peft_names.has_lora(model.tensors):
        raise unsupported_variant(model, f"peft_type {settings.get('peft_type')}")
    for key, value in settings.items():
        if value and _VARIANTS.fullmatch(key):
            raise unsupported_variant(model, key)


def _check_fit(model: Model, name: str, weight: Tensor, pair: Factors, transposed: bool) -> None:
    if len(pair.a.shape) != 2 or len(pair.b.shape) != 2:
        raise unsupported_variant(model, f"a convolution, {name}")
    if not weight.dtype.is_floating or weight.dtype.size < 2:
        raise unsupported_variant(model, f"a quantized base, {name} being {weight.dtype}")
    if weight.shape != (pair.shape[::-1] if transposed else pair.shape):
        raise UsageError(
            f"{model.label}: the adapter for {name} has the shape {list(pair.shape)}, and the base "
            f"{list(weight.shape)}. Pass --base with the model that training started from."
        )


def _scale(model: Model, module: str, pair: Factors, settings: Mapping[str, Any]) -> float:
    patterns = settings.get("alpha_pattern") or {}
    if not isinstance(patterns, dict) or not all(map(is_number, patterns.values())):
        raise damaged(model.label, "the alpha_pattern of its adapter_config.json is malformed")
    matching = (alpha for key, alpha in patterns.items() if _matches(model, key, module))
    alpha: float = next(matching, settings["lora_alpha"])
    return alpha / (math.sqrt(pair.rank) if settings.get("use_rslora") else pair.rank)


def _matches(model: Model, pattern: str, module: str) -> bool:
    """PEFT takes the key for a regular expression. One that could run for long is refused."""
    repeats, choices = len(re.findall(r"[+*]", pattern)), len(re.findall(r"[?|]", pattern))
    is_simple = _SIMPLE_PATTERN.fullmatch(pattern) and not _NESTED_REPEAT.search(pattern)
    try:
        if is_simple and repeats <= 3 and choices <= 10:
            return re.match(rf"(.*\.)?({pattern})$", module[-200:]) is not None
    except re.error:
        pass
    raise unsupported_variant(model, f"the alpha_pattern {pattern[:80]}")
