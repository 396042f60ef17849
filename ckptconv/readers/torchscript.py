"""Which attributes of a TorchScript module are in its state dict."""

from __future__ import annotations

import re
from typing import Any

from ckptconv import limits
from ckptconv.formats.document import Document
from ckptconv.formats.records import Record, fields, qualified_name
from ckptconv.readers.state_dicts import Members
from ckptconv.storage.checksums import verify

# Only the archive's source code tells parameters and buffers from other tensors. It is not run.
_CLASS = re.compile(
    r"^class (\w+)\(Module\):\n +__parameters__ = \[(.*)\]\n(?: +__buffers__ = \[(.*)\])?",
    re.MULTILINE,
)


def is_torchscript(document: Document) -> bool:
    return "constants.pkl" in document.members


def script_members(document: Document) -> Members:
    declared: dict[str, list[str]] = {}
    for name, member in document.members.items():
        if name.startswith("code/") and name.endswith(".py"):
            limits.check(document.label, "bytes of text", member.size, limits.TEXT_BYTES)
            verify(member)
            module = name.removeprefix("code/").removesuffix(".py").replace("/", ".")
            for cls, parameters, buffers in _CLASS.findall(member.read().decode(errors="replace")):
                declared[f"{module}.{cls}"] = re.findall(r'"([^"]*)"', parameters + buffers)

    def members(record: Record) -> dict[str, Any] | None:
        if (names := declared.get(qualified_name(record))) is None:
            return None
        state = fields(record)
        own = {name: state[name] for name in names if state.get(name) is not None}
        # Other script objects, such as packed quantized weights, are kept to be reported.
        return own | {k: v for k, v in state.items() if qualified_name(v).startswith("__torch__")}

    return members
