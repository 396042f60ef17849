"""Weights that are missing from a checkpoint: taken from the base model, or reported as errors."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from ckptconv.core.facts import Assumption, Facts
from ckptconv.core.model import Base, Model
from ckptconv.core.tensor import Tensor, Unreadable
from ckptconv.errors import Suggestion, UnsupportedError, UsageError, format_names
from ckptconv.hf import quantization
from ckptconv.hf.catalogue.model_spec import ModelSpec
from ckptconv.hf.config import find_config
from ckptconv.hf.kinds import get_kind
from ckptconv.hf.matching import base_views, class_match, identify
from ckptconv.hf.matching.critic import LANGUAGE_HEAD
from ckptconv.hf.matching.name_check import Problems, compare_with_class
from ckptconv.hf.quantized import dense
from ckptconv.peft.names import strip_peft_name
from ckptconv.transforms.names import strip_wrappers
from ckptconv.warning_kinds import Warn, WarningText

_PARAMETER = re.compile(r"(.*\.)?\w*(weight|bias)\w*")


def find_placeholders(model: Model) -> list[str]:
    return [name for name, tensor in model.tensors.items() if is_placeholder(name, tensor)]


def is_placeholder(name: str, tensor: Tensor) -> bool:
    """Return whether a parameter has the shape [0], which ZeRO-3 gives an ungathered one."""
    return tensor.shape == (0,) and bool(_PARAMETER.fullmatch(name))


def describe_placeholders(model: Model, shards_beside: Callable[[], list[str]]) -> str | None:
    """Describe the model's placeholders and where the weights are. Return None if it has none."""
    names = find_placeholders(model)
    if not names:
        return None
    tags = shards_beside()
    where = f"in {format_names(tags, 2)}" if tags else "only in its global_step* folder"
    return (
        f"{model.label} was saved under ZeRO-3 without gathering: {len(names):,} of its tensors are"
        f" empty placeholders ({format_names(names, 3)}). The weights are {where}; pass that "
        "instead."
    )


def fill_from_base(model: Model, base: Base | None) -> Model:
    """Fill in the frozen parameters that the checkpoint omits, which equal the base's."""
    may_lack_names = model.frozen != "saved"
    if not base or not (model.absent or may_lack_names) or not base.tensors():
        return model
    # The model's names, keyed by their form without PEFT's and DataParallel's wrappers.
    names = (*model.tensors, *model.absent)
    own_names = {strip_peft_name(strip_wrappers(name)): name for name in names}
    saved = {
        plain: model.tensors[name] for plain, name in own_names.items() if name in model.tensors
    }
    base_tensors = _map_base_tensors(base, model, saved)

    omitted = own_names.keys() & base_tensors.keys() - saved.keys()
    taken = {own_names[plain]: base_tensors[plain] for plain in omitted}
    has_no_wrapper = all(plain == name for plain, name in own_names.items())
    if may_lack_names and has_no_wrapper:
        taken |= _find_unnamed_tensors(model, base_tensors)
    _require_recorded_shapes(taken, model, base)

    # Where the base ties a missing name to one that was trained, the trained tensor serves both.
    trained = {base_tensors[plain]: saved[plain] for plain in saved if plain in base_tensors}
    frozen = {name: trained.get(taken[name], taken[name]) for name in sorted(taken)}
    filled = replace(model.with_tensors(frozen), frozen="saved")
    if not taken:
        return filled
    return filled.with_notes(f"took {len(taken):,} frozen tensors from {base.label}")


def _require_recorded_shapes(taken: Mapping[str, Tensor], model: Model, base: Base) -> None:
    for name, tensor in taken.items():
        if model.absent.get(name) not in (None, tensor.shape):
            raise UsageError(
                f"{base.label} is not the base of {model.label}: its {name} has another shape."
            )


