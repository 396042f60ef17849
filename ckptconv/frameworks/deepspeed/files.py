"""The files in a DeepSpeed tag folder (one save, such as global_step100), and what each holds."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ckptconv.core.left_out import TRAINING_STATE, LeftOut
from ckptconv.core.model import Model
from ckptconv.core.tensor import Shape, Tensor
from ckptconv.errors import make_damaged_error
from ckptconv.formats.document import Document
from ckptconv.formats.records import Record, get_fields, get_nested
from ckptconv.formats.shapes import as_count, as_shape
from ckptconv.readers import ranks
from ckptconv.readers.state_dicts import get_left_out_reason, make_tree, read_model
from ckptconv.storage.tree import File, Folder

# In these names "pp_rank" is the data-parallel rank (dp). "mp_rank" is the model-parallel rank
# (mp), which counts tensor-parallel ranks and pipeline stages together.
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
_DP_RANK = re.compile(r"(?<=pp_rank_)[0-9]+")
_MP_RANK = re.compile(r"(?<=mp_rank_)[0-9]+")

# torch pickles a tensor that has attributes as this call:
#     _rebuild_from_type_v2(function, Tensor, arguments, attributes)
_ATTRIBUTES_ARGUMENT = 3

# DeepSpeed's own keys of a model file that may have tensors under them. Others are the trainer's.
_READ_KEYS = ("module", "frozen_param_fragments", "universal_checkpoint_info")
_TRAINING_KEYS = ("optimizer", "lr_scheduler", "data_sampler", "random_ltd")

# The parameters of one optimizer group, in the order in which they were flattened.
Group = dict[str, Shape]
# {model-parallel rank: {data-parallel rank: file}}
FilesByRank = dict[int, dict[int, File]]


def group_by_rank(folder: Folder, pattern: re.Pattern[str]) -> FilesByRank:
    """Return the matching files as {model-parallel rank: {data-parallel rank: file}}."""
    found: FilesByRank = {}
    for match, file in folder.matching(pattern):
        by_dp_rank = found.setdefault(int(match["mp"]), {})
        dp_rank = int(match["dp"] or 0)
        if dp_rank in by_dp_rank:
            raise ranks.make_mixed_saves_error(folder, [by_dp_rank[dp_rank].name, file.name])
        by_dp_rank[dp_rank] = file
    return found


def make_dp_rank_namer(by_dp_rank: Mapping[int, File]) -> Callable[[int], str]:
    """Return a function from a data-parallel rank to the name of its file."""
    templates = {_DP_RANK.sub("{}", file.name) for file in by_dp_rank.values()}
    template = min(templates)
    if len(templates) > 1:  # under Ulysses the other number varies too
        template = _MP_RANK.sub("*", template)
    return template.format


def get_mp_rank_name(file: File, mp_rank: int) -> str:
    """Return the name that `file`, of model-parallel rank 0, has on another such rank."""
    return file.name.replace("mp_rank_00", f"mp_rank_{mp_rank:02}")


def is_stage_3_file(model_file: File) -> bool:
    """Return whether a model file is ZeRO-3's, the only stage with one per data-parallel rank."""
    return model_file.name.startswith("zero_pp")


def parse_state_dict(document: Document, state_dict: Any) -> Model:
    """Return the tensors of a state dict in `document`, with a record of its other entries."""
    return read_model(document, get_fields(state_dict))


class ModelFile:
    """A *_model_states.pt file: the state dict, and DeepSpeed's lists of what is in it."""

    def __init__(self, file: File) -> None:
        self.document = ranks.open_rank(file)
        self.label = file.label
        self.is_stage_3 = is_stage_3_file(file)
        self.root = get_fields(self.document.root)
        if "module" not in self.root:
            cause = "it lacks the key 'module', which DeepSpeed always writes"
            raise make_damaged_error(self.label, cause)
        # The state dict, in training precision. In stage 3 its parameters are empty placeholders.
        self._state_dict = parse_state_dict(self.document, self.root["module"])
        self.module = self._state_dict.tensors
        self.groups = _as_groups(self.root.get("param_shapes"), self.label)
        self.frozen_shapes = _as_shapes(self.root.get("frozen_param_shapes") or {}, self.label)
        # Each extra name of a tied parameter, and the name that owns the parameter.
        self.aliases = {
            alias: owner
            for alias, owner in get_fields(self.root.get("shared_params")).items()
            if isinstance(alias, str) and isinstance(owner, str)
        }
        self.buffers = _as_names(self.root.get("buffer_names"))

    def left_out(self) -> list[LeftOut]:
        """Return what the file holds beside the model, such as the trainer's own `client_state`."""
        left_out = list(self._state_dict.history.left_out)
        tree = make_tree(self.document)
        for name, value in tree.entries(self.root):
            if name in _READ_KEYS or not tree.holds_arrays(value):
                continue
            is_known = name in _TRAINING_KEYS
            reason = TRAINING_STATE if is_known else get_left_out_reason(tree, name, value)
            left_out.append(LeftOut(name, "entry", reason))
        return left_out

    def count(self, key: str) -> int | None:
        """Return the non-negative integer saved under `key`, or None if there is none."""
        value = self.document.number(self.root.get(key))
        return value if type(value) is int and value >= 0 else None

    def setting(self, *keys: str) -> Any:
        """Return the value at the path `keys` in the run's DeepSpeed config.

        A config that was given as a path is saved as that path, and then every setting is None.
        """
        return self.document.plain(get_nested(self.root, "ds_config", *keys), depth=0)

    @property
    def is_pipeline(self) -> bool:
        """Whether it is a pipeline's, which has its layers in separate files and no state dict."""
        return self.root["module"] is None


