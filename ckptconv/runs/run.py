"""The facts that a framework reports about a run. `select.py` chooses by them."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeGuard

from ckptconv.core.model import Checkpoint
from ckptconv.errors import CkptconvError
from ckptconv.storage.tree import File, Folder
from ckptconv.warning_kinds import WarningText

# A metric's (iteration, value) pairs, in the order of logging. An iteration can come twice, since
# population-based training (PBT) can rewind it.
Curve = list[tuple[int, float]]
# The metrics that a run optimised, each with "max" or "min" if it records which is better.
Modes = Mapping[str, str | None]

# The path of a final model, which is in the run's own folder.
FINAL_MODEL_PATH = "."

_INTEGER_LIMIT = 1e300  # float() raises on an integer that is much larger


@dataclass(frozen=True)
class Lineage:
    """What a checkpoint records of the training that led to it. Any field may be unknown."""

    settings: Mapping[str, object] = field(default_factory=dict)  # which only a resume can change
    log: Mapping[Hashable, object] = field(default_factory=dict)  # which later checkpoints inherit
    # The keys of `log` whose values a separate training could not have repeated, such as timings.
    unique_entries: Collection[Hashable] = ()
    time: float | None = None  # a recorded time, in seconds, that never falls during a training
    first_step: int | None = None  # the step from which the job that saved it began or resumed
    is_unrelated: bool = False  # it is known to follow none of the other checkpoints


@dataclass(eq=False)
class CheckpointRef:
    """A lazy reference to one checkpoint of a run. Nothing is read until it is needed."""

    path: str  # relative to the run
    locations: Sequence[File | Folder]  # one, or two if actor and critic are saved separately
    open: Callable[[], Checkpoint]
    find_step: Callable[[], int | None]
    value: Callable[[str], float | None] = lambda metric: None  # by metric, at this checkpoint
    find_lineage: Callable[[], Lineage] = Lineage
    # Files outside it that an export may need, and that the trainer may write after it.
    list_awaited_files: Callable[[], list[File]] = list
    missing_marker: str | None = None  # the file that the trainer writes last, if it is missing
    is_latest: bool = False  # the trainer names it as the last that it saved, as in `latest`
    may_be_growing: bool = False  # despite `is_latest`, since a second role has its own marker
    is_final: bool = False  # it was saved after the training, and not on a schedule
    is_alias: bool = False  # its name is a role, such as last.ckpt, so it may repeat another save
    is_pruned: bool = False  # the trainer has removed its weights, and left the rest
    may_be_rewritten: bool = False  # a later step may overwrite it, even if its name has a number
    # By metric, the possible values if the logs are ambiguous. Filled in when `value` is called.
    ambiguous_values: dict[str, list[float]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def folders(self) -> list[Folder]:
        return [location for location in self.locations if isinstance(location, Folder)]

    def all_files(self) -> list[File]:
        files = [location for location in self.locations if isinstance(location, File)]
        return files + [file for folder in self.folders for file in folder.walk()]

    @cached_property
    def step(self) -> int | None:
        return self.find_step()

    @cached_property
    def lineage(self) -> Lineage:
        return self.find_lineage()

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return self.open()

    def problem(self) -> CkptconvError | None:
        """Return the error that reading the checkpoint's metadata raises, if it raises one."""
        try:
            self.checkpoint.load_all()
        except CkptconvError as error:
            return error
        return None


@dataclass(frozen=True)
class Doubt:
    """Why the last of a trial's checkpoints may not be its newest model."""

    why: str  # reads on from the name of the run's folder
    other_paths: Sequence[str] = ()  # of models outside the trial that may be newer


@dataclass(eq=False)
class Trial:
    """A series of checkpoints. A hyperparameter search has many, and other runs have one."""

    id: str  # empty where a run can have only one
    folder: Folder
    saved: list[CheckpointRef]  # oldest first, as far as their names show
    curve: Callable[[str], Curve] = lambda metric: []
    metric_names: Callable[[], Collection[str]] = lambda: ()
    status: str | None = None  # the framework's word, such as TERMINATED or ERROR
    # Each time that PBT copied another trial's state into it, as (iteration, that trial's id).
    exploits: list[tuple[int, str]] = field(default_factory=list)
    failure: str | None = None  # why it died, in one line
    has_lineage: bool = False  # its checkpoints record which training they are from
    keeps_every_save: bool = False  # its trainer saves at regular steps, and deletes no save
    # The step that training reached, if other files show that it saved there and that is gone.
    find_lost_step: Callable[[], int | None] = lambda: None
    find_doubt: Callable[[], Doubt | None] = lambda: None
    beside: Folder | None = None  # files next to its checkpoints that belong to none of them


@dataclass(eq=False)
class Run:
    """A trainer's output folder, with all the checkpoints that are in it."""

    kind: str  # docs/json.md lists them
    folder: Folder
    trials: list[Trial]
    trains_policies: bool = False
    find_modes: Callable[[], Modes] = dict
    warnings: list[WarningText] = field(default_factory=list)  # grows as its files are read

    @property
    def saved(self) -> list[CheckpointRef]:
        """The checkpoints of all its trials."""
        return [ref for trial in self.trials for ref in trial.saved]

    @cached_property
    def modes(self) -> Modes:
        return self.find_modes()


def as_metric(value: Any) -> float | None:
    """Return a logged number as a float, NaN included. Anything else gives None."""
    is_integer = isinstance(value, int) and not isinstance(value, bool)
    if isinstance(value, float) or (is_integer and abs(value) < _INTEGER_LIMIT):
        return float(value)
    return None


def list_metric_names(logged: Mapping[str, Any]) -> list[str]:
    return [name for name, value in logged.items() if as_metric(value) is not None]


def as_modes(metric: Any, higher_is_better: Any) -> Modes:
    """Return the modes of a run that records its metric's name and a boolean."""
    if not isinstance(metric, str) or not isinstance(higher_is_better, bool):
        return {}
    return {metric: "max" if higher_is_better else "min"}


def list_points(saved: Sequence[CheckpointRef], metric: str) -> Curve:
    """Return a metric's value at each checkpoint that has one."""
    points = [(ref.step, ref.value(metric)) for ref in saved]
    return [(step, value) for step, value in points if step is not None and value is not None]


def is_rankable(value: float | None) -> TypeGuard[float]:
    return value is not None and not math.isnan(value)
