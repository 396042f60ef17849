"""Warnings about flags of `convert` that have no effect on the given checkpoint."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Set

from ckptconv.core.facts import Facts
from ckptconv.core.model import Base, Model
from ckptconv.hf.kinds import get_kind
from ckptconv.pipeline.options import ConvertOptions, Layout
from ckptconv.storage.session import ReadSession
from ckptconv.transforms import names as tensor_names
from ckptconv.warning_kinds import WarningText, make_no_effect_warning
from ckptconv.writers.formats import HF


def warn_unused_options(
    options: ConvertOptions, models: Collection[Model]
) -> Iterator[WarningText]:
    """Warn if --lora-alpha, --max-shard-size or --unwrap has no effect on the models as read."""
    kinds = {get_kind(model) for model in models}
    if options.lora_alpha is not None:
        yield from _warn_unused_alpha(options, kinds)
    if options.layout.max_shard_size != Layout().max_shard_size:
        yield from _warn_unused_shard_size(options, kinds)
    wrappers = (tensor_names.find_wrappers(model.tensors) for model in models)
    if options.naming.unwrap and not any(wrappers):
        yield make_no_effect_warning("--unwrap", "no name has a wrapper in it")


def _warn_unused_alpha(options: ConvertOptions, kinds: Set[str]) -> Iterator[WarningText]:
    if "adapter" not in kinds:
        yield make_no_effect_warning("--lora-alpha", "there are no LoRA weights")
    elif not options.merge_lora and not options.layout.format.is_transformers_aware:
        why = "nothing is merged, and no adapter's config is written"
        yield make_no_effect_warning("--lora-alpha", why)


def _warn_unused_shard_size(options: ConvertOptions, kinds: Set[str]) -> Iterator[WarningText]:
    if not options.layout.format.has_shards:
        why = "GGUF is one file, which llama-gguf-split can split"
        yield make_no_effect_warning("--max-shard-size", why)
    elif options.layout.is_one_file:
        why = "the output is one file; name a folder to get shards"
        yield make_no_effect_warning("--max-shard-size", why)
    elif kinds == {"adapter"} and options.layout.format is HF and not options.merge_lora:
        yield make_no_effect_warning("--max-shard-size", "PEFT reads an adapter only from one file")


def warn_unused_dtype(options: ConvertOptions, models: Collection[Model]) -> Iterator[WarningText]:
    """Warn if --dtype is given and no tensor is floating. Pass the transformed models."""
    tensors = (tensor for model in models for tensor in model.tensors.values())
    if options.dtype and not any(tensor.dtype.is_floating for tensor in tensors):
        why = "only floating tensors are cast, and there are none"
        yield make_no_effect_warning("--dtype", why)


def warn_unused_base(
    base: Base, options: ConvertOptions, session: ReadSession
) -> Iterator[WarningText]:
    """Warn if nothing was taken from --base. Call after planning, since a base is read lazily."""
    if session.has_opened_under(base.path):
        return
    is_in_model_card = base.hub_id is not None and options.layout.format is HF
    if not is_in_model_card:
        yield make_no_effect_warning("--base", "the output needs nothing from it")


def warn_unused_facts(facts: Facts) -> Iterator[WarningText]:
    """Warn about each --set key that was never looked up. Call after planning."""
    for key in facts.unused:
        yield make_no_effect_warning(f"--set {key}", "nothing here depends on it")
