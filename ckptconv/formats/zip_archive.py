"""Zip archives, whose members are lazy byte ranges of the file."""

from __future__ import annotations

import stat
import struct
import zipfile
from collections.abc import Iterator

from zlib_ng import zlib_ng

from ckptconv import limits
from ckptconv.errors import UnsupportedError, make_damaged_error
from ckptconv.formats.source_file import SourceFile
from ckptconv.formats.text import decode
from ckptconv.storage.archive import Link, Members
from ckptconv.storage.checksum_tracker import ChecksumTracker
from ckptconv.storage.checksums import ChecksummedSource, verify
from ckptconv.storage.sources import CHUNK, DecodedSource, DerivedSource, Source

# Before each member's bytes lie this header, the member's name and an "extra" field. Of the header
# we need the signature, the flags, and the lengths of those two.
_LOCAL_HEADER = struct.Struct("<4s2xH18xHH")
_LOCAL_SIGNATURE = b"PK\3\4"
# A writer that cannot seek, as torch's is, repeats each member's CRC in a descriptor after it.
_DESCRIPTOR = struct.Struct("<4sI")
_DESCRIPTOR_SIGNATURE = b"PK\7\x08"
_DIRECTORY_ENTRY_SIGNATURE = b"PK\1\2"
_ENCRYPTED_FLAG = 1
_UTF8_FLAG = 0x800
_MAX_UTF8_BYTES = 4  # of one character
_UNIX = 3  # as the system that made a member
_KNOWN_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_RAW_DEFLATE = -15  # how zlib is told that a stream has no header
_CUT_OFF = "it is a zip that is cut off, or whose directory is broken"
_MALFORMED_ERRORS = (
    zipfile.BadZipFile,
    OSError,
    ValueError,
    NotImplementedError,
    OverflowError,
    struct.error,
)


def read_first_name(source: Source) -> bytes:
    """Return the name of the member that a zip starts with, without reading its directory."""
    header = source.read(0, _LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size, b"\0")
    _, _, name_length, _ = _LOCAL_HEADER.unpack(header)
    return source.read(_LOCAL_HEADER.size, name_length)


def read_members(source: Source) -> dict[str, Source]:
    """Return each member's bytes, by its name. Only the zip's directory is read now."""
    return _open_members(source, _read_directory(source))


def read_packed_folder(source: Source) -> Members:
    """Return the files and links of a zipped folder. A name counts there, so all are checked."""
    entries = _read_directory(source)
    members: dict[str, Source | Link] = dict(_open_members(source, entries))
    for entry in entries:
        member = members[entry.filename]
        assert isinstance(member, Source)
        _Payload(source, entry).find_start()
        if entry.create_system == _UNIX and stat.S_ISLNK(entry.external_attr >> 16):
            limits.check(source.label, "characters in a link", member.size, limits.LINK_TEXT)
            verify(member)
            members[entry.filename] = Link(decode(member.read(), "replace"))
    return members


