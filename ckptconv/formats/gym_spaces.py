"""Spaces as checkpoints store them: pickled gym objects, or RLlib's dicts."""

from __future__ import annotations

from typing import Any

from ckptconv import limits
from ckptconv.core import dtypes
from ckptconv.core.spaces import Space
from ckptconv.errors import UnsupportedError, damaged
from ckptconv.formats.document import Document
from ckptconv.formats.records import Record, class_name, dig, fields
from ckptconv.formats.shapes import as_count, as_shape

_KINDS = {"box": "Box", "discrete": "Discrete", "multi-discrete": "MultiDiscrete",
          "multi-binary": "MultiBinary", "dict": "Dict", "tuple": "Tuple"}  # fmt: skip
_MOST_PARTS = 10_000


def read_space(value: Any, document: Document) -> Space | None:
    return None if value is None else _Reader(document).space(value, 0)


def original_space(value: Any) -> Any:
    """The environment's own space, if the old API flattened it into this one."""
    return dig(value, "original_space")


class _Reader:
    def __init__(self, document: Document) -> None:
        self.document, self.label, self.parts = document, document.label, 0

    def space(self, value: Any, depth: int) -> Space:
        self.parts += 1
        limits.check(self.label, "parts in a space", self.parts, _MOST_PARTS)
        limits.check(self.label, "levels of nesting", depth, limits.NESTING)
        if isinstance(dig(value, "space"), dict):
            value = dig(value, "space")
        name = class_name(value) if isinstance(value, Record) else dig(value, "space")
        kind = _KINDS.get(name, name) if isinstance(name, str) else None
        state = fields(value)
        if kind in ("Dict", "FlexDict"):
            children = state.get("spaces", state)
            if not isinstance(children, dict) or {type(key) for key in children} not in (
                {str},
                {int},
            ):
                raise damaged(self.label, "a Dict space is empty, or has keys of mixed kinds")
            return Space(
                "Dict", children={k: self.space(v, depth + 1) for k, v in children.items()}
            )
        if kind == "Tuple" and isinstance(state.get("spaces"), list | tuple) and state["spaces"]:
            parts = (self.space(child, depth + 1) for child in state["spaces"])
            return Space("Tuple", children=dict(enumerate(parts)))
        if kind == "Box":
            return self._box(state)
        if kind in ("Discrete", "MultiDiscrete", "MultiBinary"):
            return self._discrete(kind, state)
        raise UnsupportedError(
            f"{self.label} has a space of the kind {kind or 'unknown'}, which is not supported. "
            "`ckptconv convert` can still give you the weights."
        )

    def _box(self, state: dict[Any, Any]) -> Space:
        low, high = (self.document.array(state.get(key)) for key in ("low", "high"))
        shape = state.get("_shape", state.get("shape"))
        if isinstance(shape, list | tuple) and not shape and low.size == high.size == 1:
            low, high = low.reshape(()), high.reshape(())
        if low.shape != high.shape or low.dtype.name not in dtypes.BY_NAME or low.dtype.kind == "c":
            raise damaged(self.label, "a Box's bounds don't agree")
        return Space("Box", low.shape, low.dtype.name, low, high.astype(low.dtype))

    def _discrete(self, kind: str, state: dict[Any, Any]) -> Space:
        counts = self.document.array(state.get("nvec" if kind == "MultiDiscrete" else "n"))
        sizes = tuple(as_count(size, self.label) for size in counts.reshape(-1).tolist())
        if not sizes or 0 in sizes:
            raise damaged(self.label, f"a {kind} space is empty")
        limits.check(self.label, "parts in a space", len(sizes), _MOST_PARTS)
        if kind == "MultiBinary":
            return Space("MultiBinary", as_shape(sizes, self.label), "int8")
        at_zero = state.get("start") is None or not self.document.array(state["start"]).any()
        if kind == "Discrete":
            return Space("Discrete", sizes=sizes[:1], starts_at_zero=at_zero)
        return Space("MultiDiscrete", counts.shape, sizes=sizes, starts_at_zero=at_zero)
