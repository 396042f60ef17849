"""Selecting the checkpoints of a run that --average takes the mean of."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice

from ckptconv.errors import Suggestion, UsageError, format_names
from ckptconv.runs import ranking
from ckptconv.runs.copies import find_original, list_possible_originals
from ckptconv.runs.run import CheckpointRef, Run, Trial
from ckptconv.runs.select import (
    Selection,
    SelectOptions,
    explain_unfinished,
    list_trainings,
    select_checkpoint,
    select_trials,
)
from ckptconv.warning_kinds import Warn

_MAX_SUGGESTED = 4


def select_averaged(run: Run, options: SelectOptions) -> list[Selection]:
    """Return the N best checkpoints, or the N that end with the selected one, oldest first."""
    assert options.average is not None
    first = select_checkpoint(run, options).ref
    trainings = list_trainings(select_trials(run, options.trial))
    owners = {ref: training for training in trainings for ref in training.saved}
    training = owners[first]
    if options.best:
        mode = options.mode or ranking.find_mode(run, options.best)
        admitted = list(filter(options.admits, owners))
        candidates = ranking.rank_by_metric(run, admitted, options.best, mode)
    else:
        candidates = training.saved[: training.saved.index(first) + 1][::-1]
    chosen = list(islice(_iter_distinct(run, candidates, owners), options.average))
    if len(chosen) < options.average:
        raise UsageError(
            f"{run.folder.label} has only {len(chosen)} such checkpoints to average "
            f"({format_names(ref.path for ref in chosen)}).",
            [Suggestion("For those:", ["--average", str(len(chosen))])],
        )
    _require_one_training(run, chosen, owners)
    return [Selection(training, ref) for ref in training.saved if ref in chosen]


def _iter_distinct(
    run: Run, candidates: Iterable[CheckpointRef], owners: dict[CheckpointRef, Trial]
) -> Iterator[CheckpointRef]:
    """Yield the finished checkpoints, and only one of each step."""
    seen: set[tuple[Trial, int | None]] = set()
    for ref in candidates:
        if ref.is_pruned:
            continue
        if problem := explain_unfinished(ref):
            run.warnings.append(Warn.UNFINISHED(checkpoint=ref.path, problem=problem))
            continue
        if ref.step is None and find_original(ref, list_possible_originals(ref, owners[ref].saved)):
            continue
        if ref.step is None or (owners[ref], ref.step) not in seen:
            seen.add((owners[ref], ref.step))
            yield ref


def _require_one_training(
    run: Run, chosen: list[CheckpointRef], owners: dict[CheckpointRef, Trial]
) -> None:
    names = format_names(ref.path for ref in chosen)
    trainings = list(dict.fromkeys(owners[ref] for ref in chosen))
    if len(trainings) > 1:
        suggestions = []
        for training in trainings[:_MAX_SUGGESTED]:
            count = min(len(chosen), len(training.saved))
            flags = ["--trial", training.id, "--average", str(count)]
            suggestions.append(Suggestion(f"For {training.id}:", flags))
        problem = f"{names} are of different trainings, so their mean is no model."
        raise UsageError(f"{run.folder.label}: {problem}", suggestions)
    steps = [ref.step for ref in chosen if ref.step is not None]
    for step, other in trainings[0].exploits if steps else ():
        if min(steps) <= step < max(steps):
            raise UsageError(
                f"{run.folder.label}: {names} are of different trainings, since PBT copied {other} "
                f"into the trial at step {step}. Give --average fewer."
            )
