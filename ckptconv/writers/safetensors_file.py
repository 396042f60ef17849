"""One safetensors file. The library's own writer needs every tensor in memory."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping

from ckptconv import limits
from ckptconv.core.plan import Checksum, FilePlan
from ckptconv.core.tensor import Tensor
from ckptconv.errors import UnsupportedError
from ckptconv.formats.safetensors_file import (
    CHECKED_FROM,
    CHECKSUM_PREFIX,
    CHECKSUM_SLOT,
    SOURCE_KEY,
)

_BAD_NAME = re.compile(r"^__metadata__$|[\ud800-\udfff]")


def plan(name: str, tensors: Mapping[str, Tensor], source: str) -> FilePlan:
    """Tied names each get a copy, since the format cannot share bytes."""
    # Wider dtypes go first, which aligns every tensor with no padding.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.size)
    entries, end = [], 0
    for key, tensor in ordered:
        if tensor.dtype.safetensors is None or _BAD_NAME.search(key):
            raise UnsupportedError(
                f"safetensors cannot hold {key} ({tensor.dtype}). Write a .pt file, or leave it "
                "out with --exclude."
            )
        start, end = end, end + tensor.nbytes
        entries.append(
            f',{json.dumps(key)}:{{"dtype":"{tensor.dtype.safetensors}",'
            f'"shape":[{",".join(map(str, tensor.shape))}],"data_offsets":[{start},{end}]}}'
        )
    rest = f'00000000","format":"pt","{SOURCE_KEY}":{json.dumps(source)}}}{"".join(entries)}}}'
    header = CHECKSUM_PREFIX + rest.encode()
    header += b" " * (-len(header) % 8)
    limits.check(name or "the output", "bytes of header", len(header), limits.HEADER_BYTES)
    parts: tuple[bytes | Tensor, ...] = (
        len(header).to_bytes(8, "little") + header,
        *(tensor for _, tensor in ordered),
    )
    checksum = Checksum(CHECKED_FROM, 8 + len(header) + end, (CHECKSUM_SLOT,), as_text=True)
    return FilePlan(name, parts, (checksum,))
