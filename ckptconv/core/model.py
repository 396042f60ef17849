"""What a reader finds: a checkpoint, and the models in it."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ckptconv.core.agent import Agent
from ckptconv.core.tensor import Shape, Tensor
from ckptconv.errors import CkptconvError, UsageError
from ckptconv.storage.sources import Source


@dataclass(frozen=True)
class Model:
    tensors: Mapping[str, Tensor]
    label: str  # the file or folder to name in messages about it
    step: int | None = None
    assets: Mapping[str, Source] = field(default_factory=dict)  # config and tokenizer, by file name
    role: str | None = None  # "actor" or "critic", in RLHF
    # Read on demand, so that a damaged filter or config doesn't keep anyone from the weights.
    agent: Callable[[], Agent] | None = None
    absent: Mapping[str, Shape | None] = field(default_factory=dict)  # named, but never saved
    trained: frozenset[str] | None = None  # the names that an optimizer held, if that is known
    lacks_frozen: bool = False  # frozen parameters may be left out, even their names
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def renamed(self, new_name: Callable[[str], str | None]) -> Model:
        """None drops a tensor. Two names that become one are an error."""
        origins: dict[str, str] = {}
        for old in (*self.tensors, *self.absent):
            if (new := new_name(old)) is not None and origins.setdefault(new, old) != old:
                raise UsageError(
                    f"{self.label}: {origins[new]} and {old} would both be named {new}. "
                    "Leave one out with --exclude, or rename it."
                )
        return replace(
            self,
            tensors={new: self.tensors[old] for new, old in origins.items() if old in self.tensors},
            absent={new: self.absent[old] for new, old in origins.items() if old in self.absent},
            trained=self.trained and frozenset(n for n, o in origins.items() if o in self.trained),
        )

    def warned(self, *messages: str) -> Model:
        return replace(self, warnings=(*self.warnings, *messages))

    def noted(self, *messages: str) -> Model:
        return replace(self, notes=(*self.notes, *messages))

    def agent_facts(self) -> dict[str, str | None]:
        """A policy's algorithm and spaces, as far as they can be read."""
        try:
            agent = self.agent() if self.agent else None
        except CkptconvError:
            agent = None
        spaces = (agent.observation_space, agent.action_space) if agent else (None, None)
        observations, actions = (str(space) if space else None for space in spaces)
        algorithm = agent.algorithm if agent else None
        return {"algorithm": algorithm, "observation_space": observations, "action_space": actions}

    @property
    def distinct(self) -> list[Tensor]:
        """Each tensor once, however many names it has."""
        return list(dict.fromkeys(self.tensors.values()))

    @property
    def parameters(self) -> int:
        return sum(tensor.numel for tensor in self.distinct)

    @property
    def dtypes(self) -> list[str]:
        return sorted({tensor.dtype.name for tensor in self.tensors.values()})


@dataclass(frozen=True)
class Base:
    """The model that training started from."""

    label: str
    path: str  # absolute, or a URL
    assets: Mapping[str, Source]
    tensors: Callable[[], Mapping[str, Tensor]]  # empty where it has no weights
    hub_id: str | None = None


@dataclass(frozen=True)
class Checkpoint:
    format: str
    # Read on demand, so that damage to one model doesn't stop work on another.
    models: Mapping[str, Callable[[], Model]]
    producer: str | None = None
    warnings: tuple[str, ...] = ()
    never_saved: Mapping[str, str] = field(default_factory=dict)  # a model's name: why not
    may_be_unfinished: bool = False  # usable, but a trainer in mid-save would leave just this


def single(format: str, model: Model, producer: str | None = None) -> Checkpoint:
    return Checkpoint(format, {"model": lambda: model}, producer)


@dataclass(frozen=True)
class Provenance:
    """What an output records about its source. Never an absolute path or a time."""

    format: str
    step: int | None = None
    checkpoint: str | None = None  # relative to the run that it was picked from
    metric: str | None = None
    value: float | None = None
    base_model: str | None = None

    def as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}

    def as_json(self) -> str:
        return json.dumps(self.as_dict())
