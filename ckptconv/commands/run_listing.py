"""What `inspect` says of a run."""

from __future__ import annotations

from ckptconv.commands.inspect_report import Best, Exploit, RunInfo, SavedInfo, TrialInfo
from ckptconv.errors import CkptconvError
from ckptconv.runs.choose import Choice, trials_of
from ckptconv.runs.run import USUAL_METRICS, Curve, Run, Saved, Trial, is_rankable

_MOST_POINTS = 100
_MOST_OPENED = 50  # past this many checkpoints, only an unfinished trial's newest is opened


def describe(run: Run, choice: Choice) -> RunInfo:
    trials = trials_of(run, choice.trial)
    metric = choice.best or _usual_metric(run)
    mode = choice.mode or USUAL_METRICS.get(metric or "")
    opens_all = sum(len(trial.saved) for trial in trials) <= _MOST_OPENED
    infos, on_disk, ever = [], list[Best](), list[Best]()
    for trial in trials:
        curve = [point for point in trial.curve(metric) if is_rankable(point[1])] if metric else []
        in_doubt = trial.saved[-1:] if trial.status != "TERMINATED" else []
        saved = [_saved_info(s, metric, opens_all or s in in_doubt) for s in trial.saved]
        exploits = [Exploit(*exploit) for exploit in trial.exploits]
        infos.append(
            TrialInfo(
                trial.id or None, trial.status, trial.failure, saved, _thinned(curve), exploits
            )
        )
        on_disk += [
            Best(trial.id or None, one.checkpoint, one.training_iteration, one.value or 0.0)
            for one in saved
            if one.complete and is_rankable(one.value)
        ]
        if curve:
            ever.append(
                Best(
                    trial.id or None,
                    None,
                    *(max if mode == "max" else min)(curve, key=lambda p: p[1]),
                )
            )
    return RunInfo(run.kind, metric, mode, infos, _best(on_disk, mode), _best(on_disk + ever, mode))


def _best(entries: list[Best], mode: str | None) -> Best | None:
    return (
        (max if mode == "max" else min)(entries, key=lambda e: e.value)
        if entries and mode
        else None
    )


def _usual_metric(run: Run) -> str | None:
    def is_logged(metric: str, trials: list[Trial]) -> bool:
        return any(trial.curve(metric) for trial in trials)

    candidates = filter(None, (run.metric, *USUAL_METRICS))
    return next((metric for metric in candidates if is_logged(metric, run.trials[:3])), None)


def _saved_info(saved: Saved, metric: str | None, opens: bool) -> SavedInfo:
    try:
        sizes = [
            file.store.listed_size(file.path) for folder in saved.folders for file in folder.walk()
        ]
        is_whole = any(sizes) and not (
            opens and (saved.problem() or saved.checkpoint.may_be_unfinished)
        )
    except CkptconvError:
        sizes, is_whole = [], False
    value = saved.value(metric) if metric else None
    return SavedInfo(saved.path, saved.step, value, sum(sizes), is_whole and not saved.awaits)


def _thinned(curve: Curve) -> Curve:
    if len(curve) <= _MOST_POINTS:
        return curve
    return [curve[index * (len(curve) - 1) // (_MOST_POINTS - 1)] for index in range(_MOST_POINTS)]
