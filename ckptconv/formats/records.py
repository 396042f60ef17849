"""What a pickle's classes and calls become here: plain descriptions that do nothing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ckptconv.storage.sources import Source


@dataclass(frozen=True, slots=True)
class Global:
    """A name that `pickle` would have imported."""

    module: str
    name: str


@dataclass(frozen=True, slots=True)
class LongText:
    """A long string, left on disk as UTF-8. Protocol 2 stores arrays this way."""

    source: Source


class Record:
    """A call that `pickle` would have made, and whatever it would then have put in the result."""

    __slots__ = ("args", "callee", "entries", "items", "kwargs", "state")

    def __init__(self, callee: Any, args: tuple[Any, ...], kwargs: Any = None) -> None:
        self.callee, self.args, self.kwargs = callee, args, kwargs
        self.state: Any = None
        self.items: list[Any] | None = None
        self.entries: dict[Any, Any] | None = None

    def __repr__(self) -> str:
        return f"<{class_name(self) or 'object'}>"


PERSISTENT = Global("", "persistent id")


def class_name(value: Any) -> str:
    """The short name of a class, or of a record's class; "" for anything else."""
    return qualified_name(value).rpartition(".")[2]


def qualified_name(value: Any) -> str:
    for _ in range(4):
        if isinstance(value, Global):
            return f"{value.module}.{value.name}"
        if not isinstance(value, Record):
            break
        if _is_class_by_value(value):
            return f"{_module_by_value(value)}.{value.args[1]}"
        value = value.callee
    return ""


def _is_class_by_value(record: Record) -> bool:
    """cloudpickle stores a class from the training script as a call that makes a skeleton."""
    callee, args = record.callee, record.args
    is_skeleton = isinstance(callee, Global) and callee.name == "_make_skeleton_class"
    return is_skeleton and len(args) > 3 and isinstance(args[1], str)


def _module_by_value(record: Record) -> str:
    module = record.args[3].get("__module__") if isinstance(record.args[3], dict) else None
    return module if isinstance(module, str) else "__main__"


def fields(value: Any) -> dict[Any, Any]:
    """A dict as it is, or an object's attributes; {} for anything else."""
    if isinstance(value, dict):
        return value
    if not isinstance(value, Record):
        return {}
    if value.entries:
        return value.entries
    state = value.state
    if isinstance(state, tuple) and len(state) == 2:  # (__dict__, slots)
        return {k: v for part in state if isinstance(part, dict) for k, v in part.items()}
    return state if isinstance(state, dict) else {}


def dig(value: Any, *keys: Any) -> Any:
    """Follow keys, attributes and indexes. None if the way ends early."""
    for key in keys:
        if isinstance(value, list | tuple):
            value = value[key] if isinstance(key, int) and -len(value) <= key < len(value) else None
        else:
            value = fields(value).get(key)
    return value