@dataclass(frozen=True)
class Tag:
    """A tag folder whose model files have been opened."""

    folder: Folder
    models: list[ModelFile]  # the first model file of each model-parallel rank
    model_files: FilesByRank
    optimizer_files: FilesByRank
    side_tensors: Mapping[str, Tensor]  # from the expert or layer files


@dataclass(frozen=True)
class OptimizerFile:
    """One rank's share of the fp32 master weights, from its *_optim_states.pt file.

    Adam's moments are other members of the same zip, and are never read.
    """

    label: str
    stage: int  # the ZeRO stage, or 0 for the BF16 optimizer, which records none
    vectors: list[Tensor]  # for each group, this rank's flat piece of it
    vector_ids: list[str | None]  # stage 3's name for each vector, which names its swap file
    partition_counts: tuple[int, ...]  # for each group, how many ranks it is partitioned across
    gaps: list[list[int]]  # for each group, the alignment padding after each parameter
    step: float | None
    groups: list[Group]  # before DeepSpeed 0.6 the shapes were here, not in the model file


def read_optimizer(file: File) -> OptimizerFile:
    """Find the master weights in an optimizer file, and check what it says of their layout."""
    document = ranks.open_rank(file)
    label = file.label
    state = get_fields(get_nested(document.root, "optimizer_state_dict"))
    # The first key is that of stage 3, and the second that of the lower stages.
    vectors = state.get("fp32_flat_groups", state.get("single_partition_of_fp32_groups"))
    if not isinstance(vectors, list) or not vectors:
        raise make_damaged_error(label, "it holds no master weights of a layout that is known")

    counts = state.get("partition_count")
    if not isinstance(counts, list):  # stage 3 writes one number for all groups
        counts = [counts] * len(vectors)
    paddings = state.get("param_alignment_paddings") or []
    are_lists = isinstance(paddings, list) and all(isinstance(group, list) for group in paddings)
    if len(counts) != len(vectors) or not are_lists:
        raise make_damaged_error(label, "its groups don't agree with each other")

    return OptimizerFile(
        label=label,
        stage=_get_zero_stage(state),
        vectors=[document.tensor(vector, "a master weight") for vector in vectors],
        vector_ids=[_get_vector_id(vector) for vector in vectors],
        partition_counts=tuple(as_count(count, label) for count in counts),
        gaps=[[as_count(gap, label) for gap in group] for group in paddings],
        step=_find_optimizer_step(document, state),
        groups=_as_groups(get_nested(document.root, "param_shapes"), label),
    )


def _get_vector_id(vector: Record) -> str | None:
    """Return the `ds_id` attribute of a pickled tensor, if it has one."""
    ds_id = get_nested(vector.args, _ATTRIBUTES_ARGUMENT, "ds_id")
    return ds_id if isinstance(ds_id, str) else None


def _get_zero_stage(state: Mapping[str, Any]) -> int:
    """Return the ZeRO stage of an optimizer's state, or 0 if it records none."""
    if "fp32_flat_groups" in state:
        return 3
    stage: Any = state.get("zero_stage")
    if isinstance(stage, Record):  # a pickled enum, such as ZeroStageEnum(2)
        stage = get_nested(stage.args, 0)
    return stage if stage in (1, 2) else 0


def _find_optimizer_step(document: Document, state: Mapping[str, Any]) -> float | None:
    """Return how many steps the optimizer has taken. Optimizers keep that in different places."""
    inner = state.get("base_optimizer_state", state.get("optimizer_state_dict"))
    candidates = (
        get_nested(inner, "state", 0, "step"),
        get_nested(inner, "param_groups", 0, "step"),
        get_nested(inner, 0, "step"),
        state.get("base_optimizer_state_step"),
    )
    for candidate in candidates:
        step = document.number(candidate)
        if step is not None:
            return float(step)
    return None


def _as_groups(param_shapes: Any, label: str) -> list[Group]:
    """Parse `param_shapes`, which is a list of groups, or one dict before DeepSpeed 0.5.4."""
    if param_shapes is None:
        return []
    groups = param_shapes if isinstance(param_shapes, list) else [param_shapes]
    return [_as_shapes(group, label) for group in groups]


def _as_shapes(value: Any, label: str) -> dict[str, Shape]:
    """Return a dict of names to shapes from the file `label`, or raise if it is malformed."""
    if not isinstance(value, dict) or not all(isinstance(name, str) for name in value):
        raise make_damaged_error(label, "its parameter shapes are malformed")
    return {name: as_shape(shape, label) for name, shape in value.items()}


def _as_names(value: Any) -> set[str]:
    """Return the strings in a list, or an empty set for anything but a list."""
    if not isinstance(value, list):
        return set()
    return {name for name in value if isinstance(name, str)}
