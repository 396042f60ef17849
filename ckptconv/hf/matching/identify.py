"""Identification of a model's class, and a check that it would load completely as that class."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ckptconv.core.model import Base, Model, PrepareOptions
from ckptconv.core.tensor import Tensor
from ckptconv.errors import Suggestion, UsageError, format_names, suggest_setting
from ckptconv.hf import quantization
from ckptconv.hf.advice import SUGGEST_BASE
from ckptconv.hf.catalogue.model_spec import LAYER_NUMBER, ModelSpec, list_classes
from ckptconv.hf.config import Config, read_base_config
from ckptconv.hf.matching import base_views, class_match, name_check
from ckptconv.hf.matching.base_views import BaseView
from ckptconv.hf.matching.class_match import ClassMatch
from ckptconv.hf.matching.name_check import Problems
from ckptconv.hf.quantized import dense
from ckptconv.warning_kinds import Warn, WarningText

logger = logging.getLogger(__name__)

_MAX_CLASSES_LISTED = 20
_MAX_GLOBS = 8  # in a suggested command
_CLASSIFIERS = ("AutoModelForSequenceClassification", "AutoModelForTokenClassification")


@dataclass(frozen=True)
class Identity:
    """The class that a model was identified as, and what to tell the user about it."""

    fit: ClassMatch
    base: BaseView | None  # the base's weights, if the model was checked against them
    matched: str | None  # what all names and shapes were checked against, if they all matched
    warnings: list[WarningText]
    must_stay_unchanged: bool  # it doesn't match its class, so it is left unchanged

    def record_on(self, model: Model) -> Model:
        """Return the model with the warnings and the result of the check recorded."""
        model = model.with_warnings(*self.warnings)
        return model.with_passed_check(self.matched) if self.matched else model


def identify(
    model: Model,
    config: Config,
    preparation: PrepareOptions,
    extra_suggestions: Sequence[Suggestion] = (),
) -> Identity | None:
    """Return the model's class, or None if the catalogue doesn't have it.

    Raise if the model would load wrongly, adding `extra_suggestions` to the error.
    """
    base, facts = preparation.base, preparation.facts
    specs = class_match.list_candidate_specs(config, model.architecture)
    if not specs:
        return None
    tensors = quantization.without_float8_scales(model.tensors)
    stated = facts.get("architecture")
    matches = find_matches(model, tensors, [_get_spec_by_name(stated, specs)] if stated else specs)
    match = matches[0]
    is_declared = match.spec.name in (stated, model.architecture, config.architecture)
    why = "as declared" if is_declared else "which its tensors match best"
    logger.info("%s: the class is %s, %s", model.label, match.spec.name, why)

    view = _make_base_view(base, config, match.spec)
    problems, against = match.problems, "its config"
    if view and base:
        problems, against = _compare_with_base(match, view, specs), f"the weights of {base.label}"
    if problems.serious and "auto_map" in config.values:
        return None  # it is custom code under the name of a type that transformers has too
    if _is_unbuilt_class(config) and (problems.serious or match.wrapper):
        return None

    is_pretrained_folder = config.was_saved_with(model)
    if is_pretrained_folder:
        problems = _without_other_heads(problems, specs)
    if _would_load_wrongly(problems, match.spec, is_pretrained_folder) and not facts.get("names"):
        suggestions = [] if stated else _suggest_backbone(match, specs)
        raise make_mismatch_error(model, against, problems, [*suggestions, *extra_suggestions])
    _require_one_class(matches, model, config)
    warnings = []
    if problems.extra:
        names = format_names(problems.extra, 3)
        warnings.append(
            Warn.UNEXPECTED_TENSORS(model=model.label, architecture=match.spec.name, names=names)
        )
    is_all_checked = not str(problems) and (view or not match.spec.unknown_parts)
    matched = against if is_all_checked else None
    return Identity(match, view, matched, warnings, must_stay_unchanged=bool(problems.serious))


def _suggest_backbone(match: ClassMatch, specs: list[ModelSpec]) -> list[Suggestion]:
    """Suggest the bare backbone class, if only the model's head is missing."""
    missing = match.problems.missing
    if not missing or any(name.startswith(f"{match.spec.backbone}.") for name in missing):
        return []
    backbones = [spec.name for spec in specs if "AutoModel" in spec.model_class.auto]
    backbones = [name for name in backbones if name != match.spec.name]
    if not backbones:
        return []
    flags = _make_exclude_flags(match.problems.unexpected)
    purpose = "For the backbone alone:" if flags else "If it has no head:"
    return [Suggestion(purpose, ["--set", f"architecture={backbones[0]}", *flags])]


