"""Ranking a run's checkpoints by a metric."""

from __future__ import annotations

import difflib
import math
from collections.abc import Sequence

from ckptconv.errors import CkptconvError, Suggestion, UsageError, extend_error, format_names
from ckptconv.runs.run import CheckpointRef, Run, is_rankable
from ckptconv.warning_kinds import Warn

_MAX_METRICS_SUGGESTED = 4
_MAX_TRIALS_SCANNED = 5  # listing a trial's metrics reads its whole log


def find_mode(run: Run, metric: str) -> str:
    """Return "max" or "min" as the run records it for `metric`, or ask for --mode."""
    if mode := run.modes.get(metric):
        return mode
    require_metric(run, metric)
    raise UsageError(
        f"{run.folder.label} doesn't record whether a higher or a lower {metric} is better.",
        [
            Suggestion("If higher is better:", ["--mode", "max"]),
            Suggestion("If lower is better:", ["--mode", "min"]),
        ],
    )


def rank_by_metric(
    run: Run, candidates: Sequence[CheckpointRef], metric: str, mode: str
) -> list[CheckpointRef]:
    """Sort the candidates that have a value for `metric`, best first.

    NaN never wins. A tie goes to the earlier checkpoint.
    """
    values = {ref: ref.value(metric) for ref in candidates}
    without_value = [ref for ref in candidates if values[ref] is None]
    for ref in without_value:
        if damage := find_damaged_record(run, ref):
            raise extend_error(damage, f"{ref.path} may be the best by {metric}.")
    ranked = [ref for ref in candidates if is_rankable(values[ref])]
    if not ranked:
        require_metric(run, metric)
        raise UsageError(
            f"no checkpoint of {run.folder.label} has a value for {metric}: it was NaN, or not "
            "logged at those steps. Choose by another metric, or with --iteration."
        )
    if paths := [ref.path for ref in without_value if not ref.is_alias]:
        run.warnings.append(Warn.NO_VALUE(metric=metric, checkpoints=format_names(paths, limit=3)))
    return sorted(ranked, key=lambda ref: values[ref] or 0, reverse=mode == "max")


def find_damaged_record(run: Run, ref: CheckpointRef) -> CkptconvError | None:
    """Return the damage that hides a finished checkpoint's step or scores, if there is any."""
    if ref.missing_marker or not run.folder.store.unreadable:
        return None
    errors = (run.folder.store.unreadable.get(file.path) for file in ref.all_files())
    return next(filter(None, errors), None)


def warn_if_better_was_deleted(run: Run, best: CheckpointRef, metric: str, mode: str) -> None:
    """Warn if a gap in a regular series of saves had a better value than the best that is left."""
    sign = 1 if mode == "max" else -1
    for trial in (trial for trial in run.trials if trial.keeps_every_save):
        steps = {ref.step for ref in trial.saved if ref.step is not None}
        interval = math.gcd(*sorted(steps)[:-1])  # the final save may be at any step
        if interval <= 1:
            continue
        for step, value in trial.curve(metric):
            is_gap = step % interval == 0 and step not in steps and step < max(steps)
            if is_gap and sign * value > sign * (best.value(metric) or 0):
                run.warnings.append(Warn.BETTER_WAS_DELETED(metric=metric, step=step))
                return


def list_contenders(
    best_first: Sequence[CheckpointRef], metric: str, mode: str
) -> list[CheckpointRef]:
    """List the checkpoints that may beat the first, where the logs give one several values."""
    if not any(metric in ref.ambiguous_values for ref in best_first):
        return []
    sign = 1 if mode == "max" else -1

    def get_scores(ref: CheckpointRef) -> list[float]:
        values: Sequence[float | None] = ref.ambiguous_values.get(metric) or [ref.value(metric)]
        return [sign * value if is_rankable(value) else -math.inf for value in values]

    winner, *others = best_first
    lowest = min(get_scores(winner))
    return [ref for ref in others if max(get_scores(ref)) > lowest]


def require_metric(run: Run, metric: str) -> None:
    """Raise, with suggestions, unless the run logs `metric`."""
    trials = run.trials[:_MAX_TRIALS_SCANNED]
    names = sorted({name for trial in trials for name in trial.metric_names()})
    if metric in names:
        return
    if names:
        nearest = _find_similar_metrics(metric, names) or names
        advice = f"The nearest are {format_names(nearest[:_MAX_METRICS_SUGGESTED])}"
    else:
        advice = "It logs none"
    named_best = [ref.path for trial in trials for ref in trial.saved if "best" in ref.name]
    suggestions = [
        Suggestion("For what the trainer saved as its best:", ["--tag", path], ["--best", "--mode"])
        for path in named_best[:1]
    ]
    raise UsageError(f"{run.folder.label} has no metric {metric}. {advice}.", suggestions)


def _find_similar_metrics(metric: str, names: list[str]) -> list[str]:
    """List the metric names that the user may have meant by `metric`, likeliest first.

    A name is a path such as env_runners/episode_return_mean. Users often give only its last part,
    so the likeliest is the shortest name whose last part is the closest.
    """
    by_last_part: dict[str, list[str]] = {}
    for name in sorted(names, key=len):
        by_last_part.setdefault(_get_last_part(name), []).append(name)
    close_parts = difflib.get_close_matches(_get_last_part(metric), by_last_part, n=2)
    suffix_matches = [name for part in close_parts for name in by_last_part[part]]
    full_matches = difflib.get_close_matches(metric, names)
    with_repeats = suffix_matches[:1] + full_matches + suffix_matches
    return list(dict.fromkeys(with_repeats))


def _get_last_part(metric: str) -> str:
    return metric.split("/")[-1]
