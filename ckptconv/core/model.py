"""What a reader returns: a checkpoint, and the models in it."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from ckptconv.core.dtypes import DType
from ckptconv.core.facts import Assumption, Facts
from ckptconv.core.left_out import LeftOut, Reason, make_left_out
from ckptconv.core.tensor import Shape, Tensor
from ckptconv.errors import UsageError
from ckptconv.storage.sources import Source
from ckptconv.storage.tree import File, Folder
from ckptconv.warning_kinds import WarningText

if TYPE_CHECKING:
    from ckptconv.core.policy_spec import PolicySpec

# Takes the values of --set. Given None, it reads only enough for the algorithm and the spaces.
PolicyLoader = Callable[[Mapping[str, Any] | None], "PolicySpec"]

# Takes the --base, if any. Only a model whose names or shapes depend on a config uses it.
ModelLoader = Callable[["Base | None"], "Model"]

# Gives a model that has a trainer's own names and row order those of transformers, or of PEFT.
Translator = Callable[["Model", "Base | None"], "Model"]


@dataclass(frozen=True)
class History:
    """What has been done to a model since it was read, for the report."""

    left_out: tuple[LeftOut, ...] = ()
    warnings: tuple[WarningText, ...] = ()
    notes: tuple[str, ...] = ()  # what was changed
    checks: tuple[str, ...] = ()  # what it was compared with, and found to match
    matched_globs: frozenset[str] = frozenset()  # --include and --exclude globs that matched


@dataclass(frozen=True)
class PolicyFolder:
    """The folder that an extracted policy was read from."""

    folder: Folder
    has_parent: bool = False  # it was reached through a multi-agent folder


@dataclass(frozen=True, eq=False)
class Model:
    """One state dict, and what its checkpoint says about it. Its tensors stay on disk.

    The tensors change only through the methods here, none of which can drop one silently.
    """

    tensors: Mapping[str, Tensor]  # tied weights are one tensor under two names
    label: str  # the file or folder to name in messages about it
    step: int | None = None
    assets: Mapping[str, Source] = field(default_factory=dict)  # config and tokenizer, by file name
    metadata: Mapping[str, str] = field(default_factory=dict)  # user metadata, from safetensors
    role: str | None = None  # "actor" or "critic", in RLHF
    assumptions: tuple[Assumption, ...] = ()
    history: History = History()

    # Completeness.
    absent: Mapping[str, Shape | None] = field(default_factory=dict)  # named, but never saved
    # Frozen parameters may be "omitted", names included. If "unknown", the save doesn't show it.
    frozen: Literal["saved", "omitted", "unknown"] = "saved"
    trained: frozenset[str] | None = None  # the names that an optimizer held, if that is known

    # For language models.
    architecture: str | None = None  # its transformers class, if known without a config
    key_source: Literal["module", "save_pretrained", "user"] = "module"  # where its names are from
    needs_config: bool = False  # its names or shapes are provisional, until it is given a base
    kept_in_float32: frozenset[str] = frozenset()  # names that a cast to 16 bits skips
    # Trained tensors outside its state dict, by the file in its folder that stores them.
    side_files: Mapping[str, Mapping[str, Tensor]] = field(default_factory=dict)
    gguf_fields: Mapping[str, Any] | None = None  # set if it is in llama.cpp's layout

    # For policies. Loaded on demand, so that a damaged filter doesn't block reading the weights.
    load_policy: PolicyLoader | None = None
    policy_folder: PolicyFolder | None = None

    @property
    def is_from_save_pretrained(self) -> bool:
        """Whether it has exactly the tensor names that save_pretrained wrote."""
        return self.key_source == "save_pretrained"

    @property
    def lacks_weights(self) -> bool:
        """Whether the save itself shows that weights were left out."""
        return bool(self.absent) or self.frozen == "omitted"

    @property
    def unique_tensors(self) -> list[Tensor]:
        """Each tensor once, however many names it has."""
        return list(dict.fromkeys(self.tensors.values()))

    @property
    def parameters(self) -> int:
        return sum(tensor.numel for tensor in self.unique_tensors)

    @property
    def dtypes(self) -> list[str]:
        return sorted({tensor.dtype.name for tensor in self.tensors.values()})

    def outline_policy(self) -> PolicySpec | None:
        """Read only a policy's algorithm, spaces and classes, and not how it preprocesses."""
        return self.load_policy(None) if self.load_policy else None

    def as_complete(self) -> Model:
        """Return the model marked as complete, for an output that needs no other weights."""
        return replace(self, absent={}, frozen="saved")

    def renamed(self, new_name: Callable[[str], str]) -> Model:
        """Return the model with its tensors renamed. Raise if two names collide."""
        old_names: dict[str, str] = {}
        for old in (*self.tensors, *self.absent):
            new = new_name(old)
            if old_names.setdefault(new, old) != old:
                raise UsageError(
                    f"{self.label}: {old_names[new]} and {old} would both be named {new}. "
                    "Leave one out with --exclude, or rename it."
                )
        return self._with_names(old_names)

    def without(self, names: Iterable[str], reason: Reason) -> Model:
        """Return the model without these tensors, which are recorded as left out."""
        dropped = dict.fromkeys(names)
        if not dropped:
            return self
        kept = {name: name for name in (*self.tensors, *self.absent) if name not in dropped}
        items = make_left_out(dropped, "tensor", reason)
        if reason.is_warning:  # so they may have been trained, and a folder can keep them
            items = [replace(item, load=partial(self._select_tensor, item.name)) for item in items]
        return self._with_names(kept).with_left_out(items)

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Model:
        """Return the model with these tensors added, replacing any of the same names."""
        absent = {name: shape for name, shape in self.absent.items() if name not in tensors}
        return replace(self, tensors={**self.tensors, **tensors}, absent=absent)

    def with_replacements(self, replacements: Mapping[str, Mapping[str, Tensor]]) -> Model:
        """Replace each named tensor with the tensors that now hold its values."""
        tensors: dict[str, Tensor] = {}
        added: set[int] = set()  # many tensors may share their replacements, as experts do
        for name, tensor in self.tensors.items():
            if name not in replacements:
                tensors[name] = tensor
            elif id(replacements[name]) not in added:
                assert replacements[name], f"{name} would be dropped unrecorded"
                added.add(id(replacements[name]))
                tensors.update(replacements[name])
        return replace(self, tensors=tensors)

    def split(self, names_by_part: Mapping[str, Collection[str]]) -> dict[str, Model]:
        """Split the model by tensor names. Every name must belong to some part."""
        unassigned = set(self.tensors).difference(*names_by_part.values())
        assert not unassigned, f"{unassigned} would be dropped unrecorded"
        return {
            part: self._with_names({name: name for name in names})
            for part, names in names_by_part.items()
        }

    def with_left_out(self, items: Collection[LeftOut]) -> Model:
        """Return the model with these items recorded as left out."""
        history = replace(self.history, left_out=(*self.history.left_out, *items))
        return replace(self, history=history)

    def with_assumptions(self, *assumptions: Assumption) -> Model:
        return replace(self, assumptions=(*self.assumptions, *assumptions))

    def with_passed_check(self, against: str) -> Model:
        checks = (*self.history.checks, f"names and shapes match {against}")
        return replace(self, history=replace(self.history, checks=checks))

    def with_warnings(self, *messages: WarningText) -> Model:
        history = replace(self.history, warnings=(*self.history.warnings, *messages))
        return replace(self, history=history)

    def with_notes(self, *messages: str) -> Model:
        return replace(self, history=replace(self.history, notes=(*self.history.notes, *messages)))

    def _select_tensor(self, name: str) -> dict[str, Tensor]:
        return {name: self.tensors[name]} if name in self.tensors else {}

    def _with_names(self, old_names: Mapping[str, str]) -> Model:
        """Return the model with only the tensors in `old_names`, which maps new names to old."""
        tensors = {}
        absent = {}
        for new, old in old_names.items():
            if old in self.tensors:
                tensors[new] = self.tensors[old]
            if old in self.absent:
                absent[new] = self.absent[old]
        trained = self.trained
        if trained is not None:
            trained = frozenset(new for new, old in old_names.items() if old in trained)
        return replace(self, tensors=tensors, absent=absent, trained=trained)


