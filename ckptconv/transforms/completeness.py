"""Weights that a checkpoint names and doesn't hold: taken from the base model, or refused."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from ckptconv.core.model import Base, Model
from ckptconv.core.tensor import Tensor, Unreadable
from ckptconv.errors import UnsupportedError, UsageError, listing
from ckptconv.hf import base_views, quantization
from ckptconv.hf.config import config_in, config_of
from ckptconv.hf.critic import LANGUAGE_HEAD
from ckptconv.hf.peft_names import plain_name
from ckptconv.patterns import Pattern
from ckptconv.transforms import float8
from ckptconv.transforms.names import unwrapped

_PARAMETER = Pattern(r"(.*\.)?\w*(weight|bias)\w*")


def placeholders(model: Model) -> list[str]:
    """ZeRO-3 leaves a parameter with the shape [0] on a rank that hasn't gathered it."""
    empty = [name for name, tensor in model.tensors.items() if tensor.shape == (0,)]
    return list(filter(_PARAMETER.fullmatch, empty))


def describe_placeholders(model: Model, shards_beside: Callable[[], list[str]]) -> str | None:
    """What is wrong and where the weights are, or None if the model has no placeholder."""
    names = placeholders(model)
    if not names:
        return None
    tags = shards_beside()
    where = f"in {listing(tags, 2)}" if tags else "only in its global_step* folder"
    return (
        f"{model.label} was saved under ZeRO-3 without gathering: {len(names):,} of its tensors are"
        f" empty placeholders ({listing(names, 3)}). The weights are {where}; pass that instead."
    )


def fill_from(model: Model, base: Base | None) -> Model:
    """Take from the base the frozen parameters that a save left out, which are the base's own."""
    may_lack_names = model.lacks_frozen or model.may_lack_frozen
    if not base or not (model.absent or may_lack_names) or not base.tensors():
        return model
    # The model's names, by what they are without PEFT's and DataParallel's wrappers.
    own_names = {plain_name(unwrapped(name)): name for name in (*model.tensors, *model.absent)}
    saved = {
        plain: model.tensors[name] for plain, name in own_names.items() if name in model.tensors
    }
    theirs = _tensors_of(base, model, saved)

    taken = {
        own_names[plain]: theirs[plain] for plain in own_names.keys() & theirs.keys() - saved.keys()
    }
    has_no_wrapper = all(plain == name for plain, name in own_names.items())
    if may_lack_names and has_no_wrapper:
        taken |= _never_named(model, theirs)
    _require_the_recorded_shapes(taken, model, base)

    # Where the base ties a missing name to one that was trained, the trained tensor serves both.
    trained = {theirs[plain]: tensor for plain, tensor in saved.items() if plain in theirs}
    filled = model.with_tensors(
        {name: trained.get(taken[name], taken[name]) for name in sorted(taken)}
    )
    filled = replace(filled, lacks_frozen=False, may_lack_frozen=False)
    if not taken:
        return filled
    return filled.noted(f"took {len(taken):,} frozen tensors from {base.label}")


def _require_the_recorded_shapes(taken: Mapping[str, Tensor], model: Model, base: Base) -> None:
    for name, tensor in taken.items():
        if model.absent.get(name) not in (None, tensor.shape):
            raise UsageError(
                f"{base.label} is not the base of {model.label}: its {name} has another shape."
            )


def _tensors_of(base: Base, model: Model, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The base's tensors, spelt as the model's `saved` ones are."""
    tensors = base.tensors()
    if quantization.float8_scales(tensors):
        tensors = float8.dequantized(Model(tensors, base.label), config_in(base.assets)).tensors
    view = base_views.best_view(tensors, config_of(model, base), saved, modules=())
    as_saved = base_views.with_prefix_to_match(tensors, saved)
    return max(view.tensors, as_saved, key=lambda option: len(option.keys() & saved.keys()))


def _never_named(model: Model, theirs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The base's tensors that the model doesn't mention, less a head that it has replaced."""
    unnamed = {name: tensor for name, tensor in theirs.items() if name not in model.tensors}
    has_layers_of_its_own = model.may_lack_frozen and not model.tensors.keys() <= theirs.keys()
    if model.role == "critic" or has_layers_of_its_own:
        return {
            name: tensor for name, tensor in unnamed.items() if not LANGUAGE_HEAD.fullmatch(name)
        }
    return unnamed


def require_readable(model: Model) -> None:
    """Raise if a tensor that is still wanted is of a kind that cannot be read."""
    for tensor in model.tensors.values():
        if isinstance(tensor, Unreadable):
            raise tensor.error()


def require_whole(
    model: Model, shards_beside: Callable[[], list[str]], part_is_wanted: bool
) -> Model:
    """Raise if the model lacks weights. Where `part_is_wanted`, frozen ones get a warning."""
    if problem := describe_placeholders(model, shards_beside):
        raise UnsupportedError(problem)
    if not model.absent and not model.lacks_frozen:
        return model
    which = f" ({listing(model.absent)})" if model.absent else ", and doesn't record their names"
    problem = f"{model.label} was saved without its frozen parameters{which}."
    if part_is_wanted:
        return model.warned(f"{problem} The output lacks them too.")
    raise UsageError(
        f"{problem} Pass --base with the weights that training started from, or --include '*' to "
        "write only what was saved."
    )
