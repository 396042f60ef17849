"""Which checkpoint of a run is meant. A real choice is never made for the user."""

from __future__ import annotations

import difflib
from dataclasses import dataclass

from ckptconv.errors import IncompleteError, UsageError, listing
from ckptconv.runs.run import Run, Saved, Trial, is_rankable


@dataclass(frozen=True)
class Choice:
    tag: str | None = None
    trial: str | None = None
    iteration: int | None = None
    best: str | None = None
    mode: str | None = None

    def __post_init__(self) -> None:
        if self.mode not in (None, "max", "min") or bool(self.best) != bool(self.mode):
            raise UsageError("--best METRIC and --mode max|min go together.")

    def admits(self, saved: Saved) -> bool:
        is_tag = self.tag in (None, saved.name, saved.path)
        return is_tag and (self.iteration is None or saved.step == self.iteration)

    @property
    def flags(self) -> list[str]:
        return [word for k, v in vars(self).items() if v is not None for word in (f"--{k}", str(v))]


def trials_of(run: Run, wanted: str | None) -> list[Trial]:
    if wanted is None:
        return run.trials
    exact = [trial for trial in run.trials if wanted in (trial.id, trial.folder.name)]
    found = exact or [trial for trial in run.trials if trial.id.endswith(wanted)]
    if len(found) != 1:
        ids = listing((trial.id for trial in run.trials if trial.id), 20) or "none"
        raise UsageError(
            f"--trial {wanted} names no one trial of {run.folder.label}. Its trials: {ids}."
        )
    return found


def needs_a_choice(run: Run, choice: Choice) -> bool:
    if not any(trial.saved for trial in run.trials):
        return not choice.flags
    return not choice.flags and (len(run.trials) > 1 or _is_unordered(run.trials[0]))


def _is_unordered(trial: Trial) -> bool:
    has_numbers = all(
        saved.path == "." or any(map(str.isdigit, saved.name)) for saved in trial.saved
    )
    return len(trial.saved) > 1 and not trial.default and not has_numbers


def choose(run: Run, choice: Choice) -> Saved:
    trials, label = trials_of(run, choice.trial), run.folder.label
    everything = [(trial, saved) for trial in trials for saved in trial.saved]
    if not everything:
        raise IncompleteError(
            f"{trials[0].folder.label if len(trials) == 1 else label} has no checkpoint on disk. "
            "Wait for one, or train with checkpoints turned on."
        )
    pairs = [(t, s) for t, s in everything if choice.tag in (None, s.name, s.path)]
    if not pairs:
        raise UsageError(
            f"{label} has no {choice.tag}. For --tag it has"
            f" {listing((s.name for _, s in everything), 20)}."
        )
    if choice.iteration is not None:
        steps = sorted({saved.step for _, saved in pairs if saved.step is not None})
        if not (pairs := [(t, s) for t, s in pairs if s.step == choice.iteration]):
            raise UsageError(
                f"{label} has no checkpoint of iteration {choice.iteration}. It has"
                f" {listing(steps, 20)}."
            )
    candidates = [saved for _, saved in pairs]
    if choice.best:
        return _first_whole(run, ranked(run, candidates, choice.best, choice.mode == "max"))
    trial, is_narrowed = pairs[0][0], choice.tag is not None or choice.iteration is not None
    if len({t for t, _ in pairs} if is_narrowed else trials) > 1:
        raise UsageError(
            f"{label} has several trials ({listing(t.id for t in trials)}). Choose with --trial ID,"
            " or with --best METRIC --mode max|min; `ckptconv inspect` lists them."
        )
    if trial.default in candidates and not trial.default.awaits:
        return trial.default
    if not is_narrowed and _is_unordered(trial):
        raise UsageError(
            f"{label} has no `latest`. Choose with --tag:"
            f" {listing((s.name for s in candidates), 20)}."
        )
    if is_narrowed and len(candidates) > 1:
        run.warnings.append(
            f"{label} has several such checkpoints. The last, {candidates[-1].name}, is used."
        )
    return _first_whole(run, candidates[::-1])


def ranked(run: Run, candidates: list[Saved], metric: str, higher_is_better: bool) -> list[Saved]:
    """Best first. NaN never wins, and a tie goes to the earlier."""
    values = {saved: saved.value(metric) for saved in candidates}
    valued = {saved: value or 0.0 for saved, value in values.items() if is_rankable(value)}
    if not valued:
        require_metric(run, metric)
        raise UsageError(
            f"no checkpoint of {run.folder.label} has a value for {metric}: it was NaN, or not "
            "logged at those steps. Choose by another metric, or with --iteration."
        )
    if unknown := [
        saved.path for saved, value in values.items() if value is None and saved.path != "."
    ]:
        run.warnings.append(
            f"these have no value for {metric}, and were passed over: {listing(unknown, 3)}."
        )
    return sorted(valued, key=lambda saved: valued[saved] * (-1 if higher_is_better else 1))


def require_metric(run: Run, metric: str) -> None:
    names = sorted({name for trial in run.trials[:5] for name in trial.metric_names()})
    if metric not in names:
        leaves = {name.rpartition("/")[2] for name in names}
        like = difflib.get_close_matches(metric.rpartition("/")[2], leaves, 2)
        near = [
            name
            for leaf in like
            for name in sorted(names, key=len)
            if name.rpartition("/")[2] == leaf
        ]
        nearest = dict.fromkeys([*near[:1], *difflib.get_close_matches(metric, names), *near])
        advice = (
            f"The nearest are {listing(list(nearest or names)[:4])}" if names else "It logs none"
        )
        raise UsageError(f"{run.folder.label} has no metric {metric}. {advice}.")


def _first_whole(run: Run, candidates: list[Saved]) -> Saved:
    """A crash leaves an unfinished save behind. A damaged one is still an error."""
    skipped: list[object] = []
    for saved in candidates if len(candidates) > 1 else ():
        problem = saved.problem()
        if not isinstance(problem, IncompleteError) and not saved.awaits:
            instead = f"{saved.path} is used instead of one that is unfinished"
            run.warnings += [f"{instead}: {why}" for why in skipped]
            return saved
        skipped.append(problem or f"{saved.path} lacks {saved.awaits}.")
    if awaited := candidates[0].awaits:
        run.warnings.append(
            f"{candidates[0].path} may be unfinished: there is no {awaited} for it."
        )
    return candidates[0]
