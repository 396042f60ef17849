"""Reading tensors through, a piece at a time on a few threads, without writing them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from ckptconv.commands.output import Progress, counting
from ckptconv.commands.reports import Checksums
from ckptconv.commands.source import settled, unless_changing
from ckptconv.core.tensor import Tensor
from ckptconv.engine.threads import for_each, pace_for
from ckptconv.storage.checksums import Ledger
from ckptconv.storage.tree import Store

Key = TypeVar("Key")


def scan(
    groups: dict[Key, Sequence[Tensor]],
    visit: Callable[[Key, list[Any]], None],
    stores: Sequence[Store],
    progress: Progress | None,
) -> Checksums:
    """`visit` gets the same run of elements from each tensor of a group, as bytes."""
    ledger, pace = Ledger(), pace_for(*stores)
    advance = counting(sum(tensors[0].nbytes for tensors in groups.values()), progress)

    def pieces() -> Iterator[tuple[Key, int, int]]:
        for key, tensors in groups.items():
            step = max(
                max(pace.chunk, tensor.best_read) // max(4, tensor.dtype.size) for tensor in tensors
            )
            total = tensors[0].numel
            yield from ((key, start, min(step, total - start)) for start in range(0, total, step))

    def handle(piece: tuple[Key, int, int]) -> None:
        key, start, count = piece
        visit(key, [tensor.read(start, count, ledger) for tensor in groups[key]])
        advance(count * groups[key][0].dtype.size)

    with unless_changing(*stores):
        for_each(pieces(), lambda: handle, pace.threads)
        return settled(ledger, *stores)
