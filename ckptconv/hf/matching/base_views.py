"""A base model's tensors under the names that a trained model uses for them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import islice

from ckptconv.core.tensor import Tensor
from ckptconv.hf.catalogue import key_mapping
from ckptconv.hf.catalogue.model_spec import ModelSpec
from ckptconv.hf.catalogue.rules import Rule
from ckptconv.hf.config import Config
from ckptconv.hf.matching import class_match, ties

_MAX_PREFIXES = 50
_OUTPUT_LAYER = "lm_head.weight"  # which lies outside the backbone's prefix


@dataclass(frozen=True)
class BaseView:
    """What one class would load from the base, or else the base's tensors as they are saved."""

    tensors: dict[str, Tensor]
    spec: ModelSpec | None = None
    unused: dict[str, Tensor] = field(default_factory=dict)  # what that class would ignore
    rules_used: Collection[Rule] = ()


def make_view(spec: ModelSpec, base: Mapping[str, Tensor]) -> BaseView:
    converted = key_mapping.to_memory_names(base, spec)
    tensors = {name: t for name, t in converted.tensors.items() if spec.has(name)}
    unused = {name: t for name, t in converted.tensors.items() if name not in tensors}
    tensors |= ties.find_missing_tied(tensors, ties.map_owners(spec))
    return BaseView(tensors, spec, unused, converted.rules_used)


def find_best_view(
    base: Mapping[str, Tensor],
    config: Config | None,
    own: Mapping[str, Tensor],
    modules: Collection[str],
    preferred: str | None = None,
) -> BaseView:
    """Return the view that best completes the trained model's `own` tensors.

    It must have tensors in each of `modules`, such as those that an adapter changes.
    """
    fitting_views = []
    for spec in class_match.list_candidate_specs(config, preferred):
        view = make_view(spec, base)
        combined = view.tensors | dict(own)
        if not has_every_module(combined, modules):
            continue
        cost = class_match.match_class(combined, spec, is_saved=False).cost
        if cost == (0, 0) and all(map(spec.has, own)):
            return view
        fitting_views.append((sum(not spec.has(name) for name in own), cost, view))
    if fitting_views:
        return min(fitting_views, key=lambda entry: entry[:2])[2]
    # In transformers 4 and in custom code, the in-memory names are the on-disk names.
    return BaseView(align_prefix(base, [*own, *(f"{module}.weight" for module in modules)]))


def has_every_module(names: Collection[str], modules: Collection[str]) -> bool:
    return {name.rpartition(".")[0] for name in names}.issuperset(modules)


def align_prefix(base: Mapping[str, Tensor], names: Collection[str]) -> dict[str, Tensor]:
    """Return the base's tensors, with a first segment added or removed if more `names` match."""

    def count_matches(option: Mapping[str, Tensor]) -> int:
        return sum(name in option for name in names)

    options = [dict(base)]
    if 2 * count_matches(base) > len(names):
        return options[0]
    for prefix in _list_first_segments(names):
        options.append({n if n == _OUTPUT_LAYER else prefix + n: t for n, t in base.items()})
    for prefix in _list_first_segments(base):
        options.append({n.removeprefix(prefix): t for n, t in base.items() if n.startswith(prefix)})
    return max(options, key=count_matches)


def _list_first_segments(names: Collection[str]) -> list[str]:
    segments = dict.fromkeys(name.partition(".")[0] + "." for name in names)
    return list(islice(segments, _MAX_PREFIXES))
