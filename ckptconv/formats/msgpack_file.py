"""msgpack as RLlib writes it, with arrays as msgpack-numpy maps."""

from typing import Any

from ckptconv import limits
from ckptconv.errors import damaged
from ckptconv.formats.records import Global, Record
from ckptconv.storage.sources import Source

ARRAY = Global("msgpack_numpy", "array")
_BLOCK = 1 << 16
_MAPS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_LISTS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_LONG_BYTES = {0xC5: 2, 0xC6: 4}  # a marker, and the width of the length after it


def load(source: Source) -> Any:
    import msgpack

    try:
        return _Walker(source).value(0)
    except (msgpack.UnpackException, ValueError, TypeError, IndexError) as error:
        raise damaged(source.label, "its msgpack data is cut off or malformed") from error


class _Walker:
    """Steps through containers, so that arrays stay on disk. The library decodes each leaf."""

    def __init__(self, source: Source) -> None:
        self.source, self.values, self.skipped = source, 0, 0
        self._restart(0)

    def _restart(self, offset: int) -> None:
        import msgpack

        self.unpacker = msgpack.Unpacker(max_buffer_size=limits.PICKLE_BYTES + _BLOCK)
        self.origin = self.block_start = offset
        self.block = b""

    def _feed(self) -> None:
        end = self.block_start + len(self.block)
        limits.check(self.source.label, "bytes of msgpack", end - self.skipped, limits.PICKLE_BYTES)
        more = self.source.read(end, _BLOCK)
        if not more:
            raise ValueError("cut off")
        kept = self.block[-8:]
        self.block, self.block_start = kept + more, end - len(kept)
        self.unpacker.feed(more)

    def value(self, depth: int) -> Any:
        import msgpack

        label, position = self.source.label, self.origin + self.unpacker.tell()
        self.values += 1
        limits.check(label, "levels of nesting", depth, limits.NESTING)
        limits.check(label, "msgpack values", self.values, limits.MSGPACK_VALUES)
        end = self.block_start + len(self.block)
        if position + 5 > end and end < self.source.size:
            self._feed()
        head = self.block[position - self.block_start : position - self.block_start + 5]
        if head[0] in _MAPS:
            count = self.unpacker.read_map_header()
            entries = {_key(self.value(depth + 1)): self.value(depth + 1) for _ in range(count)}
            return Record(ARRAY, (entries,)) if b"nd" in entries else entries
        if head[0] in _LISTS:
            return [self.value(depth + 1) for _ in range(self.unpacker.read_array_header())]
        if width := _LONG_BYTES.get(head[0]):
            length = int.from_bytes(head[1 : 1 + width], "big")
            window = self.source.window(position + 1 + width, length)
            self.skipped += length
            self._restart(window.offset + length)
            return window
        while True:
            try:
                return self.unpacker.unpack()
            except msgpack.OutOfData:
                self._feed()


def _key(key: Any) -> Any:
    return Record(Global("", "key"), (key,)) if isinstance(key, list | dict) else key