def _make_exclude_flags(names: list[str]) -> list[str]:
    """Return the --exclude flags that drop these tensors, or none if that would be unwise."""
    globs = dict.fromkeys("*" + LAYER_NUMBER.sub("*", name) for name in names)
    if len(globs) > _MAX_GLOBS or any(map(quantization.is_scale, names)):
        return []
    return [word for glob in globs for word in ("--exclude", glob)]


def _get_spec_by_name(name: str, specs: list[ModelSpec]) -> ModelSpec:
    for spec in specs:
        if name in (spec.name, *spec.model_class.auto):
            return spec
    classes = format_names((spec.name for spec in specs), _MAX_CLASSES_LISTED)
    raise UsageError(f"--set architecture={name} is not one of {classes}.")


def _would_load_wrongly(problems: Problems, spec: ModelSpec, is_pretrained_folder: bool) -> bool:
    """Return whether the problems would make from_pretrained load the model wrongly.

    A folder from save_pretrained may have extra tensors, which its loaders have always ignored.
    """
    if not is_pretrained_folder:
        return bool(str(problems))
    has_more_layers = any(map(spec.is_past_last_layer, problems.unexpected))
    return bool(problems.missing or problems.misshapen or has_more_layers)


def _compare_with_base(match: ClassMatch, view: BaseView, specs: list[ModelSpec]) -> Problems:
    base_tensors = view.tensors | view.unused
    extras = _list_standalone_only(specs)
    problems = name_check.compare_with_base(match.tensors, base_tensors, match.spec, extras)
    problems.misshapen += match.converted.conversion_errors
    return problems


def make_mismatch_error(
    model: Model, against: str, problems: Problems, extra_suggestions: Sequence[Suggestion]
) -> UsageError:
    """Return the error for tensors that from_pretrained would not load as they were trained."""
    suggestions = [SUGGEST_BASE]
    flags = _make_exclude_flags(problems.extra)
    if flags and not problems.missing and not problems.misshapen:
        suggestions.append(Suggestion("If the model computes without those tensors:", flags))
    problem = (
        f"{model.label} doesn't match {against}, so from_pretrained would load it wrongly "
        f"({problems})."
    )
    return UsageError(problem, [*suggestions, *extra_suggestions])


def _list_standalone_only(specs: list[ModelSpec]) -> set[str]:
    """Return the templates that some of a family's classes omit, such as BERT's pooler."""
    return {
        template
        for spec in specs
        for template, tensor_spec in spec.tensor_specs.items()
        if tensor_spec.is_standalone_only
    }


def _is_unbuilt_class(config: Config) -> bool:
    """Return whether the config declares one of the few classes whose names the catalogue lacks."""
    return any(
        model_class.name == config.architecture and model_class.names is None
        for model_class in list_classes(config)
    )


def find_matches(
    model: Model, tensors: Mapping[str, Tensor], specs: list[ModelSpec]
) -> list[ClassMatch]:
    """Return the classes that the model could be, best match first."""
    is_saved = model.is_from_save_pretrained
    likeliest = class_match.match_class(tensors, specs[0], is_saved)
    is_declared = likeliest.spec.name in (model.architecture, likeliest.spec.config.architecture)
    if is_declared and _is_good_enough(likeliest, model):
        return [likeliest]

    is_classifier = model.architecture in _CLASSIFIERS
    if is_classifier and model.architecture in likeliest.spec.model_class.auto:
        # Another kind of classifier might fit better, but would compute something else.
        return [likeliest]

    if _is_perfect(likeliest):  # so only a class with the same names could match as well
        names = likeliest.spec.tensor_specs.keys()
        alike = [spec for spec in specs[1:] if spec.tensor_specs.keys() == names]
        return [likeliest, *class_match.match_classes(tensors, alike, is_saved)]

    matches = class_match.match_classes(tensors, specs, is_saved)
    best = matches[0]
    # The best match is then only the bare backbone, with its prefix removed.
    is_bare = best.converted.changed_prefix and not likeliest.converted.changed_prefix
    if not best.problems.serious and not (is_bare and _needs_head(model, likeliest)):
        return matches
    if wrapped := _match_under_wrapper(model, tensors, specs):
        return wrapped
    return [likeliest] if is_bare else matches  # a model that has lost its head is still that model


