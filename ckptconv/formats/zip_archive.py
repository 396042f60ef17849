"""Zip archives, whose members are windows on the file."""

from __future__ import annotations

import io
import struct
import zipfile
from collections.abc import Iterator

from zlib_ng import zlib_ng

from ckptconv import limits
from ckptconv.errors import UnsupportedError, damaged
from ckptconv.storage.checksums import Checked, Ledger
from ckptconv.storage.sources import CHUNK, Decoded, Source

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_MALFORMED = (
    zipfile.BadZipFile,
    OSError,
    ValueError,
    NotImplementedError,
    OverflowError,
    struct.error,
)


def read_members(source: Source) -> dict[str, Source]:
    try:
        with zipfile.ZipFile(_AsFile(source)) as archive:
            entries = archive.infolist()
    except _MALFORMED as error:
        cause = "it is a zip that is cut off, or whose directory is broken"
        raise damaged(source.label, cause) from error
    inflated = sum(entry.file_size for entry in entries if entry.compress_type)
    limits.check_expansion(source.label, inflated, source.size)
    members = {entry.filename: _member(source, entry) for entry in entries}
    if len(members) != len(entries):
        raise damaged(source.label, "two members of the zip have one name")
    return members


def _member(archive: Source, entry: zipfile.ZipInfo) -> Source:
    if entry.flag_bits & 1 or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise UnsupportedError(
            f"{archive.label} is an encrypted zip, or compressed by a method other than deflate. "
            "Unpack it first."
        )
    data: Source = _Payload(archive, entry.header_offset, entry.compress_size)
    if entry.compress_type:
        data = Decoded(data, entry.file_size, _inflate)
    elif entry.compress_size != entry.file_size:
        raise damaged(archive.label, f"the zip gives two sizes for {entry.filename}")
    return Checked(data, entry.CRC, entry.filename) if entry.CRC else data  # torch can skip CRCs


class _Payload(Source):
    """A member's bytes. Finding them takes a read, which waits until they are wanted."""

    __slots__ = ("_start", "archive", "header", "size")

    def __init__(self, archive: Source, header: int, size: int) -> None:
        archive.window(header, _LOCAL_HEADER.size + size)
        self.archive, self.header, self.size, self._start = archive, header, size, 0

    @property
    def label(self) -> str:
        return self.archive.label

    def read_into(self, offset: int, out: memoryview, ledger: Ledger | None) -> None:
        if not self._start:
            header = self.archive.read(self.header, _LOCAL_HEADER.size)
            signature, *lengths = _LOCAL_HEADER.unpack(header)
            if signature != b"PK\3\4":
                raise damaged(self.label, "a member of the zip is not where its directory says")
            start = self.header + len(header) + sum(lengths)
            self._start = self.archive.window(start, self.size).offset
        self.archive.read_into(self._start + offset, out, ledger)


def _inflate(source: Source) -> Iterator[bytes]:
    stream = zlib_ng.decompressobj(-15)
    try:
        for data in source.chunks():
            while not stream.eof and (piece := stream.decompress(data, CHUNK)):
                yield piece
                data = stream.unconsumed_tail
    except zlib_ng.error as error:  # type: ignore[misc]
        raise damaged(source.label, "compressed data in it is broken") from error


class _AsFile(io.RawIOBase):
    def __init__(self, source: Source) -> None:
        self.source, self.position = source, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self.position, self.source.size)[whence]
        if position < 0:
            raise OSError("before the start")  # how zipfile learns that a file is very short
        self.position = position
        return position

    def read(self, size: int = -1) -> bytes:
        limits.check(self.source.label, "bytes of zip directory", size, limits.HEADER_BYTES)
        data = self.source.read(self.position, None if size < 0 else size)
        if size > CHUNK:
            count = data.count(b"PK\1\2")
            limits.check(self.source.label, "zip members", count, limits.TENSORS)
        self.position += len(data)
        return data
