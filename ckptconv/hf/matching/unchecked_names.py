"""Fallback checks for a model whose tensors cannot be compared with its class.

That is a model with custom code, a type newer than the catalogue, or integer weights. A folder that
save_pretrained wrote needs no check: its names are those that its class loads.
"""

from __future__ import annotations

from ckptconv.core.facts import Facts
from ckptconv.core.model import Model
from ckptconv.errors import Suggestion, UsageError
from ckptconv.hf import quantization
from ckptconv.hf.advice import SUGGEST_SKIPPING_CHECK
from ckptconv.hf.catalogue import table
from ckptconv.hf.config import Config
from ckptconv.hf.matching import class_match
from ckptconv.hf.matching.identify import make_mismatch_error
from ckptconv.hf.matching.name_check import Problems


def require_no_wrapper(model: Model, config: Config, facts: Facts) -> None:
    """Raise unless the names are known to be the class's own, and not a wrapper's."""
    first_segments = {name.partition(".")[0] for name in model.tensors}
    has_one_prefix = len(first_segments) == 1
    was_saved_by_class = config.is_own and (model.is_from_save_pretrained or not has_one_prefix)
    if facts.get("names") or was_saved_by_class or model.key_source == "user":
        return
    unknown = config.architecture if config.family and config.architecture else config.model_type
    suggestions = [Suggestion("To check them against the base's weights:", ["--base", "BASE"])]
    if has_one_prefix:
        prefix = f"{min(first_segments)}."
        suggestions.append(Suggestion(f"If {prefix} is a wrapper's:", ["--rename", f"{prefix}="]))
    raise UsageError(
        f"{model.label}: its names cannot be checked, since {unknown[:60]} is not in the catalogue "
        f"of transformers {table.transformers_version()}, and from_pretrained would put random "
        "weights in the place of wrong ones.",
        [*suggestions, *SUGGEST_SKIPPING_CHECK],
    )


def require_every_module(model: Model, config: Config, facts: Facts) -> None:
    """Raise if a model with integer weights lacks a module of its class, under that exact name."""
    if config.was_saved_with(model):
        return
    specs = class_match.list_candidate_specs(config)
    declared = [spec for spec in specs if spec.name == config.architecture]
    if not declared:
        require_no_wrapper(model, config, facts)
        return
    tensors = quantization.to_dense_names(model.tensors)
    missing = class_match.match_class(tensors, declared[0], is_saved=False).problems.missing
    if missing and not facts.get("names"):
        raise make_mismatch_error(model, "its config", Problems(missing), SUGGEST_SKIPPING_CHECK)
