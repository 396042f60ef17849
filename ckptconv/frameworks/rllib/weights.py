"""A policy's saved weights as a state dict, and the iteration at which they were saved."""

from __future__ import annotations

import math
import struct
from contextlib import suppress
from typing import Any

from ckptconv.core import dtypes
from ckptconv.core.dtypes import DType
from ckptconv.core.left_out import NO_WEIGHTS, STRAY_TENSORS, TRAINING_STATE, LeftOut
from ckptconv.core.model import Model
from ckptconv.core.tensor import Stored, Tensor
from ckptconv.errors import CkptconvError, format_names
from ckptconv.formats.document import Document
from ckptconv.readers.state_dicts import make_tree, read_model
from ckptconv.storage.sources import MemorySource
from ckptconv.storage.tree import File

_OPTIMIZER_KEY = "_optimizer_variables"
# The arrays under these are counters, the bounds of spaces, and the statistics of filters.
_SETTINGS_KEYS = frozenset(
    [
        "global_timestep",
        "num_grad_updates",
        "policy_spec",
        "connector_configs",
        "_exploration_state",
    ]
)
_INT64_LIMIT = 1 << 63
_FLOAT32_LIMIT = 3.4e38


def read_weights(document: Document, saved: Any) -> Model:
    """Make a model from `saved`: a dict or list of arrays, one array, or a pickled network.

    RLlib turns each 0-d tensor into a Python number. These become tensors again, in the dtype
    that torch gives such a number.
    """
    weights = _drop_optimizer_state(saved)
    scalars = _read_scalars(document, weights)
    if scalars:
        weights = {name: value for name, value in weights.items() if name not in scalars}
    model = read_model(document, weights).with_tensors(scalars)
    if isinstance(saved, dict) and _OPTIMIZER_KEY in saved:
        model = model.with_left_out([LeftOut(_OPTIMIZER_KEY, "entry", TRAINING_STATE)])
    if not scalars:
        return model
    described = format_names(f"{name} ({tensor.dtype})" for name, tensor in scalars.items())
    return model.with_notes(f"gave the plain numbers {described} their usual dtypes")


def read_policy_state(document: Document, state: dict[Any, Any]) -> Model:
    """Return the model under "weights" in a policy's state. Other entries count as left out."""
    tree = make_tree(document)
    left_out = []
    for name, value in tree.entries(state):
        if name == "weights":
            continue
        if name == _OPTIMIZER_KEY:
            reason = TRAINING_STATE
        elif name in _SETTINGS_KEYS or not tree.holds_arrays(value):
            reason = NO_WEIGHTS
        else:
            reason = STRAY_TENSORS
        left_out.append(LeftOut(name, "entry", reason))
    return read_weights(document, state["weights"]).with_left_out(left_out)


def _drop_optimizer_state(saved: Any) -> Any:
    if not isinstance(saved, dict):
        return saved
    weights = {name: value for name, value in saved.items() if name != _OPTIMIZER_KEY}
    if list(weights) == ["_state"]:  # MADDPG's list of unnamed arrays
        return weights["_state"]
    return weights


def _read_scalars(document: Document, weights: Any) -> dict[str, Tensor]:
    """Return the Python numbers at the top level of a dict of weights, as 0-d tensors."""
    if not isinstance(weights, dict):
        return {}
    scalars: dict[str, Tensor] = {}
    for name, value in weights.items():
        number = document.number(value) if isinstance(value, int | float) else None
        if isinstance(name, str) and number is not None:
            dtype = _infer_dtype(number)
            data = struct.pack(str(dtype.struct), number)
            scalars[name] = Stored(dtype, (), MemorySource(data, document.label))
    return scalars


def _infer_dtype(number: float) -> DType:
    """Return the dtype that torch would give a number, or float64 if that cannot hold it."""
    if isinstance(number, bool):
        return dtypes.BOOL
    if isinstance(number, int):
        return dtypes.INT64 if -_INT64_LIMIT <= number < _INT64_LIMIT else dtypes.FLOAT64
    return dtypes.FLOAT32 if _is_exact_in_float32(number) else dtypes.FLOAT64


def _is_exact_in_float32(number: float) -> bool:
    if not math.isfinite(number):
        return True
    if abs(number) >= _FLOAT32_LIMIT:
        return False
    (rounded,) = struct.unpack("f", struct.pack("f", number))
    return bool(rounded == number)


def read_iteration(file: File | None) -> int | None:
    """Return the training iteration in an algorithm state or .tune_metadata file, or None.

    The weights don't depend on either file, so a missing or damaged one is not an error.
    """
    with suppress(CkptconvError):
        document = Document(file) if file else None
        if document and isinstance(document.root, dict):
            saved = document.root.get("training_iteration", document.root.get("iteration"))
            iteration = document.number(saved)
            return iteration if type(iteration) is int else None
    return None
