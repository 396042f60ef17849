"""The fp32 master weights of one model-parallel rank, from its optimizer files."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Mapping, Sequence

from ckptconv.core import dtypes
from ckptconv.core.tensor import Joined, Shape, Tensor
from ckptconv.errors import DamagedError, damaged, listing
from ckptconv.readers import ranks
from ckptconv.readers.deepspeed import files
from ckptconv.readers.deepspeed.partitions import LayoutError, from_flat_group, from_stripes
from ckptconv.storage.tree import File, Folder

_EXPERT_NUMBER = re.compile(r"(.*deepspeed_experts\.)([0-9]{1,6})(\..*)")


def read_optimizers(folder: Folder, by_rank: Mapping[int, File]) -> list[files.OptimizerFile]:
    first = by_rank[min(by_rank)]
    known = files.read_optimizer(first)
    ranks.require_all(
        folder, by_rank, max(known.partition_counts), lambda r: files.sibling_name(first, r)
    )
    optimizers = [
        known,
        *ranks.read_each([by_rank[r] for r in range(1, len(by_rank))], files.read_optimizer),
    ]
    ranks.require_agreement("partition count", {o.label: o.partition_counts for o in optimizers})
    ranks.require_agreement("ZeRO stage", {o.label: o.stage for o in optimizers})
    ranks.require_agreement("optimizer step", {o.label: o.step for o in optimizers})
    for optimizer in optimizers:
        if any(vector.dtype != known.vectors[0].dtype for vector in optimizer.vectors):
            raise damaged(optimizer.label, "its master weights differ in dtype from the others")
    return optimizers


def master_weights(
    model: files.ModelFile, optimizers: Sequence[files.OptimizerFile]
) -> dict[str, Tensor]:
    groups = model.groups or optimizers[0].groups
    try:
        if optimizers[0].stage == 3:
            shapes = {name: shape for group in groups for name, shape in group.items()}
            vectors = (optimizer.vectors for optimizer in optimizers)
            return from_stripes(shapes, [Joined(v) if len(v) > 1 else v[0] for v in vectors])
        return _below_stage_3(model, groups, optimizers)
    except LayoutError as error:
        raise DamagedError(
            f"{model.label} doesn't match {listing((o.label for o in optimizers), 2)}: {error}. "
            "The files come from different saves; copy the checkpoint again."
        ) from error


def _below_stage_3(
    model: files.ModelFile,
    groups: list[dict[str, Shape]],
    optimizers: Sequence[files.OptimizerFile],
) -> dict[str, Tensor]:
    first, world = optimizers[0], len(optimizers)
    if len(groups) == 1 < len(first.vectors):
        groups = _regrouped(groups[0], optimizers)
    if len(groups) != len(first.vectors):
        raise LayoutError(f"{len(groups)} parameter groups against {len(first.vectors)}")
    local_experts = _experts_on_a_rank(groups)
    data_first = model.setting("use_data_before_expert_parallelism") is True
    tensors: dict[str, Tensor] = {}
    for index, (shapes, count) in enumerate(zip(groups, first.partition_counts, strict=True)):
        if not count or world % count:
            raise LayoutError(f"a group is cut {count} ways among {world} ranks")
        # A group of experts is cut among fewer ranks, and each set of ranks has its own experts.
        sets = world // count
        for number in range(sets):
            holders = (
                optimizers[number * count :][:count] if data_first else optimizers[number::sets]
            )
            pieces = [optimizer.vectors[index] for optimizer in holders]
            part = from_flat_group(
                shapes, pieces, first.gaps[index] if index < len(first.gaps) else ()
            )
            tensors |= {_global_name(name, number, local_experts): t for name, t in part.items()}
    return tensors


def _regrouped(
    shapes: dict[str, Shape], optimizers: Sequence[files.OptimizerFile]
) -> list[dict[str, Shape]]:
    """Before 0.5.4 all groups' shapes are one dict. A group ends where its vector is used up."""
    remaining, groups = list(shapes.items())[::-1], []
    for index in range(len(optimizers[0].vectors)):
        room, group = (
            sum(optimizer.vectors[index].numel for optimizer in optimizers),
            dict[str, Shape](),
        )
        while remaining and (size := math.prod(remaining[-1][1])) <= room:
            group.update([remaining.pop()])
            room -= size
        groups.append(group)
    if remaining:
        raise LayoutError("the ranks hold fewer values than the shapes need")
    return groups


def _experts_on_a_rank(groups: list[dict[str, Shape]]) -> dict[str, int]:
    counts: dict[str, int] = {}
    for match in filter(
        None, (_EXPERT_NUMBER.fullmatch(name) for group in groups for name in group)
    ):
        counts[match[1]] = max(counts.get(match[1], 0), int(match[2]) + 1)
    return counts


def _global_name(name: str, expert_rank: int, local_experts: Mapping[str, int]) -> str:
    """Each rank numbers its own experts from 0."""
    if not expert_rank:
        return name
    if not (match := _EXPERT_NUMBER.fullmatch(name)):
        raise LayoutError(f"{name} is not an expert, yet only some ranks share it")
    return f"{match[1]}{expert_rank * local_experts[match[1]] + int(match[2])}{match[3]}"


def rounds_to(master: Tensor, trained: Tensor) -> bool:
    """Whether a few of a master's values, at both ends, round to those in training precision."""
    if master.shape != trained.shape:
        return False
    if master.dtype != dtypes.FLOAT32 or trained.dtype not in dtypes.ALL[1:4]:
        return True
    count = min(16, master.numel)
    for start in {0, master.numel - count}:
        wide, narrow = master.read(start, count, None), trained.read(start, count, None)
        if narrow != _rounded(wide, trained.dtype):
            return False
    return True


def _rounded(data: bytearray, dtype: dtypes.DType) -> bytes:
    """With struct, so that looking at a checkpoint never imports NumPy."""
    count = len(data) // 4
    if dtype == dtypes.BFLOAT16:
        words = struct.unpack(f"<{count}I", data)
        return struct.pack(
            f"<{count}H", *((w + 0x7FFF + (w >> 16 & 1)) >> 16 & 0xFFFF for w in words)
        )
    if dtype == dtypes.FLOAT16:
        numbers = struct.unpack(f"<{count}f", data)
        return struct.pack(
            f"<{count}e", *(x if abs(x) < 65520 else x * float("inf") for x in numbers)
        )
    return bytes(data)
