"""Records of the items that are in the input and not in the output."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from ckptconv.core.tensor import Tensor
from ckptconv.errors import format_names
from ckptconv.warning_kinds import Warn, WarningText

# An entry is a key of a saved object or of a file's metadata, with everything nested under it.
ItemKind = Literal["tensor", "entry", "model", "file"]


@dataclass(frozen=True)
class Reason:
    """Why items were left out, in words that read well after a list of their names.

    A reason gives a warning unless the items are known to be unwanted.
    """

    text: str
    is_warning: bool = True


@dataclass(frozen=True)
class LeftOut:
    """One item that was left out of the output."""

    name: str
    kind: ItemKind
    reason: Reason
    # Returns its tensors by their full names. Set if it may be a trained part of the model.
    load: Callable[[], Mapping[str, Tensor]] | None = None


TRAINING_STATE = Reason("training state", is_warning=False)
NO_WEIGHTS = Reason("no weights", is_warning=False)
ANOTHER_COPY = Reason("another copy of the weights", is_warning=False)
ANOTHER_FORM = Reason("another form of the model, which was not compared with it", is_warning=False)
LEFTOVER = Reason("left by an earlier save, and not listed by this one", is_warning=False)
NOT_TENSOR = Reason("in the state dict, but not a tensor")
STRAY_TENSORS = Reason("tensors that belong to no model")


def make_left_out(names: Iterable[str], kind: ItemKind, reason: Reason) -> list[LeftOut]:
    return [LeftOut(name, kind, reason) for name in names]


def make_left_out_warnings(left_out: Iterable[LeftOut], label: str) -> list[WarningText]:
    """Return one warning for each reason that calls for one. `label` names the input."""
    names_by_reason: dict[str, list[str]] = {}
    for item in left_out:
        if item.reason.is_warning:
            names_by_reason.setdefault(item.reason.text, []).append(item.name)
    return [
        Warn.LEFT_OUT(source=label, names=format_names(names), why=why)
        for why, names in names_by_reason.items()
    ]
