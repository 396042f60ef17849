"""A LoRA adapter alone, which llama.cpp adds to its base's file as it runs."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from gguf import MODEL_TENSOR as Role
from gguf import Keys

from ckptconv.core.arrays import from_numpy
from ckptconv.core.model import Model, PrepareOptions
from ckptconv.core.tensor import Shape, Tensor
from ckptconv.errors import Suggestion, UnsupportedError, UsageError, format_names, split_error
from ckptconv.gguf import names as gguf_names
from ckptconv.gguf.architectures import ARCHITECTURES
from ckptconv.gguf.options import Fields, ModelOptions
from ckptconv.gguf.settings.network import get_head_counts
from ckptconv.hf.advice import SUGGEST_BASE
from ckptconv.hf.catalogue.model_spec import ModelSpec
from ckptconv.hf.matching import class_match
from ckptconv.hf.quantized.scaled import Scaled
from ckptconv.peft import names as peft_names
from ckptconv.peft.adapter import Adapter, Factors, parse_adapter
from ckptconv.peft.settings import LoraSettings, read_lora_settings

TYPE = "adapter"


def convert_adapter(model: Model, options: ModelOptions, preparation: PrepareOptions) -> Model:
    """Give llama.cpp's names and fields to an adapter that is in the form that PEFT saves."""
    settings = read_lora_settings(model, preparation)
    try:
        settings.require_plain_lora()
        settings.require_unchanged_base()
    except UnsupportedError as error:  # whose suggestion doesn't suit a .gguf
        raise UnsupportedError(split_error(error)[0]) from None
    adapter = parse_adapter(model)
    _require_only_factors(model, adapter, preparation)
    _require_right_base(adapter, options)

    alphas = [_compute_alpha(pair, settings) for pair in adapter.factors]
    alpha = max(alphas) if max(alphas) > 0 else 1.0  # llama.cpp takes 0 for "not given"
    tensors: dict[str, Tensor] = {}
    for pair, own_alpha in zip(adapter.factors, alphas, strict=True):
        if own_alpha != alpha:  # a file has one alpha for all its tensors
            ratio = from_numpy(np.full((1, 1), own_alpha / alpha, np.float32))
            pair = replace(pair, b=Scaled(pair.b, ratio, (pair.b.shape[0], pair.b.shape[1])))
        tensors |= _translate_factors(pair, options, preparation)
    fields: Fields = {
        Keys.General.ARCHITECTURE: options.family.architecture,
        Keys.General.TYPE: TYPE,
        Keys.Adapter.TYPE: "lora",
        Keys.Adapter.LORA_ALPHA: alpha,
    }
    model = model.with_replacements(dict.fromkeys(model.tensors, tensors))
    return replace(model, gguf_fields=fields)


def _compute_alpha(pair: Factors, settings: LoraSettings) -> float:
    """Return the alpha that gives this pair's scale when it is divided by the rank."""
    alpha, rank = settings.find_pattern_alpha(pair.module), pair.a.shape[0]
    return float(round(settings.scale(settings.alpha if alpha is None else alpha, rank) * rank, 9))


def _require_only_factors(model: Model, adapter: Adapter, preparation: PrepareOptions) -> None:
    others = [name for name in model.tensors if not peft_names.FACTOR.fullmatch(name)]
    if others or not adapter.factors:
        shown = format_names(map(peft_names.strip_peft_name, others), 2)
        raise _make_merge_error(model.label, f"more than LoRA's factors ({shown})", preparation)
    for pair in adapter.factors:
        if pair.is_embedding or pair.depth or not len(pair.a.shape) == len(pair.b.shape) == 2:
            raise _make_merge_error(model.label, f"an update to {pair.module}", preparation)


def _require_right_base(adapter: Adapter, options: ModelOptions) -> None:
    """Raise unless some class of the base's config has every adapted weight, in its shape."""
    specs = class_match.list_candidate_specs(options.whole_config)
    for pair in adapter.factors:
        name, shape = f"{pair.module}.weight", (pair.b.shape[0], pair.a.shape[1])
        has_place = gguf_names.find_place(name, ARCHITECTURES[options.family.architecture])
        if has_place and not any(_has_weight(spec, pair.module, shape) for spec in specs):
            raise UsageError(
                f"{options.label} changes {name}, of the shape {list(shape)}, and the base "
                "has no such weight. Pass --base with the model that training started from."
            )


def _has_weight(spec: ModelSpec, module: str, shape: Shape) -> bool:
    name = f"{module}.weight"
    wanted = spec.tensor_spec(name)
    if wanted is None or spec.is_past_last_layer(name):
        return False
    return wanted.admits(shape[::-1] if spec.is_stored_transposed(module) else shape)


def _translate_factors(
    pair: Factors, options: ModelOptions, preparation: PrepareOptions
) -> dict[str, Tensor]:
    """Rearrange B as the weight's rows are, and A as its columns."""
    architecture, heads = ARCHITECTURES[options.family.architecture], get_head_counts(options)
    place = gguf_names.find_place(f"{pair.module}.weight", architecture)
    may_be_tied = options.whole_config.values.get("tie_word_embeddings") is not False
    has_place = place and place.role in architecture.adaptable
    if not place or not has_place or (place.role == Role.OUTPUT and may_be_tied):
        raise _make_merge_error(options.label, f"an update to {pair.module}", preparation)
    role, a, b = place.role, pair.a, pair.b
    if role in architecture.row_orders:
        b = architecture.row_orders[role](b, heads)
    if role in architecture.column_orders:
        a = architecture.column_orders[role](a, heads)
    parts = architecture.splits[role](b, heads) if role in architecture.splits else {role: b}
    tensors: dict[str, Tensor] = {}
    for own_role, own_b in parts.items():
        name = gguf_names.make_name(own_role, place.layer)
        tensors |= {f"{name}.lora_a": a, f"{name}.lora_b": own_b}
    return tensors


def _make_merge_error(label: str, what: str, preparation: PrepareOptions) -> UsageError:
    base_flag = [] if preparation.base and preparation.base.tensors() else SUGGEST_BASE.flags
    return UsageError(
        f"{label} has {what}, which llama.cpp cannot take from an adapter.",
        [Suggestion("Merge it into the model that it adapts:", ["--merge-lora", *base_flag])],
    )
