"""The files in a tag folder, and what each kind holds."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckptconv.core.tensor import Shape, Tensor
from ckptconv.errors import DamagedError, damaged, listing
from ckptconv.formats.document import Document
from ckptconv.formats.records import Record, dig, fields
from ckptconv.formats.shapes import as_count, as_shape
from ckptconv.readers import ranks
from ckptconv.storage.tree import File, Folder

# "pp_rank" is the data-parallel rank; "mp_rank" counts tensor-parallel ranks and pipeline stages.
MODEL = re.compile(
    r"(?:zero_pp_rank_(?P<dp>[0-9]{1,6})_?)?mp_rank_(?P<mp>[0-9]{1,6})_model_states\.pt"
)
OPTIMIZER = re.compile(
    r"(?:bf16_)?zero_pp_rank_(?P<dp>[0-9]{1,6})_?mp_rank_(?P<mp>[0-9]{1,6})_?optim_states\.pt"
)
EXPERT = re.compile(
    r"(?:layer_(?P<layer>[0-9]{1,6})_)?expert_(?P<expert>[0-9]{1,6})_mp_rank_[0-9]+_model_states\.pt"
)
LAYER = re.compile(r"layer_(?P<layer>[0-9]{1,6})(?:-model_(?P<slice>[0-9]{1,6}))?-model_states\.pt")


def by_rank(folder: Folder, pattern: re.Pattern[str]) -> dict[int, dict[int, File]]:
    """{model-parallel rank: {data-parallel rank: file}}"""
    found: dict[int, dict[int, File]] = {}
    for match, file in folder.matching(pattern):
        other = found.setdefault(int(match["mp"]), {}).setdefault(int(match["dp"] or 0), file)
        if other is not file:
            raise DamagedError(
                f"{folder.label} holds files of two saves: {listing([other.name, file.name])}. "
                "Move the older save's files away."
            )
    return found


def sibling_name(file: File, rank: int) -> str:
    return re.sub(r"(?<=pp_rank_)[0-9]+", str(rank), file.name)


def tensors_in(document: Document, mapping: Any) -> dict[str, Tensor]:
    items = fields(mapping).items()
    return {
        n: document.tensor(v, n) for n, v in items if isinstance(n, str) and document.is_tensor(v)
    }


def _shapes(mapping: Any, document: Document) -> dict[str, Shape]:
    if not isinstance(mapping, dict) or not all(isinstance(name, str) for name in mapping):
        raise damaged(document.label, "its parameter shapes are malformed")
    return {name: as_shape(shape, document.label) for name, shape in mapping.items()}


def _groups(value: Any, document: Document) -> list[dict[str, Shape]]:
    groups = value if isinstance(value, list) else [] if value is None else [value]
    return [_shapes(group, document) for group in groups]


class ModelFile:
    def __init__(self, file: File) -> None:
        self.document = document = ranks.open_rank(file)
        self.label, self.root = file.label, fields(document.root)
        if "module" not in self.root:
            raise damaged(self.label, "it lacks the key 'module', which DeepSpeed always writes")
        self.module = tensors_in(document, self.root["module"])
        self.groups = _groups(self.root.get("param_shapes"), document)
        self.frozen_shapes = _shapes(self.root.get("frozen_param_shapes") or {}, document)
        shared = fields(self.root.get("shared_params")).items()
        self.aliases = {k: v for k, v in shared if isinstance(k, str) and isinstance(v, str)}
        buffers = self.root.get("buffer_names")
        self.buffers = (
            {n for n in buffers if isinstance(n, str)} if isinstance(buffers, list) else set()
        )

    def count(self, key: str) -> int | None:
        value = self.document.number(self.root.get(key))
        return value if type(value) is int and value >= 0 else None

    def setting(self, *keys: str) -> Any:
        return self.document.plain(dig(self.root, "ds_config", *keys), depth=0)

    @property
    def left_out_frozen(self) -> bool:
        """Stages 2 and 3 write {} when nothing is frozen, and None when told to leave them out."""
        return self.root.get("frozen_param_shapes", {}) is None and self.setting(
            "zero_optimization", "stage"
        ) in (2, 3)


@dataclass(frozen=True)
class OptimizerFile:
    """Just the master weights. Adam's moments are other members of the zip, and are never read."""

    label: str
    stage: int
    vectors: list[Tensor]
    partition_counts: tuple[int, ...]
    gaps: list[list[int]]
    step: object
    groups: list[dict[str, Shape]]  # before 0.6 the shapes were here


def read_optimizer(file: File) -> OptimizerFile:
    document = ranks.open_rank(file)
    label, state = file.label, fields(dig(document.root, "optimizer_state_dict"))
    vectors = state.get("fp32_flat_groups", state.get("single_partition_of_fp32_groups"))
    if not isinstance(vectors, list) or not vectors:
        raise damaged(label, "it holds no master weights of a layout that is known")
    stage = state.get("zero_stage")
    stage = dig(stage.args, 0) if isinstance(stage, Record) else stage
    counts = state.get("partition_count")
    counts = counts if isinstance(counts, list) else [counts] * len(vectors)
    gaps = state.get("param_alignment_paddings") or []
    if (
        len(counts) != len(vectors)
        or not isinstance(gaps, list)
        or not all(isinstance(g, list) for g in gaps)
    ):
        raise damaged(label, "its groups don't agree with each other")
    return OptimizerFile(
        label,
        3 if "fp32_flat_groups" in state else stage if stage in (1, 2) else 0,
        [document.tensor(vector, "a master weight") for vector in vectors],
        tuple(as_count(count, label) for count in counts),
        [[as_count(gap, label) for gap in group] for group in gaps],
        _step(document, state),
        _groups(dig(document.root, "param_shapes"), document),
    )


def _step(document: Document, state: Mapping[str, Any]) -> object:
    inner = state.get("base_optimizer_state", state.get("optimizer_state_dict"))
    places = (dig(inner, "state", 0, "step"), dig(inner, "param_groups", 0, "step"),
              dig(inner, 0, "step"), state.get("base_optimizer_state_step"))  # fmt: skip
    return next((float(step) for step in map(document.number, places) if step is not None), None)
