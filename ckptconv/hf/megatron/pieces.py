"""The lazy arithmetic of Megatron's fused tensors."""

from __future__ import annotations

from ckptconv.core import dtypes, stacking
from ckptconv.core.tensor import Tensor
from ckptconv.storage.ledger import Ledger


def queries_keys_values(fused: Tensor, query_rows: int, groups: int) -> list[Tensor]:
    """The rows come group by group: a group's queries, its key, and its value.

    q q k v | q q k v   ->   q q q q, k k, v v
    """
    rows, *columns = fused.shape
    key_rows = (rows - query_rows) // 2
    by_group = stacking.reshaped(fused, (groups, rows // groups, *columns))
    parts, first = [], 0
    for total in (query_rows, key_rows, key_rows):
        part = stacking.sliced(by_group, 1, first, total // groups)
        parts.append(stacking.reshaped(part, (total, *columns)))
        first += total // groups
    return parts


def halves(fused: Tensor) -> list[Tensor]:
    """The gate's rows, and those of the layer that it gates."""
    rows = fused.shape[0] // 2
    return [stacking.sliced(fused, 0, first, rows) for first in (0, rows)]


class PlusOne(Tensor):
    """Another tensor with 1 added to each element, rounded to its dtype as torch would."""

    __slots__ = ("base",)

    def __init__(self, base: Tensor) -> None:
        super().__init__(base.dtype, base.shape)
        self.base = base

    def read_into(self, start: int, out: memoryview, ledger: Ledger | None) -> None:
        from ckptconv.core.arrays import bfloat16_bits, values

        self.base.read_into(start, out, ledger)
        sums = values(out, self.dtype) + 1
        out[:] = (bfloat16_bits(sums) if self.dtype == dtypes.BFLOAT16 else sums).tobytes()
