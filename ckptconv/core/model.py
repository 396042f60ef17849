"""What a reader finds: a checkpoint, and the models in it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ckptconv.core.agent import Agent
from ckptconv.core.tensor import Shape, Tensor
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
    lacks_frozen: bool = False  # frozen parameters may be left out, even their names
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def but(self, **changes: Any) -> Model:
        return replace(self, **changes)

    def warned(self, *messages: str) -> Model:
        return replace(self, warnings=(*self.warnings, *messages))

    def noted(self, *messages: str) -> Model:
        return replace(self, notes=(*self.notes, *messages))

    @property
    def distinct(self) -> list[Tensor]:
        """Each tensor once, however many names it has."""
        return list(dict.fromkeys(self.tensors.values()))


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
