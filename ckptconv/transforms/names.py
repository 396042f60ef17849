"""Choosing tensors by name, and renaming them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from ckptconv.core.model import Model
from ckptconv.errors import UsageError, listing

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "module")


def select(model: Model, include: Sequence[str], exclude: Sequence[str]) -> Model:
    def matches(name: str, globs: Sequence[str]) -> bool:
        return any(name == glob or fnmatchcase(name, glob) for glob in globs)

    def kept(name: str) -> str | None:
        is_wanted = (not include or matches(name, include)) and not matches(name, exclude)
        return name if is_wanted else None

    names = [*model.tensors, *model.absent]
    chosen = model.renamed(kept)
    if not chosen.tensors and not chosen.absent:
        raise UsageError(
            f"--include and --exclude leave nothing of {model.label}. They match whole names, "
            f"such as {listing(names, 3)}."
        )
    unused = [g for g in (*include, *exclude) if not any(matches(name, [g]) for name in names)]
    return chosen.warned(*(f"no tensor of {model.label} matches {glob}." for glob in unused))


def rename(model: Model, replacements: Mapping[str, str]) -> Model:
    """In turn, the first OLD in each name becomes NEW. An empty OLD adds a prefix."""
    for old, new in replacements.items():
        if not any(old in name for name in model.tensors):
            model = model.warned(f"no tensor of {model.label} has {old} in its name.")
        model = model.renamed(lambda name: name.replace(old, new, 1))  # noqa: B023 (called at once)
    return model


def unwrapped(name: str) -> str:
    *path, last = name.split(".")
    return ".".join([*(segment for segment in path if segment not in _WRAPPERS), last])


def wrappers_in(names: Iterable[str]) -> list[str]:
    segments = {segment for name in names for segment in name.split(".")[:-1]}
    return [f"{wrapper}." for wrapper in _WRAPPERS if wrapper in segments]
