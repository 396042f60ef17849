"""The steps from a training state dict to what save_pretrained would have written."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from ckptconv.core.left_out import TRAINING_STATE, Reason
from ckptconv.core.model import Base, Model, PrepareOptions
from ckptconv.errors import Suggestion, UsageError
from ckptconv.hf import files as hf_files
from ckptconv.hf import quantization
from ckptconv.hf.advice import SUGGEST_BASE, SUGGEST_SKIPPING_CHECK, SUGGEST_WEIGHTS_ONLY
from ckptconv.hf.catalogue import key_mapping
from ckptconv.hf.catalogue.model_spec import ModelSpec
from ckptconv.hf.catalogue.rules import Rule
from ckptconv.hf.config import Config, find_config, read_base_config
from ckptconv.hf.folder import assets, loading
from ckptconv.hf.kinds import get_kind
from ckptconv.hf.matching import (
    base_views,
    class_match,
    critic,
    name_check,
    precision,
    ties,
    unchecked_names,
)
from ckptconv.hf.matching.class_match import ClassMatch
from ckptconv.hf.matching.identify import Identity, identify, make_mismatch_error
from ckptconv.warning_kinds import Warn

_CONSTANTS = Reason("constants that transformers computes", is_warning=False)
_AVERAGING_COUNTER = "n_averaged"  # of torch's AveragedModel, which SWA and EMA wrap a model in
_WRAPPER_TENSORS = Reason("the wrapper's own, and no part of the model inside it")
# Multi-token prediction layers. transformers ignores them, and vLLM and SGLang use them.
_MTP_LAYER = re.compile(r"(.*\.)?(mtp|nextn)\w*\..*")


def prepare_model(model: Model, preparation: PrepareOptions) -> Model:
    """Give a whole model the names, config and other files that from_pretrained expects."""
    config = find_config(model, preparation.base)
    if config is None:
        return _prepare_without_config(model)

    model, config = critic.as_classifier(model, config)
    model = drop_averaging_counter(model)
    head_names = hf_files.VALUE_HEAD_TENSORS
    value_head = {name: tensor for name, tensor in model.tensors.items() if name in head_names}
    if value_head:  # no class has it, so it is set aside while the names are checked
        rest = [name for name in model.tensors if name not in value_head]
        note = f"the value head is in {hf_files.VALUE_HEAD}; --with-value makes a critic of it"
        model = model.split({"rest": rest, "head": value_head})["rest"].with_notes(note)
    model, config = _check_and_rename(model, config, preparation)
    return assets.add_assets(model.with_tensors(value_head), config, preparation)


def drop_averaging_counter(model: Model) -> Model:
    return model.without(model.tensors.keys() & {_AVERAGING_COUNTER}, TRAINING_STATE)


def _prepare_without_config(model: Model) -> Model:
    if get_kind(model) == "transformers":
        problem = f"{model.label} has no config.json, which from_pretrained needs."
        raise UsageError(problem, [SUGGEST_BASE, SUGGEST_WEIGHTS_ONLY])
    return assets.add_descriptive_config(model)


def _check_and_rename(
    model: Model, config: Config, preparation: PrepareOptions
) -> tuple[Model, Config]:
    """Check the tensors against their class, and name them as save_pretrained would.

    A quantized model keeps its names, since no rule knows what to do with the scales.
    """
    if quantization.is_quantized(model.tensors):
        _require_quantization_config(model, config)
    if quantization.list_int_quantized(model.tensors):
        unchecked_names.require_every_module(model, config, preparation.facts)
        return _drop_restored_ties(model, config), config
    identity = identify(model, config, preparation, SUGGEST_SKIPPING_CHECK)
    if identity is None:
        return _check_without_catalogue(model, config, preparation), config

    match = identity.fit
    model = identity.record_on(remove_wrapper(model, match.wrapper))
    if identity.must_stay_unchanged:
        return _drop_restored_ties(model, config), config
    model = model.with_notes(*match.corrections)
    declaration = {"architectures": [match.spec.name]}
    if quantization.is_quantized(model.tensors):  # so it has float8 weights
        config = match.spec.config.updated(declaration)
        return _drop_restored_ties(model, config), config

    model = model.with_notes(*_describe_changes(model, match))
    model, config = ties.without_tied(apply_memory_names(model, match), match.spec)
    model = _apply_disk_names(model, identity, preparation)
    return _add_mtp_layers(model, identity, preparation.base), config.updated(declaration)


def _require_quantization_config(model: Model, config: Config) -> None:
    """Raise if there is none, since from_pretrained would load quantized values as weights."""
    is_described = any(quantization.CONFIG_KEY in part.values for part in (config, config.text))
    has_scales = any(quantization.group_scales_by_weight(model.tensors).values())
    if is_described or config.was_saved_with(model) or not has_scales:
        return
    purpose = "Name the quantized model that training started from:"
    suggestion = replace(SUGGEST_BASE, purpose=purpose)
    if quantization.find_float8_scales(model.tensors):
        suggestion = Suggestion("To apply their scales:", ["--dtype", "bfloat16"])
    raise UsageError(
        f"{model.label} has quantized weights, and its config has no {quantization.CONFIG_KEY}, "
        "so from_pretrained would load them as ordinary ones.",
        [suggestion, SUGGEST_WEIGHTS_ONLY],
    )


def _describe_changes(model: Model, match: ClassMatch) -> Iterator[str]:
    """Yield a note if the class changes, and one for each tied name that is saved as its owner."""
    declared, actual = match.spec.config.architecture, match.spec.name
    if not model.architecture and declared not in ("", actual):
        yield f"changed the config's class from {declared} to {actual}, to suit the tensors"
    given = match.converted.tensors
    for name, owner in ties.map_owners(match.spec).items():
        if name in given and owner not in given:
            yield f"{name} is written as {owner}, to which the config ties it"


def remove_wrapper(model: Model, wrapper: str) -> Model:
    if not wrapper:
        return model
    outside = [name for name in model.tensors if not name.startswith(wrapper)]
    model = model.without(outside, _WRAPPER_TENSORS)
    model = model.renamed(lambda name: name.removeprefix(wrapper))
    return model.with_notes(f"removed {wrapper} from the names")


def apply_memory_names(model: Model, match: ClassMatch) -> Model:
    """Return the model as its class holds it in memory, less what save_pretrained never writes."""
    spec = match.spec
    model = model.with_replacements(match.converted.new_by_old_name).with_tensors(match.tensors)
    computed = [name for name in model.tensors if name_check.CONSTANT_BUFFER.fullmatch(name)]
    computed = [name for name in computed if not spec.has(name)]
    unsaved = [name for name in spec.model_class.unsaved if name in model.tensors]
    return model.without(computed + unsaved, _CONSTANTS)


def _apply_disk_names(model: Model, identity: Identity, preparation: PrepareOptions) -> Model:
    """Rename as save_pretrained does, provided that loading restores the names.

    The result also records which of its tensors a cast should leave in float32.
    """
    spec = identity.fit.spec
    rules_used = _list_rules_used(model, identity, preparation.base)
    float32_names = precision.list_kept_in_float32(model.tensors, spec, preparation.dtype)

    saved = key_mapping.to_disk_names(model.tensors, spec, rules_used)
    loaded = key_mapping.to_memory_names(saved.tensors, spec)
    if saved.conversion_errors or loaded.tensors.keys() != model.tensors.keys():
        model = model.with_warnings(Warn.VERSION_5_NAMES(model=model.label))
        return replace(model, kept_in_float32=frozenset(float32_names))
    if saved.tensors.keys() != model.tensors.keys() and not model.is_from_save_pretrained:
        model = model.with_notes("gave the tensors the names that save_pretrained gives them")
    kept = frozenset(name for old in float32_names for name in saved.new_by_old_name[old])
    return replace(model.with_replacements(saved.new_by_old_name), kept_in_float32=kept)


def _list_rules_used(model: Model, identity: Identity, base: Base | None) -> set[Rule] | None:
    """Return the rules that loading the source and the base takes, or None if neither shows any.

    A state dict from memory takes none, and so says nothing about the layout on disk.
    """
    own = identity.fit.converted.rules_used
    if not identity.base:
        return own if own or identity.fit.spec.config.was_saved_with(model) else None
    # A text model that was trained apart from its multimodal base doesn't get the base's prefix.
    is_whole = identity.fit.spec.config.model_type == _read_model_type(base)
    return own | {rule for rule in identity.base.rules_used if is_whole or rule.kind != "prefix"}


def _read_model_type(base: Base | None) -> str | None:
    config = read_base_config(base)
    return config.model_type if config else None


def _add_mtp_layers(model: Model, identity: Identity, base: Base | None) -> Model:
    """Copy the base's multi-token prediction layers, which training never loaded."""
    spec = identity.fit.spec
    base_config = read_base_config(base)
    is_of_same_class = base_config is not None and base_config.architecture == spec.name
    if not base or not identity.base or not is_of_same_class:
        return model
    carried = {
        name: tensor
        for name, tensor in identity.base.unused.items()
        if name not in model.tensors and _is_mtp_layer(name, spec)
    }
    if not carried:
        return model
    if quantization.is_quantized(carried):
        return model.with_warnings(Warn.QUANTIZED_MTP(base=base.label))
    note = f"carried over {len(carried):,} tensors of {base.label} that transformers ignores"
    return model.with_tensors(carried).with_notes(note)


