"""Read, checksum and write planned files, on this machine."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Callable

from zlib_ng.zlib_ng import crc32

from ckptconv.core.plan import Checksum, FilePlan
from ckptconv.engine.jobs import Job, cut
from ckptconv.engine.progress import Advance
from ckptconv.engine.threads import Pace, for_each
from ckptconv.storage import output_file
from ckptconv.storage.destination import Stage
from ckptconv.storage.ledger import Ledger, Spans

_SLACK = 16  # jobs differ in size by up to one element, and shouldn't each need a new buffer


def write_all(
    plans: list[FilePlan], stage: Stage, pace: Pace, ledger: Ledger, advance: Advance
) -> None:
    """Write each file into `stage`. The ledger learns what was read, and is left to be finished."""
    for plan in plans:
        _write(plan, stage, pace, ledger, advance)


def _write(plan: FilePlan, stage: Stage, pace: Pace, ledger: Ledger, advance: Advance) -> None:
    with stage.file(plan.name) as path, output_file.create(path, plan.size, stage.sync) as file:
        checksums = _OutputChecksums(plan.checksums)

        def make_worker() -> Callable[[Job], None]:
            buffer = memoryview(b"")

            def run(job: Job) -> None:
                nonlocal buffer
                if len(buffer) < job.size:
                    buffer = memoryview(bytearray(job.size + _SLACK))
                data = buffer[: job.size]
                job.read_into(data, ledger)
                checksums.add(job.offset, data)
                file.write(job.offset, data)
                advance(job.size)

            return run

        threads = min(pace.threads, 1 + plan.size // pace.chunk)
        for_each(cut(plan.parts, pace.chunk), make_worker, threads)
        checksums.write_into(file)


class _OutputChecksums:
    """The CRCs that a file records of its own bytes, gathered as its chunks pass in any order."""

    def __init__(self, wanted: tuple[Checksum, ...]) -> None:
        self._wanted = wanted
        self._stops = [checksum.stop for checksum in wanted]
        self._values = [0] * len(wanted)
        self._unfinished: dict[int, Spans] = {}  # by index in `wanted`
        self._lock = threading.Lock()

    def add(self, offset: int, data: memoryview) -> None:
        """Count `data`, which lies at `offset` of the file, towards each checksum it overlaps."""
        end = offset + len(data)
        for index in range(bisect_right(self._stops, offset), len(self._wanted)):
            checksum = self._wanted[index]
            if checksum.start >= end:
                break
            start = max(checksum.start, offset)
            stop = min(checksum.stop, end)
            crc = crc32(data[start - offset : stop - offset])
            if (start, stop) == (checksum.start, checksum.stop):
                self._values[index] = crc
            else:
                self._add_part(index, start, stop - start, crc)

    def _add_part(self, index: int, start: int, length: int, crc: int) -> None:
        checksum = self._wanted[index]
        with self._lock:
            spans = self._unfinished.setdefault(index, Spans())
            spans.add(start, length, crc)
            joined_length, joined_crc = spans.by_start.get(checksum.start, (0, 0))
            if joined_length == checksum.stop - checksum.start:
                self._values[index] = joined_crc
                del self._unfinished[index]

    def write_into(self, file: output_file.OutputFile) -> None:
        for checksum, crc in zip(self._wanted, self._values, strict=True):
            data = b"%08x" % crc if checksum.as_text else crc.to_bytes(4, "little")
            for slot in checksum.slots:
                file.write(slot, memoryview(data))
