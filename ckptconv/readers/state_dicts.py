"""Finding the models in a saved object, and recording everything else that it holds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any

from ckptconv.core.left_out import (
    NO_WEIGHTS,
    STRAY_TENSORS,
    TRAINING_STATE,
    ItemKind,
    LeftOut,
    Reason,
)
from ckptconv.core.model import Model
from ckptconv.core.tensor import Tensor
from ckptconv.errors import format_names
from ckptconv.formats.document import Document
from ckptconv.formats.records import get_fields
from ckptconv.readers import training_state
from ckptconv.readers.saved_tree import (
    INSIDE_OBJECT,
    Flattened,
    Members,
    SavedTree,
    get_module_members,
    make_unique_name,
)
from ckptconv.warning_kinds import Warn

Keys = tuple[str, ...]  # the keys that lead to a node
Entries = list[tuple[str, Any]]

_LIGHTNING_VERSION_KEY = "pytorch-lightning_version"
_LIGHTNING_TRAINER_KEYS = ("hyper_parameters", "datamodule_hyper_parameters", "callbacks", "loops")


class _Layout(Enum):
    """How a node that holds weights is laid out."""

    ONE_MODEL = auto()  # a module, a list of arrays, or dicts nested as a network's layers are
    STATE_DICT = auto()  # mostly arrays, perhaps with a trainer's entries among them
    WRAPPER = auto()  # models under keys such as "model" or "critic", and whatever else


@dataclass
class Findings:
    """The models in a saved object, each named by the keys that lead to it, and all the rest."""

    models: dict[str, Flattened] = field(default_factory=dict)
    left_out: list[LeftOut] = field(default_factory=list)


def make_tree(document: Document, members: Members = get_module_members) -> SavedTree:
    return SavedTree(document.label, document.is_tensor, document.tensor, members)


def as_model(tree: SavedTree, contents: Flattened) -> Model:
    """Return a model of the flattened arrays, with a record of what was left out."""
    tensors = {name: tree.tensor(value, name) for name, value in contents.arrays.items()}
    model = Model(tensors, tree.label).with_left_out(contents.left_out)
    if not contents.renamed:
        return model
    warning = Warn.SAME_NAME(file=tree.label, names=format_names(contents.renamed))
    return model.with_warnings(warning)


def read_model(document: Document, node: Any) -> Model:
    """Return all the arrays under one node of a document as a model."""
    tree = make_tree(document)
    return as_model(tree, tree.flatten(node))


def find_models(tree: SavedTree, root: Any) -> Findings:
    """Find every model under `root`. If there is only one, it is named "model"."""
    finder = _Finder(tree)
    if reason := finder.get_non_weights_reason("", root):
        return Findings(left_out=[LeftOut("", "entry", reason)])
    finder.search(root, path=())
    findings = finder.findings
    if len(findings.models) == 1:
        (only,) = findings.models.values()
        findings.models = {"model": only}
    return findings


def get_left_out_reason(tree: SavedTree, name: str, node: Any) -> Reason:
    """Return the reason for leaving out an entry that a layout doesn't count as a model."""
    return _Finder(tree).get_non_weights_reason(name, node) or STRAY_TENSORS


