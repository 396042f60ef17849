"""A run is trials, and a trial is saved checkpoints and a history of metrics."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ckptconv.core.model import Checkpoint
from ckptconv.errors import CkptconvError, IncompleteError
from ckptconv.readers import detect
from ckptconv.storage.tree import Folder

Curve = list[tuple[int, float]]  # in the order of logging; PBT can set the iteration back

# What a listing shows when no metric is named, and which end of it is good.
USUAL_METRICS = {
    "env_runners/episode_return_mean": "max",
    "episode_reward_mean": "max",
    "objective/scores": "max",
    "reward": "max",
    "eval_loss": "min",
    "loss": "min",
}


@dataclass(eq=False)
class Saved:
    path: str  # relative to the run
    folders: list[Folder]
    open: Callable[[], Checkpoint]
    find_step: Callable[[], int | None]
    value: Callable[[str], float | None] = lambda metric: None
    awaits: str | None = None  # what the trainer writes last, if that isn't there
    is_marked_done: bool = False  # by `latest` or the like

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @cached_property
    def step(self) -> int | None:
        return self.find_step()

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return self.open()

    def problem(self) -> CkptconvError | None:
        """Why it cannot be read, going by its metadata."""
        try:
            for load in self.checkpoint.models.values():
                load()
        except CkptconvError as error:
            return error
        return None


@dataclass(eq=False)
class Trial:
    id: str  # empty in a run that has no trials
    folder: Folder
    saved: list[Saved]  # oldest first
    curve: Callable[[str], Curve] = lambda metric: []
    metric_names: Callable[[], Collection[str]] = lambda: ()
    status: str | None = None
    default: Saved | None = None  # what `latest` names, or the final model
    exploits: list[tuple[int, str]] = field(default_factory=list)  # its iteration, and the donor
    failure: str | None = None


@dataclass(eq=False)
class Run:
    kind: str
    folder: Folder
    trials: list[Trial]
    metric: str | None = None  # the one that the run itself optimised
    warnings: list[str] = field(default_factory=list)  # grows as its files are read


def read_saved(folder: Folder) -> Checkpoint:
    """In a run, a checkpoint's folder without weights is unfinished, not unknown."""
    if not detect.find(folder) and not detect.loose_parts(folder):
        raise IncompleteError(
            f"{folder.label} holds no weights yet. Wait until the save has finished."
        )
    return detect.read(folder)


def as_metric(value: Any) -> float | None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return float(value) if is_number and (isinstance(value, float) or abs(value) < 1e300) else None


def is_rankable(value: float | None) -> bool:
    return value is not None and not math.isnan(value)
