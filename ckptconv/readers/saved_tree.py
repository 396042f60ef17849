"""Walking a saved object: dicts, lists and modules, with arrays as the leaves."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import Any

from ckptconv import limits
from ckptconv.core.left_out import NOT_TENSOR, ItemKind, LeftOut, Reason
from ckptconv.core.tensor import Tensor
from ckptconv.formats.records import Record, get_fields

INSIDE_OBJECT = Reason("tensors inside an object that is not a torch module")
_NOT_PERSISTENT = Reason("not in the module's state dict", is_warning=False)
_PLAIN_ATTRIBUTE = Reason("in a module, but neither a parameter nor a buffer")

_MEMBER_DICTS = ("_parameters", "_buffers", "_modules")
_DEFAULT_ARRAY_NAME = "weights"  # arrays saved without names are weights.0, weights.1 and so on
_CONTAINERS = (dict, list, tuple, set, frozenset, Record)
_MAX_VISITS = 4 * limits.TENSORS  # an optimizer has three entries for each of a model's tensors

# Returns a module's tensors and submodules by name, and None for any other object.
Members = Callable[[Record], dict[str, Any] | None]


@dataclass
class Flattened:
    """The arrays under a node by their dotted names, still as the saved object has them."""

    arrays: dict[str, Any] = field(default_factory=dict)
    left_out: list[LeftOut] = field(default_factory=list)
    renamed: list[str] = field(default_factory=list)  # names that were changed to be distinct


def get_module_members(record: Record) -> dict[str, Any] | None:
    """Return what an nn.Module's state_dict() visits, in its order; None for any other object."""
    state = get_fields(record)
    if not all(isinstance(state.get(key), dict) for key in _MEMBER_DICTS):
        return None
    members = {**state["_parameters"], **state["_buffers"], **state["_modules"]}
    not_persistent = state.get("_non_persistent_buffers_set")
    if not isinstance(not_persistent, set):
        not_persistent = set()
    return {
        name: value
        for name, value in members.items()
        if value is not None and name not in not_persistent
    }


def make_unique_name(name: str, taken: Container[str]) -> str:
    """Return the name or, if that is taken, the first free one of NAME~2, NAME~3 and so on."""
    candidate = name
    number = 1
    while candidate in taken:
        number += 1
        candidate = f"{name}~{number}"
    return candidate