class _Finder:
    """A search down from the root. Each entry visited ends up in a model or in `left_out`."""

    def __init__(self, tree: SavedTree) -> None:
        self._tree = tree
        self._flattened: dict[int, Flattened] = {}  # by the node's id
        self.findings = Findings()

    def search(self, node: Any, path: Keys) -> None:
        self._tree.count_visit(depth=len(path))
        entries = self._tree.entries(node)
        match self._layout(node, entries, is_root=not path):
            case _Layout.ONE_MODEL:
                self._add_model(path, self._flatten(node))
            case _Layout.STATE_DICT:
                self._add_state_dict(entries, path)
            case _Layout.WRAPPER:
                self._search_wrapper(entries, path)

    def get_non_weights_reason(self, name: str, node: Any) -> Reason | None:
        """Return why an entry is not a network's weights, or None if it may be."""
        tree = self._tree
        if not tree.holds_arrays(node):
            return NO_WEIGHTS
        if tree.is_module(node):
            return None
        if training_state.is_trainer_object(tree, node):
            return TRAINING_STATE
        if not name:  # the root, whose entries are classified one by one
            return None if tree.is_array(node) or tree.entries(node) else INSIDE_OBJECT

        contents = self._flatten(node)
        hides_arrays = any(item.reason == INSIDE_OBJECT for item in contents.left_out)
        if not contents.arrays:
            return self._get_objects_reason(node)
        if not hides_arrays and self._is_training_state(name, contents):
            return TRAINING_STATE
        is_suspect = training_state.is_training_state_name(name)
        if is_suspect and not training_state.has_layers(contents.arrays):
            return STRAY_TENSORS
        return None

    def _is_training_state(self, name: str, contents: Flattened) -> bool:
        def tensor_at(key: str) -> Tensor:
            return self._tree.tensor(contents.arrays[key], key)

        return training_state.is_training_state(name, contents.arrays, tensor_at)

    def _get_objects_reason(self, node: Any) -> Reason:
        """Return the reason for a node whose arrays are all inside objects, such as optimizers."""
        parts = [part for _, part in self._tree.entries(node) if self._tree.holds_arrays(part)]
        if parts and all(training_state.is_trainer_object(self._tree, x) for x in parts):
            return TRAINING_STATE
        return INSIDE_OBJECT

    def _layout(self, node: Any, entries: Entries, is_root: bool) -> _Layout:
        tree = self._tree
        if tree.is_array(node) or tree.is_module(node):
            return _Layout.ONE_MODEL
        array_names = [name for name, value in entries if tree.is_array(value)]
        if isinstance(node, list | tuple) and len(array_names) == len(entries):
            return _Layout.ONE_MODEL

        if 2 * len(array_names) > len(entries):
            # {"net": {"a.weight": ...}, "loss": ..., "accuracy": ...} is mostly arrays too.
            wraps_state_dict = any(_has_dotted_keys(value) for _, value in entries)
            if not wraps_state_dict or any("." in name for name in array_names):
                return _Layout.STATE_DICT
        if is_root or len(entries) == 1 or self._has_trainer_entry(entries):
            return _Layout.WRAPPER
        contents = self._flatten(node)
        is_mostly_arrays = len(contents.arrays) > len(contents.left_out)
        return _Layout.ONE_MODEL if is_mostly_arrays else _Layout.WRAPPER

    def _has_trainer_entry(self, entries: Entries) -> bool:
        return any(self._get_trainer_entry_reason(name, value) for name, value in entries)

    def _get_trainer_entry_reason(self, name: str, value: Any) -> Reason | None:
        """Return why an entry among a network's arrays is the trainer's, given clear evidence."""
        if self._tree.is_array(value):
            return None
        if training_state.is_trainer_object(self._tree, value):
            return TRAINING_STATE
        if not training_state.is_training_state_name(name):
            return None
        reason = self.get_non_weights_reason(name, value)
        return None if reason == STRAY_TENSORS else reason  # such as a network's own input scaler

    def _add_state_dict(self, entries: Entries, path: Keys) -> None:
        kept = []
        for name, value in entries:
            if reason := self._get_trainer_entry_reason(name, value):
                self._leave_out((*path, name), value, reason)
            else:
                kept.append((name, value))
        self._add_model(path, self._tree.flatten_entries(kept))

    def _search_wrapper(self, entries: Entries, path: Keys) -> None:
        """Search the entries for models. Loose arrays form a model only if no other is found."""
        models_before = len(self.findings.models)
        is_lightning = any(name == _LIGHTNING_VERSION_KEY for name, _ in entries)
        trainer_keys = _LIGHTNING_TRAINER_KEYS if is_lightning else ()
        arrays = []
        for name, value in entries:
            if self._tree.is_array(value):
                arrays.append((name, value))
            elif name in trainer_keys and self._tree.holds_arrays(value):
                self._leave_out((*path, name), value, self._get_lightning_entry_reason(name, value))
            elif reason := self.get_non_weights_reason(name, value):
                self._leave_out((*path, name), value, reason)
            else:
                self.search(value, (*path, name))

        reasons = [self.get_non_weights_reason(name, value) for name, value in arrays]
        found_model = len(self.findings.models) > models_before
        if not found_model and any(reason != TRAINING_STATE for reason in reasons):
            self._add_model(path, self._tree.flatten_entries(arrays))
            return
        for (name, value), reason in zip(arrays, reasons, strict=True):
            self._leave_out((*path, name), value, reason or STRAY_TENSORS)

    def _get_lightning_entry_reason(self, name: str, value: Any) -> Reason:
        """Return the reason for leaving out one of Lightning's own entries.

        Even a whole network here is only what the model was built from, or a callback's copy.
        """
        if name == "loops":
            return TRAINING_STATE
        return self.get_non_weights_reason(name, value) or STRAY_TENSORS

    def _add_model(self, path: Keys, contents: Flattened) -> None:
        models = self.findings.models
        models[make_unique_name(".".join(path), models)] = contents

    def _leave_out(self, path: Keys, value: Any, reason: Reason) -> None:
        name = ".".join(path)
        kind: ItemKind = "tensor" if self._tree.is_array(value) else "entry"
        is_stray = reason == STRAY_TENSORS
        load = partial(_collect_tensors, self._tree, name, value) if is_stray else None
        self.findings.left_out.append(LeftOut(name, kind, reason, load))

    def _flatten(self, node: Any) -> Flattened:
        if id(node) not in self._flattened:
            self._flattened[id(node)] = self._tree.flatten(node)
        return self._flattened[id(node)]


def _collect_tensors(tree: SavedTree, name: str, node: Any) -> Mapping[str, Tensor]:
    return as_model(tree, tree.flatten_entries([(name, node)])).tensors


def _has_dotted_keys(node: Any) -> bool:
    return any(isinstance(key, str) and "." in key for key in get_fields(node))
