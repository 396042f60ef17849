"""One call of an ATen operation, as the function that lowers it gets it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckptconv.core.tensor import Shape
from ckptconv.policy.aten.arrays import Array, Builder


@dataclass(frozen=True)
class Call:
    """The arguments are by the names of ATen's schema, with their defaults filled in."""

    builder: Builder
    arguments: Mapping[str, Any]
    shape: Shape  # of the result, or of the first if there are several. Any result gets this shape
    dtype: str  # the result's, as torch names it

    @property
    def x(self) -> Array:
        """The first argument."""
        return self.builder.array(next(iter(self.arguments.values())))

    def __getitem__(self, name: str) -> Any:
        """An argument, or None if this form of the operation has no such argument."""
        return self.arguments.get(name)

    def array(self, name: str) -> Array:
        return self.builder.array(self.arguments[name])

    def per_axis(self, name: str, axes: int) -> list[int]:
        """A setting such as a stride, of which one number may stand for all axes."""
        values = list(self[name] or ())
        return values * axes if len(values) == 1 else values


# Where there are several results, each is made only if the program uses it.
Results = Sequence[Callable[[], Array]]
Lowering = Callable[[Call], Array | Results]