class SavedTree:
    """One saved object, whichever file format it came in.

    `is_array` recognizes its arrays, and `tensor` makes a lazy tensor of one, given its name.
    """

    def __init__(
        self,
        label: str,
        is_array: Callable[[Any], bool],
        tensor: Callable[[Any, str], Tensor],
        members: Members = get_module_members,
    ) -> None:
        self.label = label
        self.is_array = is_array
        self.tensor = tensor
        self._members = members
        self._visits = 0
        self._without_arrays: set[int] = set()  # the ids of nodes known to hold no arrays

    def is_module(self, node: Any) -> bool:
        return isinstance(node, Record) and self._members(node) is not None

    def entries(self, node: Any) -> list[tuple[str, Any]]:
        """Return the named children of a dict, a list or a module. Two may have the same name."""
        items: Iterable[tuple[Any, Any]] = ()
        if isinstance(node, dict):
            items = node.items()
        elif isinstance(node, Record):
            items = (self._members(node) or node.entries or {}).items()
        elif isinstance(node, list | tuple) and any(isinstance(x, _CONTAINERS) for x in node):
            items = enumerate(node)
        return [(self.name_of(key), value) for key, value in items]

    def flatten(self, node: Any) -> Flattened:
        """Return every array under a node, and a record of everything else that is there."""
        if self.is_array(node):
            return self.flatten_entries([(f"{_DEFAULT_ARRAY_NAME}.0", node)])
        prefix = f"{_DEFAULT_ARRAY_NAME}." if isinstance(node, list | tuple) else ""
        flattened = Flattened()
        self._collect_node(node, prefix, flattened, depth=0)
        return flattened

    def flatten_entries(self, entries: Iterable[tuple[str, Any]]) -> Flattened:
        flattened = Flattened()
        for name, value in entries:
            self._collect_entry(name, value, flattened, depth=0)
        return flattened

    def holds_arrays(self, node: Any) -> bool:
        """Return whether there is an array anywhere under a node, even inside any object."""
        seen: set[int] = set()
        pending = [(node, 0)]  # with the depth since the last object, whose graphs have no bound
        while pending:
            node, depth = pending.pop()
            if id(node) in seen or id(node) in self._without_arrays:
                continue
            if self.is_array(node):
                return True
            seen.add(id(node))
            self.count_visit(depth)
            depth = 0 if isinstance(node, Record) else depth + 1
            parts = filter(self._may_hold_arrays, _get_children(node))
            pending += [(part, depth) for part in parts]
        self._without_arrays |= seen
        return False

    def count_visit(self, depth: int) -> None:
        """Bound the walk, since shared references let a small pickle describe an endless tree."""
        self._visits += 1
        limits.check(self.label, "levels of nesting", depth, limits.NESTING)
        limits.check(self.label, "entries to look through", self._visits, _MAX_VISITS)

    def _collect_node(self, node: Any, prefix: str, into: Flattened, depth: int) -> None:
        for name, value in self.entries(node):
            self._collect_entry(prefix + name, value, into, depth)
        if self.is_module(node):
            into.left_out += self._list_outside_state_dict(node, prefix)

    def _collect_entry(self, name: str, value: Any, into: Flattened, depth: int) -> None:
        self.count_visit(depth)
        if self.is_array(value):
            self._add_array(name, value, into)
        elif self.is_module(value) or self._has_entries(value):
            self._collect_node(value, f"{name}.", into, depth + 1)
        else:
            reason = INSIDE_OBJECT if self.holds_arrays(value) else NOT_TENSOR
            into.left_out.append(LeftOut(name, "entry", reason))
            count = len(into.left_out)
            limits.check(self.label, "tensors and other entries", count, limits.TENSORS)

    def _add_array(self, name: str, value: Any, into: Flattened) -> None:
        if name in into.arrays:  # {"a": {"b": x}} and {"a.b": y} both flatten to a.b
            name = make_unique_name(f"{name}~{len(into.renamed) + 2}", into.arrays)
            into.renamed.append(name)
        into.arrays[name] = value
        limits.check(self.label, "tensors and other entries", len(into.arrays), limits.TENSORS)

    def _may_hold_arrays(self, node: Any) -> bool:
        return isinstance(node, _CONTAINERS) or self.is_array(node)

    def _has_entries(self, node: Any) -> bool:
        if isinstance(node, list | tuple):
            return any(isinstance(item, _CONTAINERS) for item in node)
        if isinstance(node, Record):
            return bool(node.entries)  # a subclass of dict
        return isinstance(node, dict) and bool(node)

    def _list_outside_state_dict(self, module: Record, prefix: str) -> list[LeftOut]:
        """List the arrays of a pickled module that its state_dict() would not have."""
        state = get_fields(module)
        members = self._members(module) or {}
        left_out = []
        for key, value in get_fields(state.get("_buffers")).items():
            if key not in members and self.is_array(value):
                left_out.append(LeftOut(prefix + self.name_of(key), "tensor", _NOT_PERSISTENT))
        for key, value in state.items():
            if key in members or key in _MEMBER_DICTS or not self.holds_arrays(value):
                continue
            name = self.name_of(key)
            is_cache = name.startswith("_")  # such as the activations of the last forward pass
            reason = _NOT_PERSISTENT if is_cache else _PLAIN_ATTRIBUTE
            kind: ItemKind = "tensor" if self.is_array(value) else "entry"
            left_out.append(LeftOut(prefix + name, kind, reason))
        return left_out

    def name_of(self, key: Any) -> str:
        """Return a key as text. The parts of a tuple are joined by dots."""
        if type(key) is str:
            name = key
        elif isinstance(key, tuple):
            name = ".".join(map(_format_key, key[: limits.NESTING]))
        else:
            name = _format_key(key)
        limits.check(self.label, "characters in a name", len(name), limits.NAME_LENGTH)
        return name


def _format_key(key: Any) -> str:
    if isinstance(key, int) and key.bit_length() > limits.NAME_LENGTH:
        return "<int>"  # str() refuses a very long one
    if isinstance(key, str | bytes | int | float | Record) or key is None:
        return str(key)
    return f"<{type(key).__name__}>"


def _get_children(node: Any) -> Iterable[Any]:
    """Return everything that a container or an object refers to."""
    if isinstance(node, dict):
        return node.values()
    if isinstance(node, Record):
        return (node.args, node.kwargs, node.state, node.items, node.entries)
    return node if isinstance(node, list | tuple | set | frozenset) else ()
