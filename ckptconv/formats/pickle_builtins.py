"""The few calls in a pickle that stand for plain containers, and safe ways to fill those."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ckptconv.formats.records import Global, Record

_UNHASHABLE = Global("", "key")
_PLAIN_KEYS = (str, float, bytes, bool, type(None), Record, Global)


def call(callee: Any, args: Any) -> Any:
    if type(args) is not tuple:
        raise TypeError("a call's arguments are a tuple")
    if type(callee) is Global and callee.name in _KNOWN:
        module, convert = _KNOWN[callee.name]
        if callee.module in module and (value := convert(*args)) is not None:
            return value
    return Record(callee, args)


def set_items(target: dict[Any, Any], values: list[Any]) -> None:
    if type(target) is not dict:
        raise TypeError("only a dict takes items")
    keys = [key if type(key) is str else _as_key(key) for key in values[::2]]
    target.update(zip(keys, values[1::2], strict=True))


def add_members(target: set[Any], values: Any) -> None:
    if type(target) is not set:
        raise TypeError("only a set takes members")
    target.update(map(_as_key, values))


def _as_key(key: Any) -> Any:
    """Hashing a deep tuple overflows the C stack, and huge integers can be made to collide."""
    pending = [key]
    for _ in range(64):
        value = pending.pop()
        if isinstance(value, tuple | frozenset) and len(value) < 64:
            pending.extend(value)
        elif not isinstance(value, _PLAIN_KEYS) and not _is_small_integer(value):
            break
        if not pending:
            return key
    return Record(_UNHASHABLE, (key,))


def _is_small_integer(value: Any) -> bool:
    return isinstance(value, int) and value.bit_length() <= 64


def _mapping(pairs: Any = (), *_: Any) -> dict[Any, Any] | None:
    if pairs == ():
        return {}
    if not isinstance(pairs, list):
        return None
    result: dict[Any, Any] = {}  # Python 2 passed an OrderedDict's items as pairs
    set_items(result, [part for key, value in pairs for part in (key, value)])
    pairs.clear()  # the memo would let a short pickle have one long list copied many times
    return result


def _set(values: Any = (), *_: Any) -> set[Any] | None:
    if values != () and not isinstance(values, list):
        return None
    result: set[Any] = set()
    add_members(result, values)
    if values:
        values.clear()  # as in _mapping
    return result


def _frozenset(values: Any = (), *_: Any) -> frozenset[Any] | None:
    members = _set(values)
    return None if members is None else frozenset(members)


def _latin1(text: Any = None, encoding: Any = None, *_: Any) -> bytes | None:
    """Protocol 2 has no bytes type. Long ones stay records, to be decoded if they are needed."""
    is_short = isinstance(text, str) and len(text) <= 256
    return text.encode("latin-1") if is_short and encoding in ("latin1", "latin-1") else None


def _bytes(*args: Any) -> bytes | None:
    return b"" if not args else args[0] if isinstance(args[0], bytes) else None


def _size(sizes: Any = (), *_: Any) -> tuple[Any, ...] | None:
    return tuple(sizes) if isinstance(sizes, list | tuple) and len(sizes) <= 64 else None


def _old_style_object(*args: Any) -> Record | None:
    return Record(args[0], ()) if args else None


_KNOWN: dict[str, tuple[tuple[str, ...], Callable[..., Any]]] = {
    "OrderedDict": (("collections",), _mapping),
    "defaultdict": (("collections",), lambda *_: {}),
    "set": (("builtins",), _set),
    "frozenset": (("builtins",), _frozenset),
    "bytes": (("builtins",), _bytes),
    "bytearray": (("builtins",), _bytes),
    "encode": (("_codecs",), _latin1),
    "Size": (("torch",), _size),
    "_reconstructor": (("copyreg", "copy_reg"), _old_style_object),
}