def _is_mtp_layer(name: str, spec: ModelSpec) -> bool:
    if not spec.ignored.search(name):
        return False
    return bool(_MTP_LAYER.fullmatch(name)) or spec.is_past_last_layer(name)


def _drop_restored_ties(model: Model, config: Config) -> Model:
    """Drop the tied names, such as lm_head.weight, that the reader added to those in the files."""
    spec = loading.find_declared_spec(config)
    owners = loading.map_tie_owners(spec, model) if spec else {}
    tensors = model.tensors
    present = [name for name in owners if name in tensors]
    tied = [name for name in present if tensors[name] is tensors.get(owners[name])]
    return model.without(tied, ties.TIED)


def _check_without_catalogue(model: Model, config: Config, preparation: PrepareOptions) -> Model:
    """Check a model with custom code, or a type newer than the catalogue, against its base."""
    base = preparation.base
    if not base or not base.tensors() or _read_model_type(base) != config.model_type:
        unchecked_names.require_no_wrapper(model, config, preparation.facts)
        return model
    base_tensors = quantization.without_float8_scales(base.tensors())
    for wrapper in class_match.find_wrapper_prefixes(model.tensors):
        is_only_wrapped = all(wrapper + name in model.tensors for name in base_tensors)
        if is_only_wrapped and not any(name in model.tensors for name in base_tensors):
            model = remove_wrapper(model, wrapper)
            break
    own = quantization.without_float8_scales(model.tensors)
    problems = name_check.compare_state_dicts(own, base_views.align_prefix(base_tensors, own))
    if model.role == "critic":  # whose head takes the place of the language model's
        problems.missing = [n for n in problems.missing if not critic.LANGUAGE_HEAD.fullmatch(n)]
        problems.unexpected = [n for n in problems.unexpected if not n.startswith("score.")]
    against = f"the weights of {base.label}"
    if problems.serious and not preparation.facts.get("names"):
        raise make_mismatch_error(model, against, problems, SUGGEST_SKIPPING_CHECK)
    return model if problems.serious else model.with_passed_check(against)
