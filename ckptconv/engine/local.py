"""Reading, checksumming and writing planned files on this machine."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Callable

from zlib_ng.zlib_ng import crc32

from ckptconv.core.plan import Checksum, FilePlan
from ckptconv.core.scratch import allocate_page_aligned
from ckptconv.engine.io_settings import IoSettings
from ckptconv.engine.jobs import Job, split_into_jobs
from ckptconv.engine.progress import Advance
from ckptconv.storage.checksum_tracker import ChecksumTracker, KnownCrc, Spans
from ckptconv.storage.destination import StagingArea, Writer
from ckptconv.storage.threads import for_each

_SLACK = 16  # jobs differ in size by up to one element, and shouldn't each need a new buffer


def write(
    plan: FilePlan,
    staging_area: StagingArea,
    io_settings: IoSettings,
    tracker: ChecksumTracker,
    advance: Advance = lambda amount: None,
) -> None:
    """Write one file. Reads are recorded in `tracker`, which the caller finishes."""
    with staging_area.writer(plan.name, plan.size, plan.placeholders()) as file:
        checksums = _OutputChecksums(plan.checksums, file)

        def make_worker() -> Callable[[Job], None]:
            buffer = memoryview(b"")

            def run(job: Job) -> None:
                nonlocal buffer
                if len(buffer) < job.size:
                    buffer = allocate_page_aligned(job.size + _SLACK)
                data = buffer[: job.size]
                known_crc = job.read_into(data, tracker)
                checksums.add(job.offset, data, known_crc)
                file.write(job.offset, data)
                advance(job.size)

            return run

        file_settings = io_settings.with_upload_streams(staging_area.choose_stream_count(plan.size))
        threads = min(file_settings.threads, 1 + plan.size // file_settings.chunk)
        for_each(split_into_jobs(plan.parts, file_settings.chunk), make_worker, threads)


class _OutputChecksums:
    """The CRCs that an output file stores of its own bytes, computed from chunks in any order.

    Each is filled in as soon as it is known, since an upload holds back the part that it is in.
    """

    def __init__(self, wanted: tuple[Checksum, ...], file: Writer) -> None:
        self._file = file
        self._wanted = []
        for checksum in wanted:
            if checksum.start == checksum.stop:
                self._fill_in(checksum, crc32(b""))
            else:
                self._wanted.append(checksum)
        self._stops = [checksum.stop for checksum in self._wanted]
        self._unfinished: dict[int, Spans] = {}  # by index in `_wanted`
        self._lock = threading.Lock()

    def add(self, offset: int, data: memoryview, known_crc: KnownCrc) -> None:
        """Add `data`, which is at `offset` in the file, to each checksum that it overlaps."""
        end = offset + len(data)
        for index in range(bisect_right(self._stops, offset), len(self._wanted)):
            checksum = self._wanted[index]
            if checksum.start >= end:
                break
            start = max(checksum.start, offset)
            stop = min(checksum.stop, end)
            if known_crc is not None and (start, stop) == (offset, end):
                crc = known_crc
            else:
                crc = crc32(data[start - offset : stop - offset])
            if (start, stop) == (checksum.start, checksum.stop):
                self._fill_in(checksum, crc)
            else:
                self._add_part(index, start, stop - start, crc)

    def _add_part(self, index: int, start: int, length: int, crc: int) -> None:
        checksum = self._wanted[index]
        with self._lock:
            spans = self._unfinished.setdefault(index, Spans())
            spans.add(start, length, crc)
            merged_length, merged_crc = spans.by_start.get(checksum.start, (0, 0))
            if merged_length != checksum.stop - checksum.start:
                return
            del self._unfinished[index]
        self._fill_in(checksum, merged_crc)

    def _fill_in(self, checksum: Checksum, crc: int) -> None:
        data = checksum.encoded(crc)
        for offset in checksum.slots:
            self._file.fill_in(offset, data)
