"""W + scale * B @ A in float32, a few rows at a time."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from ckptconv.core import dtypes
from ckptconv.core.tensor import Tensor
from ckptconv.storage.checksums import Ledger

_BLOCK = 1 << 16  # elements


class LoraSum(Tensor):
    __slots__ = ("a", "b", "scale", "transposed", "weight")

    def __init__(
        self, weight: Tensor, a: Tensor, b: Tensor, scale: float, transposed: bool
    ) -> None:
        super().__init__(dtypes.FLOAT32, weight.shape)
        self.weight, self.a, self.b, self.scale, self.transposed = weight, a, b, scale, transposed

    def read_into(self, start: int, out: memoryview, ledger: Ledger | None) -> None:
        import numpy as np

        from ckptconv.core.arrays import values

        total = np.frombuffer(out, np.float32)
        if self.weight.dtype == dtypes.FLOAT32:
            self.weight.read_into(start, out, ledger)
        else:
            total[:] = values(self.weight.read(start, total.size, ledger), self.weight.dtype)
        left, right = _factors(self, ledger)
        # Always the same blocks of rows, since a product's last bit can depend on its shape.
        width = self.shape[1]
        rows, stop = max(8, _BLOCK // width), start + total.size
        for row in range(start // width // rows * rows, -(-stop // width), rows):
            change = (left[row : row + rows] @ right).reshape(-1)
            change *= np.float32(self.scale)
            low, high = max(start, row * width), min(stop, row * width + change.size)
            total[low - start : high - start] += change[low - row * width : high - row * width]


@lru_cache(maxsize=4)
def _factors(node: LoraSum, ledger: Ledger | None) -> tuple[Any, Any]:
    import numpy as np

    from ckptconv.core.arrays import values

    a, b = (values(t.load(ledger), t.dtype).reshape(t.shape) for t in (node.a, node.b))
    left, right = (a.T, b.T) if node.transposed else (b, a)
    return np.ascontiguousarray(left, np.float32), np.ascontiguousarray(right, np.float32)