def _read_directory(source: Source) -> list[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(_DirectoryReader(source)) as archive:
            entries = archive.infolist()
    except _MALFORMED_ERRORS as error:
        raise make_damaged_error(source.label, _CUT_OFF) from error
    # Where the end is missing, zipfile finds the directory of the last zip that is stored inside.
    if min((entry.header_offset for entry in entries), default=0) != 0:
        raise make_damaged_error(source.label, _CUT_OFF)
    inflated = sum(entry.file_size for entry in entries if _is_compressed(entry))
    limits.check_expansion(source.label, inflated, source.size)
    return entries


def _open_members(source: Source, entries: list[zipfile.ZipInfo]) -> dict[str, Source]:
    # torch can skip every CRC, or those of all the storages. Otherwise even a CRC of 0 is real.
    kinds_with_crcs = {_is_storage(entry) for entry in entries if entry.CRC}
    members = {
        entry.filename: _open_member(source, entry, has_crc=_is_storage(entry) in kinds_with_crcs)
        for entry in entries
    }
    if len(members) != len(entries):
        raise make_damaged_error(source.label, "two members of the zip have one name")
    return members


def open_member_at(archive: Source, start: int, size: int, name: str) -> ChecksummedSource | None:
    """Open an uncompressed member by its offset, without the directory. None if it has no CRC."""
    descriptor = archive.read(start + size, _DESCRIPTOR.size)
    if len(descriptor) < _DESCRIPTOR.size:
        return None
    signature, crc = _DESCRIPTOR.unpack(descriptor)
    if signature != _DESCRIPTOR_SIGNATURE or crc == 0:
        return None
    return ChecksummedSource(archive.window(start, size), crc, name)


def _is_storage(entry: zipfile.ZipInfo) -> bool:
    return "/data/" in entry.filename and entry.filename.rpartition("/")[2].isdecimal()


def _is_compressed(entry: zipfile.ZipInfo) -> bool:
    return entry.compress_type != zipfile.ZIP_STORED


def _open_member(archive: Source, entry: zipfile.ZipInfo, has_crc: bool) -> Source:
    """Return one member's bytes, which are inflated and checked as they are read."""
    if entry.flag_bits & _ENCRYPTED_FLAG or entry.compress_type not in _KNOWN_METHODS:
        raise UnsupportedError(
            f"{archive.label} is an encrypted zip, or compressed by a method other than deflate. "
            "Unpack it first."
        )
    data: Source = _Payload(archive, entry)
    if _is_compressed(entry):
        data = DecodedSource(data, entry.file_size, _inflate)
    elif entry.compress_size != entry.file_size:
        raise make_damaged_error(archive.label, f"the zip gives two sizes for {entry.filename}")
    return ChecksummedSource(data, entry.CRC, entry.filename) if has_crc and data.size else data


class _Payload(DerivedSource):
    """A member's bytes. Finding their offset takes a read, so that is deferred until needed."""

    __slots__ = ("_start", "header_offset", "name")

    def __init__(self, archive: Source, entry: zipfile.ZipInfo) -> None:
        self.parent = archive
        self.header_offset = entry.header_offset
        self.name = entry.orig_filename
        self.size = entry.compress_size
        archive.window(self.header_offset, _LOCAL_HEADER.size + self.size)  # raises if too short
        self._start: int | None = None

    @property
    def start(self) -> int:
        if self._start is None:
            self._start = self.find_start()
        return self._start

    @property
    def position(self) -> int:
        return self.parent.position + self.start

    def read_into(self, offset: int, out: memoryview, tracker: ChecksumTracker | None) -> None:
        self.parent.read_into(self.start + offset, out, tracker)

    def find_start(self) -> int:
        """Read the member's own header, and raise unless it agrees with the directory."""
        size = _LOCAL_HEADER.size
        header = self.parent.read(self.header_offset, size + _MAX_UTF8_BYTES * len(self.name))
        signature, flags, name_length, extra_length = _LOCAL_HEADER.unpack_from(header)
        name = header[size : size + name_length]
        encoding = "utf-8" if flags & _UTF8_FLAG else "cp437"
        if signature != _LOCAL_SIGNATURE or name.decode(encoding, "replace") != self.name:
            cause = f"{self.name[:200]} is not where the zip's directory says"
            raise make_damaged_error(self.label, cause)
        start: int = self.header_offset + size + name_length + extra_length
        self.parent.window(start, self.size)  # raises if the zip is too short
        return start


def _inflate(source: Source) -> Iterator[bytes]:
    """Decompress a member in pieces, none of which is longer than CHUNK."""
    stream = zlib_ng.decompressobj(_RAW_DEFLATE)
    try:
        for data in source.chunks():
            while not stream.eof:
                piece = stream.decompress(data, CHUNK)
                if not piece:
                    break
                yield piece
                data = stream.unconsumed_tail
    except zlib_ng.error as error:  # type: ignore[misc]
        raise make_damaged_error(source.label, "compressed data in it is broken") from error


class _DirectoryReader(SourceFile):
    """The file that `zipfile` reads a directory from, within the limits."""

    def read(self, size: int = -1) -> bytes:
        data = super().read(size)
        if size > CHUNK:  # a long directory: count its entries before zipfile parses them
            count = data.count(_DIRECTORY_ENTRY_SIGNATURE)
            limits.check(self.source.label, "zip members", count, limits.TENSORS)
        return data
