"""A compact table of a vocabulary's tokens. As a dict, Gemma's would take 40 MB."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ckptconv.core.arrays import Array

NO_TOKEN = -1

_END = b"\xff"  # follows each text, since NumPy drops a string's trailing NUL bytes


@dataclass(frozen=True)
class _Group:
    """Texts that have the same size in UTF-8, each with its id or its position in a list."""

    keys: Array
    numbers: Array

    def find(self, keys: Array) -> Array:
        """Return the number of each of these texts, or NO_TOKEN. The group must be sorted."""
        positions = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[positions] == keys, self.numbers[positions], NO_TOKEN)

    def iter_by_number(self) -> Iterator[tuple[int, str]]:
        # A memoryview makes one Python integer at a time, where tolist() would hold them all.
        numbers = self.numbers.data
        for position in self.numbers.argsort().data:
            yield numbers[position], _decode_key(self.keys.item(position))

    def split(self, cut: int) -> tuple[Array, Array]:
        """Return the first `cut` bytes of each text, and the rest."""
        rows = self.keys.view(np.uint8).reshape(len(self.keys), -1)
        heads, tails = np.hstack([rows[:, :cut], rows[:, -1:]]), rows[:, cut:].copy()
        return heads.view(f"S{heads.shape[1]}").ravel(), tails.view(f"S{tails.shape[1]}").ravel()


class TokenIds(Mapping[str, int]):
    """The id of each token, in sorted arrays. Look up many tokens with `find_all`."""

    def __init__(self, pairs: Iterable[tuple[str, int]] = ()) -> None:
        self._by_size: dict[int, _Group] = {}  # none is empty
        self.update(pairs)

    def __getitem__(self, text: str) -> int:
        encoded = text.encode(errors="surrogatepass")
        if group := self._by_size.get(len(encoded)):
            position = group.keys.searchsorted(encoded + _END)
            if position < len(group.keys) and group.keys[position] == encoded + _END:
                return int(group.numbers[position])
        raise KeyError(text)

    def __iter__(self) -> Iterator[str]:
        for group in self._by_size.values():
            yield from map(_decode_key, group.keys.tolist())

    def __len__(self) -> int:
        return sum(len(group.keys) for group in self._by_size.values())

    def update(self, pairs: Iterable[tuple[str, int]]) -> None:
        """Add tokens. As in a dict, a text that is given again takes the later id."""
        for size, new in _group_by_size(pairs).items():
            parts = [self._by_size[size], new] if size in self._by_size else [new]
            keys = np.concatenate([part.keys for part in parts])[::-1]
            numbers = np.concatenate([part.numbers for part in parts])[::-1]
            keys, latest = np.unique(keys, return_index=True)
            self._by_size[size] = _Group(keys, numbers[latest])

    def without(self, ids: Collection[int]) -> TokenIds:
        """Return a table of the tokens that have none of these ids."""
        return self._filter(ids, keeps_listed=False)

    def select(self, ids: Collection[int]) -> TokenIds:
        """Return a table of the tokens that have one of these ids."""
        return self._filter(ids, keeps_listed=True)

    def _filter(self, ids: Collection[int], keeps_listed: bool) -> TokenIds:
        listed, table = np.fromiter(ids, np.int64), TokenIds()
        for size, group in self._by_size.items():
            is_kept = np.isin(group.numbers, listed) == keeps_listed
            if is_kept.any():
                table._by_size[size] = _Group(group.keys[is_kept], group.numbers[is_kept])
        return table

    def list_ids(self) -> Array:
        """Return every token's id, in no particular order."""
        return np.concatenate([np.empty(0, np.int32), *(g.numbers for g in self._by_size.values())])

    def iter_by_id(self) -> Iterator[tuple[int, str]]:
        """Yield each token's id and text, lowest id first."""
        groups = self._by_size.values()
        iterators = [group.iter_by_number() for group in groups]
        # Merge the groups. Sorting all the ids tells which group has the next one.
        indexes = np.repeat(np.arange(len(groups), dtype=np.int32), [len(g.keys) for g in groups])
        return (next(iterators[index]) for index in indexes[self.list_ids().argsort()].data)

    def find_all(self, texts: Iterable[str]) -> Array:
        """Return the id of each text, or NO_TOKEN."""
        wanted = _group_by_size((text, position) for position, text in enumerate(texts))
        ids = np.full(sum(len(group.keys) for group in wanted.values()), NO_TOKEN, np.int32)
        for size in wanted.keys() & self._by_size.keys():
            ids[wanted[size].numbers] = self._by_size[size].find(wanted[size].keys)
        return ids

    def count_splits(self) -> Array:
        """Return in how many ways each token is two tokens joined, in the order of `list_ids`."""
        counts = [np.empty(0, np.int32)]
        for size, group in self._by_size.items():
            counts.append(np.zeros(len(group.keys), np.int32))
            for cut in self._by_size:
                if 0 < cut < size and size - cut in self._by_size:
                    heads, tails = group.split(cut)
                    has_head = self._by_size[cut].find(heads) != NO_TOKEN
                    tail_ids = self._by_size[size - cut].find(tails[has_head])
                    counts[-1][has_head] += tail_ids != NO_TOKEN
        return np.concatenate(counts)


def _decode_key(key: bytes) -> str:
    return key[:-1].decode(errors="surrogatepass")


def _group_by_size(pairs: Iterable[tuple[str, int]]) -> dict[int, _Group]:
    buffers: dict[int, tuple[bytearray, array[int]]] = defaultdict(
        lambda: (bytearray(), array("i"))
    )
    for text, number in pairs:
        encoded = text.encode(errors="surrogatepass")
        keys, numbers = buffers[len(encoded)]
        keys += encoded + _END
        numbers.append(number)
    return {
        size: _Group(np.frombuffer(keys, f"S{size + 1}"), np.frombuffer(numbers, np.int32))
        for size, (keys, numbers) in buffers.items()
    }
