"""Finding out whether one checkpoint is a copy of another, by their values."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Literal

from ckptconv.core.model import Model, Opener
from ckptconv.core.tensor import Stored, Tensor, Unreadable
from ckptconv.errors import CkptconvError
from ckptconv.runs.run import CheckpointRef
from ckptconv.storage.checksums import ChecksummedSource
from ckptconv.storage.sources import CHUNK
from ckptconv.storage.tree import Store

# "alike" means that a sample of each tensor agrees, and that the rest was too large to read.
# "incomparable" means other names, shapes or dtypes, or that one of the two cannot be read.
Verdict = Literal["same", "alike", "different", "incomparable"]

QUICK_BYTES = 32 << 20  # the most to read in full for an answer that should be immediate
_SAMPLE_BYTES = 4096
# The cosine of two random vectors of this length has a deviation of 1/16.
_MIN_CORRELATED = 256
_UNRELATED_COSINE = 0.25


def compare_tensors(
    first: Mapping[str, Tensor], second: Mapping[str, Tensor], max_bytes: float = QUICK_BYTES
) -> Verdict:
    """Compare two state dicts by their recorded checksums, or else by their bytes."""
    pairs = [(tensor, second[name]) for name, tensor in first.items() if name in second]
    if first.keys() != second.keys() or not all(is_comparable(a, b) for a, b in pairs):
        return "incomparable"
    unproven = [(a, b) for a, b in pairs if not _have_same_checksum(a, b)]
    if any(_read_sample(a) != _read_sample(b) for a, b in unproven):
        return "different"
    if sum(a.nbytes for a, _ in unproven) > max_bytes:
        return "alike"
    return "same" if all(_have_same_bytes(a, b) for a, b in unproven) else "different"


def is_comparable(a: Tensor, b: Tensor) -> bool:
    is_readable = not isinstance(a, Unreadable) and not isinstance(b, Unreadable)
    return is_readable and a.dtype == b.dtype and a.shape == b.shape


def compare_checkpoints(
    first: Opener, second: Opener, store: Store, max_bytes: float = QUICK_BYTES
) -> Verdict:
    """Compare all the models of two checkpoints, without making either an input of the job."""
    try:
        with store.peek():
            a, b = (_flatten(opener().load_all()) for opener in (first, second))
            return compare_tensors(a, b, max_bytes)
    except CkptconvError:
        return "incomparable"


def find_original(
    ref: CheckpointRef, others: Iterable[CheckpointRef], max_bytes: float = math.inf
) -> CheckpointRef | None:
    """Return the first of `others` that has the very weights of `ref`."""
    store = ref.locations[0].store
    for other in others:
        if compare_checkpoints(ref.open, other.open, store, max_bytes) == "same":
            return other
    return None


def find_peers(saved: list[CheckpointRef]) -> dict[CheckpointRef, list[CheckpointRef]]:
    """Return, for each checkpoint, all that may be of its step. A final model may be of any."""
    by_step: dict[int | None, list[CheckpointRef]] = {}
    for ref in saved:
        by_step.setdefault(ref.step, []).append(ref)
    return {ref: saved if ref.step is None and ref.is_final else by_step[ref.step] for ref in saved}


def list_possible_originals(
    ref: CheckpointRef, peers: Iterable[CheckpointRef]
) -> list[CheckpointRef]:
    """List the peers that `ref` may repeat, newest first.

    Of two with the same weights, the original is the one that is no alias, or else the earlier.
    """
    originals = []
    is_earlier = True
    for other in peers:
        is_earlier = is_earlier and other is not ref
        is_preferred = is_earlier if other.is_alias == ref.is_alias else ref.is_alias
        may_be_same_step = other.step == ref.step if ref.step is not None else ref.is_final
        if is_preferred and may_be_same_step:
            originals.append(other)
    return originals[::-1]


def are_uncorrelated(first: CheckpointRef, second: CheckpointRef) -> bool:
    """Return whether two checkpoints' weights seem to descend from different random ones."""
    from ckptconv.core.arrays import decode_values  # this imports NumPy

    with suppress(CkptconvError), first.locations[0].store.peek():
        a, b = (_flatten(ref.open().load_all()) for ref in (first, second))
        shared = [name for name in a if name in b and is_comparable(a[name], b[name])]
        matrices = [name for name in shared if a[name].dtype.is_floating and a[name].shape[1:]]
        name = max(matrices, key=lambda name: a[name].numel, default=None)
        if name and a[name].numel >= _MIN_CORRELATED:
            x, y = (decode_values(_read_sample(side[name]), a[name].dtype) for side in (a, b))
            x, y = x.astype(float), y.astype(float)
            return bool(x @ y < _UNRELATED_COSINE * math.sqrt((x @ x) * (y @ y)))
    return False


def _flatten(models: Mapping[str, Model]) -> dict[str, Tensor]:
    return {
        f"{owner}/{name}": tensor
        for owner, model in models.items()
        for name, tensor in model.tensors.items()
    }


def _have_same_checksum(a: Tensor, b: Tensor) -> bool:
    checksum = _get_checksum(a)
    return checksum is not None and checksum == _get_checksum(b)


def _get_checksum(tensor: Tensor) -> tuple[int, int, int] | None:
    """Return the CRC and the size of the bytes that a tensor lies in, and its offset there."""
    if isinstance(tensor, Stored) and isinstance(tensor.source, ChecksummedSource):
        return tensor.source.crc, tensor.source.size, tensor.offset
    return None


def _read_sample(tensor: Tensor) -> bytearray:
    return tensor.read(0, min(tensor.numel, _SAMPLE_BYTES // tensor.dtype.size), None)


def _have_same_bytes(a: Tensor, b: Tensor) -> bool:
    step = CHUNK // a.dtype.size
    for start in range(0, a.numel, step):
        count = min(step, a.numel - start)
        if a.read(start, count, None) != b.read(start, count, None):
            return False
    return True
