"""Observation and action spaces, mirroring gymnasium's."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ckptconv.core.tensor import Shape

# The keys and positions that lead to one leaf of a nested space. It is () if nothing is nested.
Path = tuple[Any, ...]

_MAX_BOUNDS_SHOWN = 6


@dataclass(frozen=True, eq=False)
class Space:
    """A Dict or Tuple of other spaces, or else a leaf, which describes one array."""

    kind: Literal["Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple"]
    shape: Shape = ()
    dtype: str = "int64"
    low: Any = None  # a Box's bounds, as arrays of its shape
    high: Any = None
    sizes: tuple[int, ...] = ()  # how many choices each entry of a (Multi)Discrete has
    starts_at_zero: bool = True
    children: Mapping[Any, Space] = field(default_factory=dict)  # by key, or by position

    @property
    def is_nested(self) -> bool:
        return self.kind in ("Dict", "Tuple")

    @property
    def is_bounded(self) -> bool:
        """Whether this is a Box whose bounds are all finite."""
        return self.kind == "Box" and _is_finite(self.low) and _is_finite(self.high)

    def leaves(self, sort_keys: bool = True, path: Path = ()) -> Iterator[tuple[Path, Space]]:
        """Yield each leaf with its path, depth first. `path` is that of this space itself."""
        if not self.is_nested:
            yield path, self
        keys = sorted(self.children) if sort_keys else self.children
        for key in keys:
            yield from self.children[key].leaves(sort_keys, (*path, key))

    def matches(self, other: Space) -> bool:
        """Whether both have the same leaves at the same paths. Dtypes are not compared."""
        mine = dict(self.leaves())
        theirs = dict(other.leaves())
        if mine.keys() != theirs.keys():
            return False
        return all(_is_same_leaf(leaf, theirs[path]) for path, leaf in mine.items())

    def __str__(self) -> str:
        if self.kind == "Box":
            low, high = _format_bound(self.low), _format_bound(self.high)
            return f"Box({low}, {high}, {self.shape}, {self.dtype})"
        if self.kind == "Discrete":
            return f"Discrete({self.sizes[0]})"
        if self.kind == "MultiDiscrete":
            return f"MultiDiscrete({list(self.sizes)})"
        if self.kind == "MultiBinary":
            size = self.shape[0] if len(self.shape) == 1 else list(self.shape)
            return f"MultiBinary({size})"
        if self.kind == "Tuple":
            parts = ", ".join(str(child) for child in self.children.values())
            return f"Tuple({parts})"
        entries = ", ".join(f"{key!r}: {child}" for key, child in self.children.items())
        return "Dict({" + entries + "})"


def _is_finite(bound: Any) -> bool:
    return bool((abs(bound) < math.inf).all())


def _is_same_leaf(first: Space, second: Space) -> bool:
    if (first.kind, first.shape, first.sizes) != (second.kind, second.shape, second.sizes):
        return False
    if first.kind != "Box":
        return True
    return bool((first.low == second.low).all() and (first.high == second.high).all())


def _format_bound(bound: Any) -> str:
    """Format a Box's bound as one number if its entries are all equal, or else as a short list."""
    entries = bound.reshape(-1)
    if entries.size and (entries == entries[0]).all():
        return f"{entries[0]:.4g}"
    shown = [f"{entry:.4g}" for entry in entries[:_MAX_BOUNDS_SHOWN]]
    if entries.size > _MAX_BOUNDS_SHOWN:
        shown.append("...")
    return f"[{', '.join(shown)}]"
