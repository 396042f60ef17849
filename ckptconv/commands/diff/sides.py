"""The two sides of a comparison, as they are on disk."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ckptconv.core.left_out import LeftOut
from ckptconv.core.model import Base, Model
from ckptconv.errors import UsageError, format_names
from ckptconv.pipeline.opening import MAX_NAMES_OFFERED, Input, locate_input, open_located
from ckptconv.pipeline.output import assign_folder_names
from ckptconv.runs.select import SelectOptions
from ckptconv.storage.locate import PathLike
from ckptconv.storage.session import ReadSession
from ckptconv.transforms.completeness import warn_about_assumptions
from ckptconv.warning_kinds import WarningText, make_no_effect_warning

if TYPE_CHECKING:
    from ckptconv.policy.program import PolicyProgram


@dataclass(frozen=True)
class Side:
    """The models of one input, as they were read or as they would be converted."""

    source: Input
    models: dict[str, Model]
    warnings: list[WarningText]
    kept: Collection[LeftOut] = ()  # what the models lack, but their side files hold
    programs: Mapping[str, PolicyProgram] = field(default_factory=dict)  # of extracted policies
    is_extracted: bool = False

    @property
    def first(self) -> Model:
        return next(iter(self.models.values()))


@dataclass(frozen=True)
class Match:
    """The names that one model has on each side. A side that lacks it has None."""

    prefix: str  # for the names of its tensors and settings; empty if it is the only model
    first: str | None
    second: str | None


def open_both(
    a: PathLike, b: PathLike, options: SelectOptions, session: ReadSession, model: str | None
) -> list[Input]:
    """Open both inputs. `options` applies to each one that is a run, or else to the first."""
    both = [locate_input(path, session, model) for path in (a, b)]
    if options.average and both[1].run and not both[0].run:
        raise UsageError("--average applies to the first input. Name the run first.")
    chosen_from = [located for located in both if located.run] or both[:1]
    first, second = (options if located in chosen_from else SelectOptions() for located in both)
    first = replace(first, average=options.average)
    return [open_located(both[0], first), open_located(both[1], replace(second, average=None))]


def narrow_choice(source: Input, wanted: str | None) -> str | None:
    """Return --model as it applies to one side: not at all, if its one model has another name."""
    names = source.checkpoint.model_loaders
    return wanted if wanted in names or len(names) > 1 else None


def warn_unused_model(sources: list[Input], wanted: str | None) -> list[WarningText]:
    """Return a warning if --model is given and names a model of neither side."""
    if wanted is None or any(wanted in source.checkpoint.model_loaders for source in sources):
        return []
    return [make_no_effect_warning("--model", f"each side has one model, and neither is {wanted}")]


def load_side(source: Input, wanted: str | None, base: Base | None = None) -> Side:
    models, warnings = source.load_with_weights(narrow_choice(source, wanted), base=base)
    for model in models.values():
        warnings += warn_about_assumptions(model)
    return Side(source, models, warnings)


def match_models(first: Side, second: Side) -> list[Match]:
    """Match the models by name, or by the name of the sub-folder that `convert` gives each."""
    several = [side for side in (first, second) if len(side.models) > 1]
    if not several:
        return [Match("", next(iter(first.models)), next(iter(second.models)))]
    if len(several) == 1:
        label, names = several[0].source.label, format_names(several[0].models, MAX_NAMES_OFFERED)
        raise UsageError(f"{label} holds several models ({names}). Choose one with --model.")
    matches = []
    for name, folder in assign_folder_names(first.models).items():
        other = next((other for other in (name, folder) if other in second.models), None)
        matches.append(Match(f"{name}/", name, other))
    matched = {match.second for match in matches}
    unmatched = [name for name in second.models if name not in matched]
    return matches + [Match(f"{name}/", None, name) for name in unmatched]