def _is_good_enough(match: ClassMatch, model: Model) -> bool:
    """Return whether a declared class matches well enough that no other needs trying."""
    if match.spec.config.was_saved_with(model):
        return not match.problems.missing and not match.problems.misshapen
    return _is_perfect(match)


def _is_perfect(match: ClassMatch) -> bool:
    return match.cost == (0, 0) and not match.converted.changed_prefix and not match.has_extras


def _needs_head(model: Model, match: ClassMatch) -> bool:
    """Return whether this is a language model, and what it lacks was not left out on purpose."""
    generates = "AutoModelForCausalLM" in match.spec.model_class.auto
    excluded = {item.name for item in model.history.left_out}
    return generates and excluded.isdisjoint(match.problems.missing)


def _match_under_wrapper(
    model: Model, tensors: Mapping[str, Tensor], specs: list[ModelSpec]
) -> list[ClassMatch]:
    """Return the matches under the one prefix, such as Lightning's `model.`, with a whole model."""
    by_wrapper: dict[str, list[ClassMatch]] = {}
    for wrapper in class_match.find_wrapper_prefixes(tensors):
        # Under its own backbone's prefix, a model that has lost its head would look complete.
        is_backbone = wrapper == f"{specs[0].backbone}."
        if wrapper.startswith(tuple(by_wrapper)):
            continue
        if any(specs[0].has(name) for name in tensors if not name.startswith(wrapper)):
            continue  # a faulty multimodal model is not a wrapper of its text model
        matches = class_match.match_classes(tensors, specs, model.is_from_save_pretrained, wrapper)
        matches = [match for match in matches if not match.problems.serious]
        if is_backbone:
            matches = [match for match in matches if _has_nested_backbone(match)]
        if matches:
            by_wrapper[wrapper] = matches
    if len(by_wrapper) > 1:
        raise UsageError(
            f"{model.label} holds a whole model under each of {format_names(by_wrapper)}.",
            [
                Suggestion(f"For the one under {name}", ["--include", f"{name}*"])
                for name in by_wrapper
            ],
        )
    return next(iter(by_wrapper.values()), [])


def _has_nested_backbone(match: ClassMatch) -> bool:
    has_backbone = any(name.startswith(f"{match.spec.backbone}.") for name in match.tensors)
    return has_backbone and not match.converted.changed_prefix


def _make_base_view(base: Base | None, config: Config, spec: ModelSpec) -> BaseView | None:
    """Return a view of the base's weights, if it has ones of this model type and known shapes."""
    base_config = read_base_config(base)
    if not base or not base_config:
        return None
    if config.model_type not in (base_config.model_type, base_config.text.model_type):
        return None
    tensors = dense.to_dense_shapes(base.tensors(), base.label, base_config)
    if not tensors or quantization.list_int_quantized(tensors):
        return None
    return base_views.make_view(spec, tensors)


def _without_other_heads(problems: Problems, specs: list[ModelSpec]) -> Problems:
    """Drop the names that another class of the family has.

    A published encoder often still has its pretraining heads, which are harmless.
    """

    def is_unknown(name: str) -> bool:
        return not any(spec.has(name) for spec in specs)

    return replace(
        problems,
        unexpected=list(filter(is_unknown, problems.unexpected)),
        unfamiliar=list(filter(is_unknown, problems.unfamiliar)),
    )


def make_ambiguous_class_error(model: Model, names: Sequence[str]) -> UsageError:
    return UsageError(
        f"{model.label} has the tensors of both {' and '.join(names)}, which compute different "
        "things, and nothing records which was trained.",
        [suggest_setting(f"If it is {name}:", architecture=name) for name in names],
    )


def _require_one_class(matches: list[ClassMatch], model: Model, config: Config) -> None:
    """Raise if another class matches equally well, unless the best match is the declared one."""
    best, *others = matches
    known_as = {best.spec.name, *best.spec.model_class.auto}
    if not known_as.isdisjoint([model.architecture, config.architecture]):
        return
    for other in others:
        is_as_good = other.rank == best.rank
        labels_tokens = "AutoModelForTokenClassification" in other.spec.model_class.auto
        tensor_specs = other.spec.tensor_specs
        has_same_names = tensor_specs.keys() == best.spec.tensor_specs.keys()
        has_extras = any(tensor_spec.is_standalone_only for tensor_spec in tensor_specs.values())
        if is_as_good and labels_tokens and has_same_names and not has_extras:
            raise make_ambiguous_class_error(model, [best.spec.name, other.spec.name])
