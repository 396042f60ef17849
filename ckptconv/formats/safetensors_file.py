"""The safetensors header, read here because the library maps the file and cannot give offsets."""

from dataclasses import dataclass
from typing import Any

from ckptconv import limits
from ckptconv.core import dtypes
from ckptconv.core.tensor import Stored, Tensor
from ckptconv.errors import UnsupportedError, damaged
from ckptconv.formats.shapes import as_counts, as_shape
from ckptconv.formats.text import parse_json
from ckptconv.storage.checksums import Checked
from ckptconv.storage.sources import Source

# Our headers start with these bytes and then the CRC-32 of all that follows it. A tool that saves
# new tensors under the old metadata writes compact JSON, so its stale checksum is passed over.
CHECKSUM_PREFIX = b'{"__metadata__": {"ckptconv.crc32": "'
CHECKSUM_SLOT = 8 + len(CHECKSUM_PREFIX)
CHECKED_FROM = CHECKSUM_SLOT + 8
SOURCE_KEY = "ckptconv.source"  # JSON that says which checkpoint the file came from


@dataclass(frozen=True)
class SafetensorsFile:
    tensors: dict[str, Tensor]
    metadata: dict[str, Any]


def read_safetensors(source: Source) -> SafetensorsFile:
    label = source.label
    length = int.from_bytes(source.read(0, 8), "little")
    limits.check(label, "bytes of header", length, limits.HEADER_BYTES)
    raw = source.window(8, length).read()
    limits.check(label, "tensors", raw.count(b"{") - 2, limits.TENSORS)
    limits.check(
        label, "values in its header", raw.count(b",") + raw.count(b"["), 12 * limits.TENSORS
    )
    try:
        header = parse_json(raw.decode(), label)
    except UnicodeDecodeError as error:
        raise damaged(label, "its header is not UTF-8") from error
    if not isinstance(header, dict):
        raise damaged(label, "its header is not a JSON object")
    metadata = header.pop("__metadata__", None)

    data, start = _with_checksum(source, raw, 8 + length)
    entries = sorted(
        (_entry(name, entry, label) for name, entry in header.items()), key=lambda e: e[0]
    )
    tensors: dict[str, Tensor] = {}
    position = 0
    for (begin, end), name, dtype, shape in entries:
        if start + end > data.size:
            raise damaged(
                label, f"it is cut off at {source.size:,} bytes, before the end of {name}"
            )
        tensors[name] = Stored(dtype, shape, data, start + begin)
        if begin != position or end - begin != tensors[name].nbytes:
            raise damaged(label, f"the offsets of {name} don't match its shape or its neighbours")
        position = end
    if start + position != data.size:
        raise damaged(label, "there are bytes after its last tensor")
    in_header_order = {name: tensors[name] for name in header}
    return SafetensorsFile(in_header_order, metadata if isinstance(metadata, dict) else {})


def _with_checksum(source: Source, header: bytes, data_start: int) -> tuple[Source, int]:
    if not header.startswith(CHECKSUM_PREFIX):
        return source, data_start
    try:
        crc = int(header[len(CHECKSUM_PREFIX) :][:8], 16)
    except ValueError as error:
        raise damaged(source.label, "its checksum is not a number") from error
    rest = source.window(CHECKED_FROM, source.size - CHECKED_FROM)
    return Checked(rest, crc, "its content"), data_start - CHECKED_FROM


def _entry(
    name: str, entry: Any, label: str
) -> tuple[tuple[int, ...], str, dtypes.DType, tuple[int, ...]]:
    if not isinstance(entry, dict) or not isinstance(entry.get("dtype"), str):
        raise damaged(label, f"its header has no dtype for {name}")
    if entry["dtype"] not in dtypes.BY_SAFETENSORS:
        raise UnsupportedError(
            f"{label} holds {name} as {entry['dtype'][:20]}, a dtype that is not supported. "
            "Save the model in a dtype of 8 bits or more."
        )
    offsets = as_counts(entry.get("data_offsets"), label)
    if len(offsets) != 2:
        raise damaged(label, f"its header has no offsets for {name}")
    return offsets, name, dtypes.BY_SAFETENSORS[entry["dtype"]], as_shape(entry.get("shape"), label)
