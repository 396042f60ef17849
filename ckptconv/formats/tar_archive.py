"""Tar archives, whose members are byte ranges of the file or, if it is compressed, of a copy."""

from __future__ import annotations

import bz2
import io
import lzma
import posixpath
import tarfile
from collections.abc import Iterator
from typing import Any

from zlib_ng import gzip_ng, zlib_ng

from ckptconv import limits
from ckptconv.errors import UnsupportedError, make_damaged_error
from ckptconv.formats.source_file import SourceFile
from ckptconv.storage.archive import Link, Members
from ckptconv.storage.sources import CHUNK, DecodedSource, Source

_OPENERS_BY_MAGIC: dict[bytes, Any] = {
    b"\x1f\x8b\x08": gzip_ng.open,
    b"\xfd7z": lzma.open,
    b"BZh": bz2.open,
}
_MAGIC_BYTES = 3
_TAR_MAGIC = slice(257, 262)  # holds "ustar" in the first header
_STREAM_ERRORS = (OSError, EOFError, lzma.LZMAError, zlib_ng.error)


def is_tar(source: Source) -> bool:
    is_compressed = source.read(0, _MAGIC_BYTES) in _OPENERS_BY_MAGIC
    head = next(_decompress(source), b"") if is_compressed else source.read(0, _TAR_MAGIC.stop)
    return head[_TAR_MAGIC] == b"ustar"


def read_members(source: Source) -> Members:
    """Return each file's bytes and each symbolic link, by its name."""
    if source.read(0, _MAGIC_BYTES) in _OPENERS_BY_MAGIC:
        source = DecodedSource.in_full(source, _decompress)
    members: dict[str, Source | Link | None] = {}
    for entry in _read_entries(source):
        name = posixpath.normpath(entry.name)
        limits.check(source.label, "characters in a link", len(entry.linkname), limits.LINK_TEXT)
        if entry.issparse():
            raise UnsupportedError(
                f"{source.label} holds a sparse file, {name[:200]}. Unpack it first."
            )
        if entry.issym():
            members[name] = Link(entry.linkname)
        elif entry.islnk():  # another name for an earlier member
            members[name] = members.get(
                posixpath.normpath(entry.linkname), Link(f"/{entry.linkname}")
            )
        elif entry.isreg():
            members[name] = source.window(entry.offset_data, entry.size)
        elif entry.isdir():
            members[name] = None
    return members


def _read_entries(source: Source) -> list[tarfile.TarInfo]:
    entries: list[tarfile.TarInfo] = []
    cause = "it is a tar archive that is cut off, or has a broken header"
    broken = make_damaged_error(source.label, cause)
    try:
        with tarfile.open(fileobj=SourceFile(source), mode="r:") as archive:
            for entry in archive:
                entries.append(entry)
                limits.check(source.label, "members", len(entries), limits.TENSORS)
                if entry.size < 0:
                    raise broken
            end = archive.offset
    except (tarfile.TarError, ValueError, OSError, RecursionError) as error:
        raise broken from error
    # tarfile mistakes a broken header for the end of the archive, which is a block of zeros.
    if source.read(end, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise broken
    if b"ustar" in source.read(end, 2 * tarfile.RECORDSIZE):
        raise UnsupportedError(
            f"{source.label} is several tar archives in a row. Unpack it with `tar --ignore-zeros`."
        )
    if source.size - end > _compute_max_padding(source.size):
        cause = "it ends in more zeros than tar writes, as an interrupted download does"
        raise make_damaged_error(source.label, cause)
    return entries


def _compute_max_padding(size: int) -> int:
    """Return how much may follow the last member: two blocks, and the rest of a record.

    A record has 20 blocks by default. `tar -b` sets another size, usually a power of two.
    """
    largest_power_of_two = size & -size
    return 2 * tarfile.BLOCKSIZE + max(tarfile.RECORDSIZE, largest_power_of_two)


def _decompress(source: Source) -> Iterator[bytes]:
    """Yield the decompressed stream in pieces. Its own checksum is verified at the end."""
    open_stream = _OPENERS_BY_MAGIC[source.read(0, _MAGIC_BYTES)]
    total = 0
    try:
        # The buffer is large for the sake of a bucket, where each read is a request.
        with open_stream(io.BufferedReader(SourceFile(source), 8 * CHUNK)) as stream:
            while piece := stream.read(CHUNK):
                total += len(piece)
                limits.check_expansion(source.label, total, source.size)
                yield piece
    except _STREAM_ERRORS as error:  # type: ignore[misc]
        cause = "it is cut off, or its compressed data is broken"
        raise make_damaged_error(source.label, cause) from error
