"""CRC-32s, checked as the bytes pass in any order, so that nothing is read twice."""

from __future__ import annotations

import threading
from typing import IO, Any

from zlib_ng.zlib_ng import crc32, crc32_combine

from ckptconv.errors import damaged
from ckptconv.storage.sources import CHUNK, Source

# A scattered read pattern stops being recorded here. What it leaves out is read again at the end.
_MOST_SPANS = 20_000


class Checked(Source):
    """Bytes whose CRC-32 the file records. `part` names them within that file."""

    __slots__ = ("crc", "parent", "part", "size")

    def __init__(self, parent: Source, crc: int, part: str) -> None:
        self.parent, self.crc, self.part, self.size = parent, crc, part, parent.size

    @property
    def label(self) -> str:
        return self.parent.label

    # Equal by value, since Ray's workers send back copies.
    def __hash__(self) -> int:
        return self.crc

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checked) and self._identity() == other._identity()

    def _identity(self) -> tuple[int, int, str, str]:
        return self.crc, self.size, self.part, self.label

    def read_into(self, offset: int, out: memoryview, ledger: Ledger | None) -> None:
        self.parent.read_into(offset, out, None)
        if ledger and not ledger.has_finished(self):
            ledger.record(self, offset, len(out), crc32(out))

    def hand_to_store(self, spool: IO[bytes]) -> None:
        self.parent.hand_to_store(spool)

    def expect(self, crc: int) -> None:
        if crc != self.crc:
            raise damaged(self.label, f"{self.part} fails its CRC-32 check")


class Spans:
    """The CRCs of pieces of one run of bytes. Pieces that touch are joined."""

    __slots__ = ("by_start", "start_by_end")

    def __init__(self) -> None:
        self.by_start: dict[int, tuple[int, int]] = {}  # start: (length, crc)
        self.start_by_end: dict[int, int] = {}

    def add(self, start: int, length: int, crc: int) -> None:
        if start in self.by_start or start + length in self.start_by_end:
            return  # read twice
        if (before := self.start_by_end.pop(start, None)) is not None:
            their_length, their_crc = self.by_start.pop(before)
            start, crc = before, crc32_combine(their_crc, crc, length)
            length += their_length
        if after := self.by_start.pop(start + length, None):
            crc = crc32_combine(crc, after[1], after[0])
            length += after[0]
        self.by_start[start] = (length, crc)
        self.start_by_end[start + length] = start


class Ledger:
    """What one job has read. `finish` must follow before the result is trusted."""

    def __init__(self) -> None:
        self.verified: set[str] = set()
        self.unchecked: set[str] = set()
        self._open: dict[Checked, Spans] = {}
        self._finished: set[Checked] = set()  # those that took more than one read
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def has_finished(self, source: Checked) -> bool:
        return source in self._finished

    def abandon_unfinished(self) -> None:
        """Forget the reads of a job that failed, which no result depends on."""
        self._open.clear()

    def record(self, source: Checked, offset: int, length: int, crc: int) -> None:
        if length == source.size:
            source.expect(crc)
            self.verified.add(source.label)
        elif length:
            with self._lock:
                spans = self._open.get(source) or self._open.setdefault(source, Spans())
                if len(spans.by_start) < _MOST_SPANS or offset in spans.start_by_end:
                    spans.add(offset, length, crc)

    def absorb(self, other: Ledger) -> None:
        self.verified |= other.verified
        self.unchecked |= other.unchecked
        for source, spans in other._open.items():
            for start, (length, crc) in spans.by_start.items():
                self.record(source, start, length, crc)

    def finish(self) -> None:
        """Finish each checksum, reading the padding and whatever else the job passed over."""
        while self._open:
            source, spans = self._open.popitem()
            position = total = 0
            for start, (length, crc) in sorted(spans.by_start.items()):
                if start >= position:
                    total = crc32_combine(_continued(total, source, position, start), crc, length)
                    position = start + length
            source.expect(_continued(total, source, position, source.size))
            self._finished.add(source)
            self.verified.add(source.label)


def _continued(crc: int, source: Source, start: int, stop: int) -> int:
    buffer = memoryview(bytearray(min(CHUNK, stop - start)))
    for offset in range(start, stop, CHUNK):
        piece = buffer[: stop - offset]
        source.read_into(offset, piece, None)
        crc = crc32(piece, crc)
    return crc


def verify(source: Source) -> None:
    """Check a source now, if it has a checksum."""
    if isinstance(source, Checked):
        source.expect(_continued(0, source, 0, source.size))
