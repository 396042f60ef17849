"""The layout of an output file, planned before any byte is written."""

import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from ckptconv.core.dtypes import UINT8
from ckptconv.core.tensor import Stored, Tensor
from ckptconv.storage.destination import Placeholder
from ckptconv.storage.sources import Source


@dataclass(frozen=True)
class Checksum:
    """The CRC-32 of the bytes from `start` to `stop`, to be written at each offset in `slots`."""

    start: int
    stop: int
    slots: tuple[int, ...]
    as_text: bool = False  # eight hex digits, rather than four little-endian bytes

    def encoded(self, crc: int) -> bytes:
        return b"%08x" % crc if self.as_text else crc.to_bytes(4, "little")


@dataclass(frozen=True)
class FilePlan:
    """A file to write: its parts end to end, and the checksums to fill in afterwards."""

    name: str  # relative to the output folder; "" where the output is this one file
    parts: tuple[bytes | Tensor, ...]
    checksums: tuple[Checksum, ...] = ()  # in order, and never overlapping

    @cached_property
    def size(self) -> int:
        return count_bytes(self.parts)

    def placeholders(self) -> Iterator[Placeholder]:
        for checksum in self.checksums:
            size = len(checksum.encoded(0))
            yield from (Placeholder(offset, size) for offset in checksum.slots)

    def inside(self, folder: str) -> "FilePlan":
        """Return the same plan in a subfolder of the output."""
        return replace(self, name=posixpath.join(folder, self.name))


def count_bytes(parts: Iterable[bytes | Tensor]) -> int:
    return sum(len(part) if isinstance(part, bytes) else part.nbytes for part in parts)


def plan_text_file(name: str, text: str) -> FilePlan:
    """Plan a UTF-8 text file. Characters that UTF-8 cannot encode are escaped."""
    return FilePlan(name, (text.encode(errors="backslashreplace"),))


def plan_copied_file(name: str, source: Source) -> FilePlan:
    """Plan a copy of `source`, which is read only when the file is written."""
    content = Stored(UINT8, (source.size,), source)
    return FilePlan(name, (content,))
