"""Everything that a command will write, planned before any of it is written."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ckptconv.core import policy_files
from ckptconv.core.left_out import LeftOut
from ckptconv.core.model import Model
from ckptconv.core.plan import FilePlan
from ckptconv.pipeline.accounting import Omission, summarize_omissions
from ckptconv.pipeline.opening import Input
from ckptconv.storage import system
from ckptconv.storage.destination import ONE_FILE
from ckptconv.warning_kinds import WarningText

if TYPE_CHECKING:
    from ckptconv.policy.program import PolicyProgram

_UNSAFE_CHARACTERS = re.compile(r"^[.-]|[^\w.=-]")
_MAX_NAME_LENGTH = 60


@dataclass
class Output:
    """The planned files of one destination, and the models that they hold."""

    source: Input
    layout: str  # an output format's name, or "policy"
    general_warnings: list[WarningText]  # those not about a particular model
    plans: list[FilePlan] = field(default_factory=list)
    models: dict[str, Model] = field(default_factory=dict)  # as they will be written
    folders: dict[str, str] = field(default_factory=dict)  # each model's sub-folder, or ""
    # The input's files and folders, which must never be replaced.
    input_paths: list[str] = field(init=False)
    left_out: list[Omission] = field(default_factory=list)
    programs: dict[str, PolicyProgram] = field(
        default_factory=dict
    )  # of the models that are policies

    def __post_init__(self) -> None:
        self.input_paths = [self.source.location.path]

    def add(self, name: str, model: Model, plans: Iterable[FilePlan], folder: str = "") -> None:
        self.models[name] = model
        self.folders[name] = folder
        self.plans += [plan.inside(folder) if folder else plan for plan in plans]

    def record_omissions(self, kept: Collection[LeftOut] = ()) -> None:
        """Record everything in the input that the output lacks. Call after adding every model."""
        summary = summarize_omissions(self.source, self.models, kept)
        self.left_out = summary.left_out
        self.general_warnings += summary.warnings

    @property
    def sizes(self) -> dict[str, int]:
        return {plan.name: plan.size for plan in self.plans}

    @property
    def is_single_file(self) -> bool:
        return ONE_FILE in self.sizes

    @property
    def warnings(self) -> list[WarningText]:
        warnings = self.general_warnings + self.source.session.warnings
        for model in self.models.values():
            warnings += model.history.warnings
        return list(dict.fromkeys(warnings))

    @property
    def notes(self) -> list[str]:
        return self._collect_lines(lambda model: model.history.notes)

    @property
    def checks(self) -> list[str]:
        return self._collect_lines(lambda model: model.history.checks)

    def _collect_lines(self, get_lines: Callable[[Model], Iterable[str]]) -> list[str]:
        """Collect each model's lines, prefixed with its name if there are several models."""
        lines = []
        for name, model in self.models.items():
            prefix = f"{name}: " if len(self.models) > 1 else ""
            lines += [prefix + line for line in get_lines(model)]
        return lines


def assign_folder_names(model_names: Collection[str]) -> dict[str, str]:
    """Assign each model a sub-folder, unique even ignoring case. A single model gets none."""
    if len(model_names) == 1:
        return dict.fromkeys(model_names, "")
    folders: dict[str, str] = {}
    # Reserve the names of the files that are written next to a multi-agent output's folders.
    taken = {name.lower() for name in (policy_files.MULTI_AGENT, *policy_files.COMPANIONS)}
    for name in model_names:
        folder = stem = sanitize_name(name)
        number = len(folders)
        while folder.lower() in taken:
            folder = f"{stem}-{number}"
            number += 1
        taken.add(folder.lower())
        folders[name] = folder
    return folders


def sanitize_name(text: str) -> str:
    """Turn text from a checkpoint into a file name that isn't hidden and can't escape a folder."""
    name = _UNSAFE_CHARACTERS.sub("_", text)[:_MAX_NAME_LENGTH]
    return system.sanitize_name(name or "_")
