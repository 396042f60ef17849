"""One safetensors file. The library's own writer needs every tensor in memory."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from ckptconv import limits
from ckptconv.core.plan import Checksum, FilePlan
from ckptconv.core.tensor import Tensor
from ckptconv.errors import UnsupportedError
from ckptconv.formats.safetensors_file import (
    CHECKED_FROM,
    CHECKSUM_KEY,
    CHECKSUM_PREFIX,
    CHECKSUM_SLOT,
    SOURCE_KEY,
)

_ALIGNMENT = 8  # of the data, and also the size of the header's length
_IMPOSSIBLE_NAME = re.compile(r"^__metadata__$|[\ud800-\udfff]")  # half a character isn't UTF-8
_NO_METADATA: Mapping[str, str] = MappingProxyType({})


def plan(
    name: str,
    tensors: Mapping[str, Tensor],
    source: str,
    metadata: Mapping[str, str] = _NO_METADATA,
) -> FilePlan:
    """Lay out the file `name`, with `source` as the record of where it came from.

    Tied names each get a copy, since the format cannot share bytes.
    """
    # Wider dtypes go first, which aligns every tensor with no padding.
    ordered = dict(sorted(tensors.items(), key=lambda item: item[1].dtype.size, reverse=True))
    ours = {CHECKSUM_KEY: "00000000", "format": "pt", SOURCE_KEY: source}
    header = _encoded({"__metadata__": ours | dict(metadata), **_entries(ordered)})
    limits.check(name or "the output", "bytes of header", len(header), limits.HEADER_BYTES)

    start = len(header).to_bytes(_ALIGNMENT, "little") + header
    size = len(start) + sum(tensor.nbytes for tensor in ordered.values())
    checksum = Checksum(CHECKED_FROM, size, slots=(CHECKSUM_SLOT,), as_text=True)
    return FilePlan(name, (start, *ordered.values()), (checksum,))


def _entries(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Any]]:
    """What the header says of each tensor, given that they lie end to end in this order."""
    entries = {}
    offset = 0
    for name, tensor in tensors.items():
        if tensor.dtype.safetensors is None or _IMPOSSIBLE_NAME.search(name):
            raise UnsupportedError(
                f"safetensors cannot hold {name} ({tensor.dtype}). "
                "Write a .pt file, or leave it out with --exclude."
            )
        end = offset + tensor.nbytes
        entries[name] = {
            "dtype": tensor.dtype.safetensors,
            "shape": tensor.shape,
            "data_offsets": (offset, end),
        }
        offset = end
    return entries


def _encoded(header: dict[str, Any]) -> bytes:
    """Compact JSON, padded with spaces, but for the two spaces that mark our checksum as live."""
    compact = json.dumps(header, separators=(",", ":")).encode()
    marked = CHECKSUM_PREFIX + compact.removeprefix(CHECKSUM_PREFIX.replace(b" ", b""))
    return marked + b" " * (-len(marked) % _ALIGNMENT)
