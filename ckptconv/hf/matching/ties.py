"""Tied weights. A Hugging Face folder leaves the tied names out, and its config says so."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ckptconv.core.left_out import Reason
from ckptconv.core.model import Model
from ckptconv.core.tensor import Tensor
from ckptconv.hf.catalogue.model_spec import ModelSpec, Submodel, make_template
from ckptconv.hf.config import ABSENT, Config
from ckptconv.storage.sources import CHUNK
from ckptconv.warning_kinds import Warn

TIED = Reason("tied; from_pretrained restores them", is_warning=False)
_FLAG = "tie_word_embeddings"
_CHUNK_BYTES = 4 * CHUNK


@dataclass(frozen=True)
class Tie:
    """A name that shares the tensor named `owner`, if its submodel's config enables tying."""

    name: str
    owner: str
    part: Submodel


def list_ties(spec: ModelSpec) -> list[Tie]:
    """Return the ties that the config enables. No owner is itself a tied name."""
    ties = {}
    for part in spec.parts:
        if not _may_tie(part.config):
            continue
        for name, owner in part.model_class.ties.items():
            if spec.has(part.prefix + name) and spec.has(part.prefix + owner):
                ties[part.prefix + name] = Tie(part.prefix + name, part.prefix + owner, part)
    return [replace(tie, owner=_resolve_owner(tie, ties)) for tie in ties.values()]


def _resolve_owner(tie: Tie, ties: Mapping[str, Tie]) -> str:
    owner = tie.owner
    for _ in ties:
        if owner not in ties:
            break
        owner = ties[owner].owner
    return owner


def _may_tie(config: Config) -> bool:
    family = config.family
    if family and family.always_tied:
        return True
    flag, text_flag = config.get(_FLAG), config.text.get(_FLAG)
    if flag is not ABSENT:
        return bool(flag)
    # transformers 4 omitted the flag when true, and kept a multimodal model's in text_config.
    if text_flag is not ABSENT:
        return bool(text_flag)
    return family is not None and family.tied


def may_be_shared(name: str, spec: ModelSpec) -> bool:
    """Return whether a name is in a list of layers that may share weights, like DETR's heads."""
    template = make_template(name)
    return any(
        template.removeprefix(part.prefix) in part.model_class.shared
        for part in spec.parts
        if template.startswith(part.prefix) and _may_tie(part.config)
    )


def find_missing_tied(tensors: Mapping[str, Tensor], ties: Mapping[str, str]) -> dict[str, Tensor]:
    """Return each missing name that is tied to a present one, with that one's tensor."""
    added: dict[str, Tensor] = {}
    for name, owner in ties.items():
        if name in tensors and owner not in tensors:
            added.setdefault(owner, tensors[name])
    for name, owner in ties.items():
        shared = tensors.get(owner) or added.get(owner)
        if shared and name not in tensors:
            added[name] = shared
    return added


def map_owners(spec: ModelSpec) -> dict[str, str]:
    return {tie.name: tie.owner for tie in list_ties(spec)}


def _list_present_ties(tensors: Mapping[str, Tensor], spec: ModelSpec) -> list[Tie]:
    return [tie for tie in list_ties(spec) if tie.name in tensors and tie.owner in tensors]


def list_intact(tensors: Mapping[str, Tensor], spec: ModelSpec) -> list[str]:
    """Return the tied names whose values still equal their owners'."""
    ties = _list_present_ties(tensors, spec)
    return [tie.name for tie in ties if _are_equal(tensors[tie.name], tensors[tie.owner])]


def without_tied(model: Model, spec: ModelSpec) -> tuple[Model, Config]:
    """Drop the tied names. If a tie's two sides differ, untie them in the config instead.

    The model must have in-memory names, and both sides of each tie.
    """
    tensors, config = model.tensors, spec.config
    ties = _list_present_ties(tensors, spec)
    broken = [tie for tie in ties if not _are_equal(tensors[tie.name], tensors[tie.owner])]
    untied_parts = set()
    for tie in broken:
        family = tie.part.config.family
        if not family or not family.always_tied:
            config = _untie_config(config, tie.part)
            untied_parts.add(tie.part.config_prefix)
            note = f"{tie.name} differs from {tie.owner}, so the config unties them"
            model = model.with_notes(note)
        elif tie.part.config.get(_FLAG) is not False:
            warning = Warn.TIED_IN_VERSION_4(model=model.label, name=tie.name, owner=tie.owner)
            model = model.with_warnings(warning)

    kept = [tie for tie in ties if tie not in broken and tie.part.config_prefix not in untied_parts]
    names = [tie.name for tie in kept] + _list_shared_duplicates(model, spec, config)
    return model.without(names, TIED), config


def _untie_config(config: Config, part: Submodel) -> Config:
    config = config.with_field(part.config_prefix + _FLAG, False)
    if part.config.text is not part.config and part.config.text.get(_FLAG) is True:
        config = config.with_field(f"{part.config_prefix}text_config.{_FLAG}", False)
    return config


def _list_shared_duplicates(model: Model, spec: ModelSpec, config: Config) -> list[str]:
    """Return the names in shared layer lists that repeat a tensor. One name for each is kept."""
    if config != spec.config:
        return []  # nothing is tied any more
    shareable = [name for name in model.tensors if may_be_shared(name, spec)]
    others = model.tensors.keys() - set(shareable)
    seen = {model.tensors[name] for name in others}
    repeated = []
    for name in shareable:
        if model.tensors[name] in seen:
            repeated.append(name)
        seen.add(model.tensors[name])
    return repeated


def _are_equal(first: Tensor, second: Tensor) -> bool:
    """Compare two tensors, reading both if need be: FSDP and safetensors save a tie as copies."""
    if first is second:
        return True
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    step = _CHUNK_BYTES // first.dtype.size
    for start in range(0, first.numel, step):
        count = min(step, first.numel - start)
        if first.read(start, count, None) != second.read(start, count, None):
            return False
    return True
