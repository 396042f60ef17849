"""Assembling one state dict from the several copies that DeepSpeed saves of each tensor."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ckptconv.core.tensor import Tensor
from ckptconv.frameworks.deepspeed.files import ModelFile

_TRL_WRAPPER = "pretrained_model."
_PLACEHOLDER_SHAPE = (0,)  # what stage 3 leaves of each parameter in the state dict


@dataclass
class ZeroWeights:
    """The tensors of one model-parallel rank, or of all once joined, and what is known of them."""

    tensors: dict[str, Tensor]
    absent: list[str]  # named by the checkpoint, but never saved
    frozen: set[str]  # the parameters that the optimizer didn't hold
    stage: int = 0  # the ZeRO stage that the optimizer files record, if they do
    lacks_masters: bool = False  # there should be optimizer files, and there are none
    mismatched: list[str] = field(default_factory=list)  # masters that differ from their copies


def assemble(
    model: ModelFile,
    side_tensors: Mapping[str, Tensor],
    trained: Mapping[str, Tensor],
    frozen: Mapping[str, Tensor],
    *,
    has_placeholders: bool,
) -> ZeroWeights:
    """Return the saved state dict, with each parameter replaced by the best copy of it.

    The state dict is that of `model` plus `side_tensors`, from the expert or layer files. The
    better copies are `trained`, the master weights, and `frozen`, rebuilt from stage 3's fragments.
    Stage 3 `has_placeholders` in the state dict, and none of those may reach the result.
    """
    saved = {**model.module, **side_tensors}
    prefix = _find_hidden_prefix(saved)
    rebuilt = {name.removeprefix(prefix): tensor for name, tensor in {**frozen, **trained}.items()}
    buffers = {name.removeprefix(prefix) for name in model.buffers}
    aliases = {
        alias.removeprefix(prefix): owner.removeprefix(prefix)
        for alias, owner in model.aliases.items()
    }

    tensors = _replace_tensors(saved, rebuilt)
    tied = {alias: rebuilt[owner] for alias, owner in aliases.items() if owner in rebuilt}
    if not has_placeholders:  # empty parameters all look shared to DeepSpeed
        tied = {alias: tied[alias] for alias in tied if alias not in saved or saved[alias].numel}
    tensors.update(tied)

    unfilled = []
    if has_placeholders:
        known_real = {*rebuilt, *buffers, *tied}
        placeholders = (name for name in tensors if tensors[name].shape == _PLACEHOLDER_SHAPE)
        unfilled = [name for name in placeholders if name not in known_real]
    unsaved_owners = [owner for owner in aliases.values() if owner not in tensors]
    frozen_names = _find_untrained(tensors, trained) - buffers
    for name in unfilled:
        del tensors[name]
    return ZeroWeights(tensors, absent=unfilled + unsaved_owners, frozen=frozen_names)


def _find_hidden_prefix(saved: Mapping[str, Tensor]) -> str:
    """Return the prefix that names have in DeepSpeed's lists but not in the state dict, or "".

    TRL's value-head model hides its wrapper in state_dict(), but DeepSpeed's lists show it.
    """
    has_value_head = "v_head.summary.weight" in saved
    if has_value_head and not any(name.startswith(_TRL_WRAPPER) for name in saved):
        return _TRL_WRAPPER
    return ""


def _replace_tensors(
    saved: Mapping[str, Tensor], rebuilt: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Return `saved` with the `rebuilt` tensors put in, under every name that each is tied to.

    Names that share a storage in the state dict are tied, even where shared_params is missing.
    """
    replacements = {saved[name]: tensor for name, tensor in rebuilt.items() if name in saved}
    tensors = {name: replacements.get(tensor, tensor) for name, tensor in saved.items()}
    tensors.update(rebuilt)
    return tensors


def _find_untrained(tensors: Mapping[str, Tensor], trained: Mapping[str, Tensor]) -> set[str]:
    """Return the names of tensors that are not master weights.

    Without master weights, no tensor is known to be frozen.
    """
    if not trained:
        return set()
    masters = set(trained.values())
    return {name for name, tensor in tensors.items() if tensor not in masters}