def _map_base_tensors(base: Base, model: Model, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the base's tensors, with keys mapped to match the model's `saved` tensors."""
    tensors, _ = dense.dequantize_base(base)
    view = base_views.find_best_view(tensors, find_config(model, base), saved, modules=())
    as_saved = base_views.align_prefix(tensors, saved)
    return max(view.tensors, as_saved, key=lambda option: len(option.keys() & saved.keys()))


def _find_unnamed_tensors(model: Model, base_tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the base's tensors that the model doesn't name, except an LM head it has replaced."""
    unnamed = {name: tensor for name, tensor in base_tensors.items() if name not in model.tensors}
    has_extra_layers = model.frozen == "unknown" and not model.tensors.keys() <= base_tensors.keys()
    if model.role == "critic" or has_extra_layers:
        return {name: unnamed[name] for name in unnamed if not LANGUAGE_HEAD.fullmatch(name)}
    return unnamed


def require_readable(model: Model) -> None:
    """Raise if a tensor that is still wanted is of a kind that cannot be read."""
    for tensor in model.tensors.values():
        if isinstance(tensor, Unreadable):
            raise tensor.error()


def describe_missing_frozen(model: Model, base: Base | None) -> str | None:
    """Describe the frozen parameters that the checkpoint or its config shows missing, if any."""
    missing = list(model.absent)
    if not missing and model.frozen == "unknown":
        missing = find_missing(model, base)
    if not missing and model.frozen != "omitted":
        return None
    detail = f" ({format_names(missing)})" if missing else ", and doesn't record their names"
    return f"{model.label} was saved without its frozen parameters{detail}."


def require_complete(
    model: Model, base: Base | None, shards_beside: Callable[[], list[str]], allow_partial: bool
) -> Model:
    """Raise if the model lacks weights. With `allow_partial`, unsaved frozen ones give a note."""
    if problem := describe_placeholders(model, shards_beside):
        raise UnsupportedError(problem)
    problem = describe_missing_frozen(model, base)
    if problem is None:
        return model
    if allow_partial:
        note = "the frozen parameters were not saved, so the output lacks them too"
        return model.with_notes(note)
    suggestions = [
        Suggestion("Take them from the weights that training started from:", ["--base", "BASE"]),
        Suggestion("Or write only what was saved:", ["--include", "*"]),
    ]
    raise UsageError(problem, suggestions)


def _list_unresolved_assumptions(model: Model, base: Base | None) -> list[Assumption]:
    """Return the model's assumptions, except those that its config or its base's confirms."""
    doubts = [one for one in model.assumptions if one.is_about_missing_data]
    gaps = _compare_with_config(model, base) if doubts else None
    if gaps is None:
        return list(model.assumptions)
    others = [one for one in model.assumptions if one not in doubts]
    if not gaps.missing and not gaps.misshapen:
        return others
    return [_add_gaps(doubt, gaps) for doubt in doubts] + others


def _add_gaps(doubt: Assumption, gaps: Problems) -> Assumption:
    """Say that the config speaks against an assumption, and stop suggesting a config."""
    problem = (
        f"{doubt.problem} Its tensors don't match the config ({gaps}). "
        "Collect the files from every node, or pass the true base."
    )
    suggestions = [fix for fix in doubt.suggestions if "--base" not in fix.flags]
    return replace(doubt, problem=problem, suggestions=suggestions)


def warn_about_assumptions(model: Model) -> list[WarningText]:
    """Return the unconfirmed assumptions as warnings, for a command that writes nothing."""
    unresolved = _list_unresolved_assumptions(model, None)
    return [Warn.WOULD_BE_REFUSED(problem=assumption.problem) for assumption in unresolved]


def require_no_assumptions(model: Model, base: Base | None, facts: Facts) -> Model:
    """Raise for the first assumption that neither the files nor --set confirms."""
    for assumption in model.assumptions:
        stated = facts.get(assumption.key)
        if stated not in (None, assumption.accepted_value):
            raise assumption.error(
                f"{assumption.problem} --set {assumption.key}={stated} doesn't agree with that."
            )
    for assumption in _list_unresolved_assumptions(model, base):
        if facts.get(assumption.key) is None:
            raise assumption.error(assumption.problem, assumption.suggestions)
    return replace(model, assumptions=())


def find_missing(model: Model, base: Base | None) -> list[str]:
    """List the tensors that the config implies and the model lacks."""
    gaps = _compare_with_config(model, base)
    return gaps.missing if gaps else []


def describe_config_mismatch(model: Model) -> list[str]:
    """Describe what from_pretrained would randomly initialise, and any layers it would drop."""
    config = find_config(model, None)
    if not config or get_kind(model) != "transformers" or "auto_map" in config.values:
        return []
    specs = class_match.list_candidate_specs(config)
    is_quantized = bool(quantization.list_int_quantized(model.tensors))
    gaps = _find_gaps(model, specs)
    if model.is_from_save_pretrained and specs and specs[0].name == config.architecture:
        gaps = _compare_as_loaded(model, specs[0])
    if gaps is None:
        return []
    serious = Problems(
        missing=[] if model.lacks_weights else gaps.missing,
        unexpected=list(filter(specs[0].is_past_last_layer, gaps.unexpected)),
        misshapen=[] if is_quantized else gaps.misshapen,
    )
    return [f"{model.label} doesn't match its config ({serious})."] if str(serious) else []


def _compare_as_loaded(model: Model, spec: ModelSpec) -> Problems:
    """Compare a folder with the class and the sizes that its config names, as a loader does."""
    match = class_match.match_class(_list_dense_tensors(model), spec, is_saved=True)
    problems = compare_with_class(match.tensors, spec)
    problems.misshapen += match.converted.conversion_errors
    return _excuse_replaced_head(model, problems)


def _list_dense_tensors(model: Model) -> dict[str, Tensor]:
    tensors = quantization.without_float8_scales(quantization.to_dense_names(model.tensors))
    return {strip_wrappers(name): tensor for name, tensor in tensors.items()}


def _compare_with_config(model: Model, base: Base | None) -> Problems | None:
    """Compare the tensors with what the config implies. Return None if that is unknown."""
    if get_kind(model) == "adapter" or quantization.list_int_quantized(model.tensors):
        return None
    return _find_gaps(model, class_match.list_candidate_specs(find_config(model, base)))


def _find_gaps(model: Model, specs: list[ModelSpec]) -> Problems | None:
    if not specs:
        return None
    tensors = _list_dense_tensors(model)
    problems = identify.find_matches(model, tensors, specs)[0].problems
    strangers = [name for name in problems.unexpected if not specs[0].is_past_last_layer(name)]
    if 2 * len(strangers) > len(tensors) and not model.is_from_save_pretrained:
        return None  # the config belongs to another model
    return _excuse_replaced_head(model, problems)


def _excuse_replaced_head(model: Model, problems: Problems) -> Problems:
    if model.role != "critic" and not problems.unexpected:
        return problems
    missing = [name for name in problems.missing if not LANGUAGE_HEAD.fullmatch(name)]
    return replace(problems, missing=missing)
