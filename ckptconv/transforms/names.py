"""Choosing tensors by name, and renaming them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from operator import methodcaller

from ckptconv.core.left_out import Reason
from ckptconv.core.model import Model
from ckptconv.errors import Suggestion, UsageError, format_names
from ckptconv.hf import quantization
from ckptconv.warning_kinds import Warn

# What torch.compile, activation checkpointing, FSDP and DataParallel put into names.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "module")
_NOT_INCLUDED = Reason("not matched by --include", is_warning=False)
_EXCLUDED = Reason("matched by --exclude", is_warning=False)


def select(model: Model, include: Sequence[str], exclude: Sequence[str]) -> Model:
    """Keep the tensors that match a glob of `include`, if it has any, and none of `exclude`."""
    names = [*model.tensors, *model.absent]
    matches = {glob: _match_names(glob, names) for glob in (*include, *exclude)}
    included = {name for glob in include for name in matches[glob]} if include else set(names)
    excluded = {name for glob in exclude for name in matches[glob]} & included

    chosen = model.without([name for name in names if name not in included], _NOT_INCLUDED)
    chosen = chosen.without([name for name in names if name in excluded], _EXCLUDED)
    if not chosen.tensors and not chosen.absent:
        raise UsageError(
            f"--include and --exclude leave nothing of {model.label}. They match whole names, "
            f"such as {format_names(names, 3)}."
        )
    if len(chosen.tensors) < len(model.tensors):
        chosen = replace(chosen, key_source="module")
    _require_scales_kept(model, chosen, exclude)
    matched = {glob for glob, names_matched in matches.items() if names_matched}
    history = replace(chosen.history, matched_globs=model.history.matched_globs | matched)
    return replace(chosen, history=history)


def _require_scales_kept(model: Model, chosen: Model, exclude: Sequence[str]) -> None:
    for codes, scales in quantization.group_scales_by_weight(model.tensors).items():
        lost = [name for name in scales if name not in chosen.tensors]
        if lost and codes in chosen.tensors:
            culprit_flags = [f"--exclude {glob}" for glob in exclude if _match_names(glob, lost)]
            include_flags = []
            if not culprit_flags:
                for glob in sorted({f"*{name.rpartition('.')[2]}" for name in lost}):
                    include_flags += ["--include", glob]
            raise UsageError(
                f"{model.label}: {codes} holds quantized codes, which cannot be dequantized "
                f"without {format_names(lost, 3)}.",
                [Suggestion("Keep their scales too:", include_flags, without=culprit_flags)],
            )


def require_matches(models: Collection[Model], flag: str, globs: Iterable[str]) -> None:
    """Raise if a glob matched nothing in any model, since the output wouldn't be as intended."""
    for glob in globs:
        if not any(glob in model.history.matched_globs for model in models):
            labels = format_names(dict.fromkeys(model.label for model in models))
            purpose = "Correct it or, if there is no such tensor:"
            raise UsageError(
                f"{flag} {glob} matches no tensor of {labels}. It has to match a whole name, as "
                "`ckptconv inspect --tensors` lists them.",
                [Suggestion(purpose, without=[f"{flag} {glob}"])],
            )


def _match_names(glob: str, names: Iterable[str]) -> list[str]:
    """Return the names that match a glob. A name matches itself, even if it has brackets."""
    return [name for name in names if name == glob or fnmatchcase(name, glob)]


def rename(model: Model, replacements: Mapping[str, str]) -> Model:
    """Replace the first OLD in each name by NEW, pair by pair. An empty OLD adds a prefix."""
    for old, new in replacements.items():
        if not any(old in name for name in model.tensors):
            model = model.with_warnings(Warn.NOTHING_RENAMED(model=model.label, old=old))
        model = model.renamed(methodcaller("replace", old, new, 1))
    return replace(model, key_source="user")


def strip_wrappers(name: str) -> str:
    """Return the name without the segments that wrappers such as `module.` have added."""
    *path, last = name.split(".")
    kept = [segment for segment in path if segment not in _WRAPPERS]
    return ".".join([*kept, last])


def find_wrappers(names: Iterable[str]) -> list[str]:
    """List the wrappers that occur in these names, each with its dot."""
    segments = {segment for name in names for segment in name.split(".")[:-1]}
    return [f"{wrapper}." for wrapper in _WRAPPERS if wrapper in segments]
