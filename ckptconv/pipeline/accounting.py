"""The list of everything in an input that a command left out, for its report."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from ckptconv.core.left_out import LeftOut, Reason, make_left_out, make_left_out_warnings
from ckptconv.core.model import Model
from ckptconv.frameworks import other_files
from ckptconv.pipeline.opening import Input
from ckptconv.storage.tree import Folder
from ckptconv.warning_kinds import WarningText

_NOT_REQUESTED = Reason("not asked for", is_warning=False)


@dataclass(frozen=True)
class Omission:
    """One item that was left out, and why."""

    name: str
    kind: str  # tensor, entry, model or file
    model: str | None  # None if it belongs to no particular model
    reason: str
    warning: bool  # whether a warning names it too


@dataclass(frozen=True)
class OmissionSummary:
    """Everything that was left out, and the warnings about it."""

    left_out: list[Omission]
    warnings: list[WarningText]


def summarize_omissions(
    source: Input, models: Mapping[str, Model], kept: Collection[LeftOut] = ()
) -> OmissionSummary:
    """List everything in `source` that is missing from `models`.

    Call this last, with the models in their final form, since any file still unread counts as left
    out. `kept` are items that the models lack but the output holds in separate files.
    """
    unloaded = [name for name in source.checkpoint.model_loaders if name not in source.loaded]
    unowned = [
        *source.checkpoint.left_out,
        *make_left_out(unloaded, "model", _NOT_REQUESTED),
        *_list_unread_files(source, is_whole=not unloaded),
    ]
    groups = [(name, model.label, model.history.left_out) for name, model in models.items()]
    account = OmissionSummary(left_out=[], warnings=[])
    for name, label, items in [*groups, (None, source.label, unowned)]:
        dropped = [item for item in items if item not in kept]
        account.left_out.extend(_make_omissions(dropped, name))
        account.warnings.extend(make_left_out_warnings(dropped, label))
    return account


def _list_unread_files(source: Input, is_whole: bool) -> Collection[LeftOut]:
    """List the input's unread files.

    They are not examined if the user asked for one file, or for one model of several.
    """
    top = source.location
    if not isinstance(top, Folder):
        return []
    if is_whole:
        models, leftovers = source.loaded.values(), source.checkpoint.leftovers
        return other_files.classify_unread_files(source.folders, top, models, leftovers)
    names = [top.relative(file) for _, file in other_files.iter_unopened_files(source.folders)]
    return make_left_out(names, "file", _NOT_REQUESTED)


def _make_omissions(items: Iterable[LeftOut], model: str | None) -> list[Omission]:
    return [
        Omission(item.name, item.kind, model, item.reason.text, warning=item.reason.is_warning)
        for item in items
    ]
