"""A policy's saved weights, named or not, as a state dict."""

from __future__ import annotations

import re
import struct
from typing import Any

from ckptconv.core import dtypes
from ckptconv.core.model import Model
from ckptconv.core.tensor import Stored, Tensor
from ckptconv.errors import CkptconvError, listing
from ckptconv.formats.document import Document
from ckptconv.formats.text import read_json
from ckptconv.readers.state_dicts import Finder
from ckptconv.storage.sources import Memory
from ckptconv.storage.tree import File


def read_weights(document: Document, saved: Any) -> Model:
    if isinstance(saved, dict):
        saved = {name: value for name, value in saved.items() if name != "_optimizer_variables"}
        if list(saved) == ["_state"]:  # MADDPG's list of unnamed arrays
            saved = saved["_state"]
    arrays = Finder(document.label, document.is_tensor).flatten(saved).arrays
    tensors = {name: document.tensor(value, name) for name, value in arrays.items()}
    entries = saved.items() if isinstance(saved, dict) else ()
    numbers = {
        name: value
        for name, value in entries
        if isinstance(name, str) and isinstance(value, int | float)
    }
    if not numbers:
        return Model(tensors, document.label)
    tensors |= {
        name: _scalar(document.number(value) or type(value)(), document.label)
        for name, value in numbers.items()
    }
    return Model(tensors, document.label).warned(
        f"{document.label} stores {listing(f'{name} ({tensors[name].dtype})' for name in numbers)}"
        " as plain numbers, so their dtypes are assumed."
    )


def _scalar(value: float, label: str) -> Tensor:
    """RLlib turns a 0-d tensor into a Python number."""
    if isinstance(value, bool):
        dtype, code = dtypes.BOOL, "?"
    elif isinstance(value, int):
        dtype, code = (
            (dtypes.INT64, "q")
            if value < 1 << 63 and value >= -(1 << 63)
            else (dtypes.FLOAT64, "d")
        )
    elif value != value or abs(value) == float("inf") or _fits_float32(value):
        dtype, code = dtypes.FLOAT32, "f"
    else:
        dtype, code = dtypes.FLOAT64, "d"
    return Stored(dtype, (), Memory(struct.pack(f"<{code}", value), label))


def _fits_float32(value: float) -> bool:
    return abs(value) < 3.4e38 and struct.unpack("f", struct.pack("f", value)) == (value,)


def recorded_version(file: File | None) -> str | None:
    """Ray's version from a JSON file that nothing else depends on."""
    try:
        version = read_json(file).get("ray_version") if file else None
    except CkptconvError:
        return None
    return version[:40] if isinstance(version, str) else None


def version_numbers(version: str | None) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall("[0-9]{1,6}", version or "")[:2])


def recorded_iteration(file: File | None) -> int | None:
    """From an algorithm's state or a .tune_metadata. The weights don't depend on either."""
    try:
        document = Document(file) if file else None
        root = document.root if document and isinstance(document.root, dict) else {}
        step = document and document.number(root.get("training_iteration", root.get("iteration")))
    except CkptconvError:
        return None
    return step if type(step) is int else None
