"""An uncompressed zip. zipfile cannot lay one out before it has the members' bytes."""

from __future__ import annotations

import struct
from collections.abc import Iterable

from ckptconv.core.plan import Checksum, FilePlan
from ckptconv.core.tensor import Tensor

_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_CRC_IN_LOCAL, _CRC_IN_CENTRAL = 14, 16
_ALIGNMENT = 64  # torch.load(mmap=True) relies on it
_TOO_LARGE = 0xFFFFFFFF
_VERSION, _UTF8, _DAY_ONE = 45, 0x800, 0x21


def plan(name: str, members: Iterable[tuple[str, bytes | Tensor]]) -> FilePlan:
    parts: list[bytes | Tensor] = []
    directory, position = bytearray(), 0
    spans: list[tuple[int, int, int, int]] = []
    for member, content in members:
        size = len(content) if isinstance(content, bytes) else content.nbytes
        header = _local_header(member.encode(), size, position)
        start = position + len(header)
        spans.append((start, start + size, position, len(directory)))
        directory += _central_header(member.encode(), size, position)
        parts += (header, content)
        position = start + size
    checksums = tuple(
        Checksum(start, stop, (local + _CRC_IN_LOCAL, position + central + _CRC_IN_CENTRAL))
        for start, stop, local, central in spans
        if stop > start
    )
    end = _end_records(len(spans), len(directory), position)
    return FilePlan(name, (*parts, bytes(directory) + end), checksums)


def _zip64_field(values: list[int]) -> bytes:
    return struct.pack(f"<2H{len(values)}Q", 1, 8 * len(values), *values) if values else b""


def _local_header(name: bytes, size: int, position: int) -> bytes:
    extra = _zip64_field([size, size] if size >= _TOO_LARGE else [])
    padding = -(position + _LOCAL.size + len(name) + len(extra) + 4) % _ALIGNMENT
    extra += struct.pack("<2sH", b"FB", padding) + bytes(padding)
    short = min(size, _TOO_LARGE)
    fields = (_VERSION, _UTF8, 0, 0, _DAY_ONE, 0, short, short, len(name), len(extra))
    return _LOCAL.pack(b"PK\3\4", *fields) + name + extra


def _central_header(name: bytes, size: int, position: int) -> bytes:
    extra = _zip64_field([value for value in (size, size, position) if value >= _TOO_LARGE])
    short = min(size, _TOO_LARGE)
    fields = (_VERSION, _VERSION, _UTF8, 0, 0, _DAY_ONE, 0, short, short, len(name), len(extra))
    return _CENTRAL.pack(b"PK\1\2", *fields, 0, 0, 0, 0, min(position, _TOO_LARGE)) + name + extra


def _end_records(count: int, size: int, start: int) -> bytes:
    """Always with the zip64 records, as torch writes them."""
    few, short = min(count, 0xFFFF), (min(size, _TOO_LARGE), min(start, _TOO_LARGE))
    return (
        struct.pack(
            "<4sQ2H2I4Q", b"PK\6\6", 44, _VERSION, _VERSION, 0, 0, count, count, size, start
        )
        + struct.pack("<4sIQI", b"PK\6\7", 0, start + size, 1)
        + struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, few, few, *short, 0)
    )
