"""Verifying CRC-32s as bytes are read, in any order, so that nothing is read twice."""

from __future__ import annotations

import threading
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from zlib_ng.zlib_ng import crc32_combine

if TYPE_CHECKING:
    from ckptconv.storage.checksums import ChecksummedSource

# Scattered reads beyond this many spans are not recorded. Those bytes are read again at the end.
_MAX_SPANS = 20_000

# The CRC-32 of the bytes that were just read, if verifying them computed it, and otherwise None.
# An output that copies those bytes then needs no pass of its own over them.
KnownCrc = int | None


def combine_crcs(first: KnownCrc, second: KnownCrc, second_length: int) -> KnownCrc:
    if first is None or second is None:
        return None
    return crc32_combine(first, second, second_length)


class Spans:
    """The CRCs of byte ranges of one source. Adjacent ranges are merged."""

    __slots__ = ("by_start", "start_by_end")

    def __init__(self) -> None:
        self.by_start: dict[int, tuple[int, int]] = {}  # each range's length and CRC
        self.start_by_end: dict[int, int] = {}

    def add(self, start: int, length: int, crc: int) -> None:
        end = start + length
        if start in self.by_start or end in self.start_by_end:
            return  # it was read twice
        if start in self.start_by_end:
            start = self.start_by_end.pop(start)
            _, crc_before = self.by_start.pop(start)
            crc = crc32_combine(crc_before, crc, length)
        if end in self.by_start:
            length_after, crc_after = self.by_start.pop(end)
            crc = crc32_combine(crc, crc_after, length_after)
            end += length_after
        self.by_start[start] = (end - start, crc)
        self.start_by_end[end] = start


class ChecksumTracker:
    """The checksums of what one job has read. Call `finish` before trusting the result."""

    def __init__(self) -> None:
        self.verified: set[str] = set()  # the files in which a checksum has matched
        self.unchecked: set[str] = set()  # the files from which bytes came with no checksum
        self._unfinished: dict[ChecksummedSource, Spans] = defaultdict(Spans)
        self._finished: set[ChecksummedSource] = set()  # only those that took more than one read
        self._lock = threading.Lock()

    # Ray's workers send their trackers back, and a lock cannot be pickled.
    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def has_finished(self, source: ChecksummedSource) -> bool:
        return source in self._finished

    def record(self, source: ChecksummedSource, offset: int, length: int, crc: int) -> None:
        """Record the CRC of bytes just read. If they are the whole source, verify it now."""
        if length == source.size:
            source.expect(crc)
            self.verified.add(source.label)
            return
        if length == 0:
            return
        with self._lock:
            spans = self._unfinished[source]
            extends_span = offset in spans.start_by_end
            if extends_span or len(spans.by_start) < _MAX_SPANS:
                spans.add(offset, length, crc)

    def merge_from(self, other: ChecksumTracker) -> None:
        """Merge in what another tracker has recorded."""
        self.verified |= other.verified
        self.unchecked |= other.unchecked
        for source, spans in other._unfinished.items():
            for start, (length, crc) in spans.by_start.items():
                self.record(source, start, length, crc)

    def finish(self) -> None:
        """Finish each checksum, reading the padding and whatever else the job skipped."""
        while self._unfinished:
            source, spans = self._unfinished.popitem()
            source.expect(_compute_whole_crc(source, spans))
            self._finished.add(source)
            self.verified.add(source.label)

    def abandon_distant(self, max_unread: int) -> None:
        """Forget each checksum whose finishing would read over `max_unread` more bytes."""
        for source, spans in list(self._unfinished.items()):
            read = sum(length for length, _ in spans.by_start.values())
            if source.size - read > max_unread:
                del self._unfinished[source]

    def abandon_unfinished(self) -> None:
        """Forget the reads of a job that failed, which no result depends on."""
        self._unfinished.clear()


def _compute_whole_crc(source: ChecksummedSource, spans: Spans) -> int:
    """Return the CRC of a whole source, from its spans and from reading the gaps between them."""
    position = crc = 0
    for start, (length, span_crc) in sorted(spans.by_start.items()):
        if start < position:
            continue  # it overlaps the span before it
        crc = source.continue_crc(crc, position, start)
        crc = crc32_combine(crc, span_crc, length)
        position = start + length
    return source.continue_crc(crc, position, source.size)
