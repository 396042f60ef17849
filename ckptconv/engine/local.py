"""Read, checksum and write one planned file."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Callable

from zlib_ng.zlib_ng import crc32

from ckptconv.core.plan import Checksum, FilePlan
from ckptconv.engine.jobs import Job, cut
from ckptconv.engine.threads import Pace, for_each
from ckptconv.storage import output_file
from ckptconv.storage.checksums import Ledger, Spans
from ckptconv.storage.destination import Stage

Advance = Callable[[int], None]


def write_all(plans: list[FilePlan], stage: Stage, pace: Pace, advance: Advance) -> Ledger:
    ledger = Ledger()
    for plan in plans:
        write(plan, stage, pace, ledger, advance)
    return ledger


def write(plan: FilePlan, stage: Stage, pace: Pace, ledger: Ledger, advance: Advance) -> None:
    with stage.file(plan.name) as path, output_file.create(path, plan.size, stage.sync) as file:
        checksums = _Checksums(plan.checksums)

        def make_worker() -> Callable[[Job], None]:
            buffer = memoryview(b"")

            def run(job: Job) -> None:
                nonlocal buffer
                if len(buffer) < job.size:
                    buffer = memoryview(bytearray(job.size + 16))
                data = buffer[: job.size]
                job.read_into(data, ledger)
                checksums.add(job.offset, data)
                file.write(job.offset, data)
                advance(job.size)

            return run

        threads = min(pace.threads, 1 + plan.size // pace.chunk)
        for_each(cut(plan.parts, pace.chunk), make_worker, threads)
        checksums.stamp(file)


class _Checksums:
    """The output's own CRCs, gathered as its chunks pass in any order."""

    def __init__(self, wanted: tuple[Checksum, ...]) -> None:
        self.wanted, self.stops = wanted, [checksum.stop for checksum in wanted]
        self.values = [0] * len(wanted)
        self.open: dict[int, Spans] = {}
        self.lock = threading.Lock()

    def add(self, offset: int, data: memoryview) -> None:
        end = offset + len(data)
        for index in range(bisect_right(self.stops, offset), len(self.wanted)):
            start, stop = self.wanted[index][:2]
            if start >= end:
                break
            low, high = max(start, offset), min(stop, end)
            crc = crc32(data[low - offset : high - offset])
            if high - low == stop - start:
                self.values[index] = crc
                continue
            with self.lock:
                spans = self.open.setdefault(index, Spans())
                spans.add(low, high - low, crc)
                length, crc = spans.by_start.get(start, (0, 0))
                if length == stop - start:
                    self.values[index] = crc
                    del self.open[index]

    def stamp(self, file: output_file.OutputFile) -> None:
        for checksum, crc in zip(self.wanted, self.values, strict=True):
            data = b"%08x" % crc if checksum.as_text else crc.to_bytes(4, "little")
            for slot in checksum.slots:
                file.write(slot, memoryview(data))
