"""Weights that a checkpoint names and doesn't hold: taken from the base model, or refused."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

from ckptconv.core.model import Base, Model
from ckptconv.core.tensor import Unreadable
from ckptconv.errors import UnsupportedError, UsageError, listing
from ckptconv.hf.peft_names import plain_name
from ckptconv.hf.prefixes import aligned
from ckptconv.transforms.names import unwrapped

_PARAMETER = re.compile(r"(.*\.)?\w*(weight|bias)\w*")


def placeholders(model: Model) -> list[str]:
    """ZeRO-3 leaves a parameter with the shape [0] on a rank that hasn't gathered it."""
    return [n for n, t in model.tensors.items() if t.shape == (0,) and _PARAMETER.fullmatch(n)]


def describe_placeholders(model: Model, shards_beside: Callable[[], list[str]]) -> str | None:
    if not (names := placeholders(model)):
        return None
    tags = shards_beside()
    where = f"in {listing(tags, 2)}" if tags else "only in its global_step* folder"
    return (
        f"{model.label} was saved under ZeRO-3 without gathering: {len(names):,} of its tensors are"
        f" empty placeholders ({listing(names, 3)}). The weights are {where}; pass that instead."
    )


def fill_from(model: Model, base: Base | None) -> Model:
    """Frozen parameters are the base's own, so a save may leave them out."""
    if not base or not (model.absent or model.lacks_frozen) or not base.tensors():
        return model
    own = {plain_name(unwrapped(name)): name for name in (*model.tensors, *model.absent)}
    theirs = aligned(base.tensors(), own)
    # Where the base ties a missing name to one that was trained, the trained tensor serves both.
    trained = {
        theirs[p]: model.tensors[n] for p, n in own.items() if p in theirs and n in model.tensors
    }
    wanted = {own[p]: t for p, t in theirs.items() if own.get(p) in model.absent}
    if model.lacks_frozen and all(plain == name for plain, name in own.items()):
        is_critic = model.role == "critic"
        unnamed = {n: t for n, t in theirs.items() if n not in own}
        wanted |= {n: t for n, t in unnamed.items() if not (is_critic and n == "lm_head.weight")}
    for name, tensor in wanted.items():
        if model.absent.get(name) not in (None, tensor.shape):
            raise UsageError(
                f"{base.label} is not the base of {model.label}: its {name} has another shape."
            )
    filled = model.with_tensors({name: trained.get(t, t) for name, t in wanted.items()})
    filled = replace(filled, lacks_frozen=False)
    return (
        filled.noted(f"took {len(wanted):,} frozen tensors from {base.label}") if wanted else filled
    )


def require_readable(model: Model) -> None:
    """Raise if a tensor that is still wanted is of a kind that cannot be read."""
    for tensor in model.tensors.values():
        if isinstance(tensor, Unreadable):
            raise tensor.error()


def require_whole(
    model: Model, shards_beside: Callable[[], list[str]], part_is_wanted: bool
) -> Model:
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