@dataclass(frozen=True)
class Base:
    """The model that training started from."""

    label: str
    path: str  # absolute, or a URL
    assets: Mapping[str, Source]
    tensors: Callable[[], Mapping[str, Tensor]]  # empty where it has no weights
    hub_id: str | None = None


@dataclass(frozen=True)
class PrepareOptions:
    """The options that a LoRA merge, or an output format's preparation, may need."""

    base: Base | None
    lora_alpha: float | None
    dtype: DType | None  # the dtype that the tensors will be cast to afterwards
    facts: Facts


@dataclass(frozen=True)
class Checkpoint:
    """One save of a trainer, or one file: its models by name, and what else was saved."""

    format: str
    # Read on demand, so that damage to one model doesn't stop work on another.
    model_loaders: Mapping[str, ModelLoader]
    producer: str | None = None  # the framework that wrote it, and its version
    left_out: tuple[LeftOut, ...] = ()  # what belongs to none of the models
    never_saved: Mapping[str, str] = field(default_factory=dict)  # the reason, by model name
    missing_models: Sequence[str] = ()  # models that its metadata lists, but that are not on disk
    policies: Sequence[str] = ()  # the models that act, where the others are critics or scalers
    adapters: Sequence[str] = ()  # the models that are adapters, where "model" may be their base
    has_adapter_folder: bool = False  # one of them is in a sub-folder, which no loader looks into
    # Returns files that each claim to be the model and differ, if the folder has such.
    find_rivals: Callable[[], Sequence[File]] = tuple
    leftovers: Sequence[Folder] = ()  # of an earlier save, which this one's own records exclude
    may_be_unfinished: bool = False  # usable, but a save in progress would look the same

    def load(self, name: str, base: Base | None = None) -> Model:
        """Read one of its models."""
        return self.model_loaders[name](base)

    def load_all(self) -> dict[str, Model]:
        return {name: self.load(name) for name in self.model_loaders}

    def with_left_out(self, items: Collection[LeftOut]) -> Checkpoint:
        """Return the checkpoint with these items recorded as left out."""
        return replace(self, left_out=(*self.left_out, *items))


def accept_unused_base(loaders: Mapping[str, Callable[[], Model]]) -> dict[str, ModelLoader]:
    """Wrap loaders that need no base model so that they accept and ignore one."""
    return {name: partial(_load_without_base, load) for name, load in loaders.items()}


def _load_without_base(load: Callable[[], Model], base: Base | None) -> Model:
    return load()


def make_single_model_checkpoint(
    format: str, model: Model, producer: str | None = None
) -> Checkpoint:
    """Return a checkpoint of one model, which is named "model"."""
    return Checkpoint(format, {"model": lambda base: model}, producer)


@dataclass(frozen=True)
class Provenance:
    """What an output records about its source. Never an absolute path or a time."""

    format: str
    step: int | None = None
    checkpoint: str | None = None  # relative to the run that it was picked from
    metric: str | None = None
    value: float | None = None
    base_model: str | None = None
    averaged: list[str] | None = None  # the checkpoints that it is the mean of, if several

    def as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}

    def as_json(self) -> str:
        return json.dumps(self.as_dict())


Opener = Callable[[], Checkpoint]
