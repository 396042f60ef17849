"""Observation and action spaces, as gymnasium has them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ckptconv.core.tensor import Shape

Path = tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Space:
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
        return self.kind == "Box" and all(
            (abs(b) < float("inf")).all() for b in (self.low, self.high)
        )

    def leaves(self, sort_keys: bool = True, path: Path = ()) -> Iterator[tuple[Path, Space]]:
        if not self.is_nested:
            yield path, self
        for key in sorted(self.children) if sort_keys else self.children:
            yield from self.children[key].leaves(sort_keys, (*path, key))

    def matches(self, other: Space) -> bool:
        mine, theirs = dict(self.leaves()), dict(other.leaves())
        return mine.keys() == theirs.keys() and all(
            (a.kind, a.shape, a.sizes) == (b.kind, b.shape, b.sizes)
            and (a.kind != "Box" or ((a.low == b.low).all() and (a.high == b.high).all()))
            for a, b in zip(mine.values(), theirs.values(), strict=True)
        )

    def __str__(self) -> str:
        if self.kind == "Box":
            return f"Box({_bound(self.low)}, {_bound(self.high)}, {self.shape}, {self.dtype})"
        if self.kind == "Discrete":
            return f"Discrete({self.sizes[0]})"
        if self.kind == "MultiDiscrete":
            return f"MultiDiscrete({list(self.sizes)})"
        if self.kind == "MultiBinary":
            return f"MultiBinary({self.shape[0] if len(self.shape) == 1 else list(self.shape)})"
        if self.kind == "Tuple":
            return f"Tuple({', '.join(map(str, self.children.values()))})"
        return f"Dict({{{', '.join(f'{key!r}: {child}' for key, child in self.children.items())}}})"


def _bound(bound: Any) -> str:
    flat = bound.reshape(-1)
    if flat.size and (flat == flat[0]).all():
        return f"{flat[0]:.4g}"
    return f"[{', '.join(f'{value:.4g}' for value in flat[:6])}{', ...' if flat.size > 6 else ''}]"
