"""Finding the models in a saved object, whatever else was saved with them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ckptconv import limits
from ckptconv.formats.records import Record, fields

# Keys beside a model that are never one themselves.
_TRAINING_STATE = re.compile(
    r"(.*[_.])?(optim(s|i[sz]ers?)?|opt_state|\w*schedulers?|rng|random_states?)([_.].*)?"
    r"|(.*[_.])?(opt|sched|args|config|cfg|hparams|hyper_parameters|replay_buffer)"
    r"|opt_.{1,3}|callbacks|loops|dataloader\w*|train_state|amp|(grad_|loss_)?scaler",
    re.IGNORECASE,
)
# These are a model only if they hold layers, as a history_encoder or a loss_head does.
_BOOKKEEPING = re.compile(
    r"(.*[_.])?(\w*scaler\w*|amp|metrics|\w*history|loss(es)?)([_.].*)?", re.IGNORECASE
)
Members = Callable[[Record], dict[str, Any] | None]


@dataclass
class Found:
    """Arrays by name, still as the saved object has them."""

    arrays: dict[str, Any] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)  # entries that aren't tensors


def module_members(record: Record) -> dict[str, Any] | None:
    """What an nn.Module's state_dict() visits, in its order; None for any other object."""
    state = fields(record)
    if not all(isinstance(state.get(key), dict) for key in ("_parameters", "_buffers", "_modules")):
        return None
    transient = state.get("_non_persistent_buffers_set")
    transient = transient if isinstance(transient, set) else set()
    buffers = {name: value for name, value in state["_buffers"].items() if name not in transient}
    members = {**state["_parameters"], **buffers, **state["_modules"]}
    return {name: value for name, value in members.items() if value is not None}


class Finder:
    def __init__(
        self, label: str, is_array: Callable[[Any], bool], members: Members = module_members
    ) -> None:
        self.label, self.is_array, self.members = label, is_array, members
        self.loose: list[str] = []  # arrays beside the models, which belong to none
        self._visits = 0

    def models(self, root: Any, path: tuple[str, ...] = ()) -> dict[str, Found]:
        """Each model, named by the keys that lead to it."""
        self._count(len(path))
        if self._is_module(root) or self.is_array(root) or self._is_array_list(root):
            return {".".join(path): self.flatten(root)}
        entries = dict(self._entries(root))
        if "param_groups" in entries:
            return {}
        direct = [name for name, value in entries.items() if self.is_array(value)]
        is_wrapper = not path or len(entries) == 1 or any(map(_TRAINING_STATE.fullmatch, entries))
        has_state_dict = any("." in str(key) for value in entries.values() for key in fields(value))
        is_mostly_tensors = len(direct) * 2 > len(entries)
        if is_mostly_tensors and (any("." in name for name in direct) or not has_state_dict):
            kept = {
                n: v for n, v in entries.items() if n in direct or not _TRAINING_STATE.fullmatch(n)
            }
            return {".".join(path): self.flatten(kept)}
        if (
            not is_wrapper
            and (found := self.flatten(root)).arrays
            and len(found.skipped) < len(found.arrays)
        ):
            return {".".join(path): found}
        inner: dict[str, Found] = {}
        for name, value in entries.items():
            if not self.is_array(value) and not _TRAINING_STATE.fullmatch(name):
                inner |= self._unless_bookkeeping(name, self.models(value, (*path, name)))
        if inner:
            is_usual = (_TRAINING_STATE.fullmatch, _BOOKKEEPING.fullmatch)
            self.loose += [name for name in direct if not any(test(name) for test in is_usual)]
            return inner
        others = [name for name, value in entries.items() if not self.is_array(value)]
        return {".".join(path): Found({n: entries[n] for n in direct}, others)} if direct else {}

    def _unless_bookkeeping(self, name: str, models: dict[str, Found]) -> dict[str, Found]:
        names = (key for found in models.values() for key in found.arrays)
        if not _BOOKKEEPING.fullmatch(name) or any(
            key.endswith(("weight", "bias")) for key in names
        ):
            return models
        self.loose += list(models)
        return {}

    def flatten(self, root: Any) -> Found:
        found = Found()
        nameless = self.is_array(root) or isinstance(root, list | tuple)
        self._collect(
            [root] if self.is_array(root) else root, "weights." if nameless else "", found, 0
        )
        return found

    def _collect(self, node: Any, prefix: str, found: Found, depth: int) -> None:
        for name, value in self._entries(node):
            self._count(depth)
            if self.is_array(value):
                found.arrays[prefix + name] = value
            elif self._is_module(value) or (isinstance(value, dict | list | tuple) and value):
                self._collect(value, f"{prefix}{name}.", found, depth + 1)
            else:
                found.skipped.append(prefix + name)

    def _entries(self, node: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(node, list | tuple):
            holds_more = any(isinstance(item, dict | list | tuple | Record) for item in node[:8])
            items: Any = enumerate(node) if holds_more else ()
        elif isinstance(node, Record):
            items = (self.members(node) or node.entries or {}).items()
        else:
            items = node.items() if isinstance(node, dict) else ()
        for key, value in items:
            if isinstance(key, str | int):
                limits.check(self.label, "characters in a name", len(str(key)), limits.NAME_LENGTH)
                yield str(key), value

    def _is_module(self, node: Any) -> bool:
        return isinstance(node, Record) and self.members(node) is not None

    def _is_array_list(self, node: Any) -> bool:
        return isinstance(node, list | tuple) and bool(node) and all(map(self.is_array, node))

    def _count(self, depth: int) -> None:
        """Shared references let a small pickle describe an endless tree."""
        self._visits += 1
        limits.check(self.label, "levels of nesting", depth, limits.NESTING)
        limits.check(self.label, "tensors and other entries", self._visits, limits.TENSORS)
