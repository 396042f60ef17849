"""Selecting a checkpoint from a run. An ambiguous choice is never made for the user."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import dataclass

from ckptconv.errors import TRANSIENT_ERRORS, IncompleteError, Suggestion, UsageError, format_names
from ckptconv.runs import ranking
from ckptconv.runs.copies import find_original, list_possible_originals
from ckptconv.runs.run import FINAL_MODEL_PATH, CheckpointRef, Run, Trial
from ckptconv.runs.trainings import split_trainings
from ckptconv.warning_kinds import Warn

logger = logging.getLogger(__name__)

_MAX_SUGGESTED = 4
_MAX_LISTED = 20  # trials, tags or iterations in one message


@dataclass(frozen=True)
class SelectOptions:
    """The options that select a checkpoint. Each field is the flag of the same name."""

    tag: str | None = None  # a checkpoint's name, or its path in the run
    trial: str | None = None
    iteration: int | None = None
    best: str | None = None  # a metric
    mode: str | None = None  # "max" or "min": whether a higher or a lower value is better
    average: int | None = None  # how many checkpoints to take the mean of

    def __post_init__(self) -> None:
        if self.average is not None and self.average < 1:
            raise UsageError("--average takes a number of checkpoints, such as 3.")
        if self.mode not in (None, "max", "min") or (self.mode and not self.best):
            raise UsageError("--mode is max or min, and goes with --best METRIC.")

    def admits(self, ref: CheckpointRef) -> bool:
        """Return whether a checkpoint matches the tag and the iteration, where those are given."""
        if not _matches_tag(ref, self.tag):
            return False
        return self.iteration is None or ref.step == self.iteration

    @property
    def flags(self) -> list[str]:
        """These options as command-line arguments, such as ["--iteration", "4"]."""
        words = []
        for option, value in vars(self).items():
            if value is not None:
                words += [f"--{option}", str(value)]
        return words


@dataclass(frozen=True)
class Selection:
    """A selected checkpoint, and the trial that it is from."""

    trial: Trial
    ref: CheckpointRef


def _matches_tag(ref: CheckpointRef, tag: str | None) -> bool:
    return tag is None or tag.rstrip("/") in (ref.name, ref.path)


def list_trainings(trials: Iterable[Trial]) -> list[Trial]:
    """Return the trials, with one for each training where several have shared a folder."""
    return [training for trial in trials for training in split_trainings(trial).trials]


def select_trials(run: Run, wanted: str | None) -> list[Trial]:
    """Return the one trial or training that has `wanted` as its id, folder or the end of its id.

    If none is wanted, all trials are returned.
    """
    if wanted is None:
        return run.trials
    found = _match_trials(run.trials, wanted) or _match_trials(list_trainings(run.trials), wanted)
    if len(found) != 1:
        ids = [trial.id for trial in list_trainings(run.trials) if trial.id]
        shown = format_names(ids, limit=_MAX_LISTED) or "none"
        raise UsageError(
            f"--trial {wanted} doesn't match exactly one trial of {run.folder.label}. "
            f"Its trials: {shown}."
        )
    return found


def _match_trials(trials: list[Trial], wanted: str) -> list[Trial]:
    exact = [trial for trial in trials if wanted in (trial.id, trial.folder.name)]
    return exact or [trial for trial in trials if trial.id.endswith(wanted)]


def find_question(run: Run, options: SelectOptions) -> UsageError | None:
    """Return the error that asks the user to choose, if `options` leave the run with no default."""
    if options.best or options.tag is not None or options.iteration is not None:
        return None
    trials = select_trials(run, options.trial)
    if len(trials) != 1 or not trials[0].saved:
        return _make_trials_error(run, trials) if options.trial is None else None
    try:
        find_latest_training(run, trials[0])
    except UsageError as error:
        return error
    return None


def select_checkpoint(run: Run, options: SelectOptions) -> Selection:
    """Return the checkpoint that `options` selects, or raise an error that says how to choose."""
    label = run.folder.label
    trials = select_trials(run, options.trial)
    trial_by_ref = {ref: trial for trial in trials for ref in trial.saved}
    if not trial_by_ref:
        location = trials[0].folder.label if len(trials) == 1 else label
        raise IncompleteError(
            f"{location} has no checkpoint on disk. Wait for one, or train with checkpoints "
            "turned on."
        )
    candidates = list(trial_by_ref)
    if options.tag is not None:
        candidates = _filter_by_tag(run, candidates, options.tag)
    if options.iteration is not None:
        candidates = _filter_by_iteration(run, candidates, options.iteration)
    if options.best:
        best = _pick_best(run, candidates, options.best, options.mode)
        return Selection(trial_by_ref[best], best)

    is_narrowed = options.tag is not None or options.iteration is not None
    possible_trials = {trial_by_ref[ref] for ref in candidates} if is_narrowed else set(trials)
    if len(possible_trials) > 1:
        raise _make_trials_error(run, trials)
    (trial,) = possible_trials
    if is_narrowed:
        return Selection(trial, _pick_only(run, trial, candidates))
    training = find_latest_training(run, trial)
    return Selection(training, _pick_newest(run, training))


def _make_trials_error(run: Run, trials: list[Trial]) -> UsageError:
    ids = [trial.id for trial in trials if trial.saved]
    return UsageError(
        f"{run.folder.label} has several trials ({format_names(ids)}). Choose with --trial ID,"
        " or with --best METRIC; `ckptconv inspect` lists them.",
        [Suggestion(f"For {one}:", ["--trial", one]) for one in ids[::-1][:_MAX_SUGGESTED]],
    )


def find_latest_training(run: Run, trial: Trial) -> Trial:
    """Return the training that saved last in a trial's folder, or raise if that is in doubt."""
    label = run.folder.label
    trainings = split_trainings(trial)
    if trainings.latest is None:
        last_paths = [training.saved[-1].path for training in trainings.trials]
        names = format_names(map(_describe_path, last_paths), limit=_MAX_LISTED)
        raise UsageError(
            f"{label} seems to hold {len(last_paths)} trainings, and its files don't show which "
            f"was the last. They end with {names}. Choose with --tag.",
            suggest_tags(last_paths),
        )
    is_marked = any(ref.is_latest for ref in trainings.latest.saved)
    if not is_marked and (doubt := trial.find_doubt()):
        paths = [*doubt.other_paths, *(ref.path for ref in reversed(trainings.latest.saved))]
        raise UsageError(
            f"{label} {doubt.why}, so its newest model is in doubt. Choose with --tag: "
            f"{format_names(paths, limit=_MAX_LISTED)}.",
            suggest_tags(paths),
        )
    if len(trainings.trials) > 1:
        count = len(trainings.trials)
        logger.info("%s: %s saved last of %d trainings", label, trainings.latest.id, count)
    return trainings.latest


def _filter_by_tag(run: Run, candidates: list[CheckpointRef], tag: str) -> list[CheckpointRef]:
    """Keep the candidates that `tag` names, and raise if there are none."""
    kept = [ref for ref in candidates if _matches_tag(ref, tag)]
    if not kept:
        names = format_names((ref.name for ref in candidates), limit=_MAX_LISTED)
        raise UsageError(f"{run.folder.label} has no {tag}. For --tag it has {names}.")
    return kept


def _filter_by_iteration(
    run: Run, candidates: list[CheckpointRef], iteration: int
) -> list[CheckpointRef]:
    """Keep the candidates that were saved at `iteration`, and raise if there are none."""
    kept = [ref for ref in candidates if ref.step == iteration]
    if not kept:
        steps = sorted({ref.step for ref in candidates if ref.step is not None})
        raise UsageError(
            f"{run.folder.label} has no checkpoint of iteration {iteration}. It has"
            f" {format_names(steps, limit=_MAX_LISTED)}."
        )
    return kept


def _pick_best(
    run: Run, candidates: list[CheckpointRef], metric: str, mode: str | None
) -> CheckpointRef:
    mode = mode or ranking.find_mode(run, metric)
    best_first = ranking.rank_by_metric(run, candidates, metric, mode)
    if contenders := ranking.list_contenders(best_first, metric, mode):
        raise UsageError(
            f"{run.folder.label} has logged {metric} more than once for a checkpoint's iteration, "
            "and which checkpoint is the best depends on which of those results belongs to it.",
            suggest_tags(ref.path for ref in [best_first[0], *contenders]),
        )
    best = _find_first_finished(run, best_first)
    if len(candidates) == len(run.saved):
        ranking.warn_if_better_was_deleted(run, best, metric, mode)
    why = f"its {metric} is the best among {len(best_first):,} checkpoints"
    logger.info("%s: chose %s, since %s", run.folder.label, best.path, why)
    return best


def _pick_only(run: Run, trial: Trial, candidates: list[CheckpointRef]) -> CheckpointRef:
    """Pick the one checkpoint that --tag or --iteration means. Its copies are no rivals."""
    if len(candidates) > 1:
        latest = split_trainings(trial).latest
        if latest:
            candidates = [ref for ref in candidates if ref in latest.saved] or candidates
            candidates = [ref for ref in candidates if ref.is_latest or ref.is_final] or candidates
        candidates = _drop_copies(candidates)
    _require_one(run, candidates)
    return _find_first_finished(run, candidates)


def _pick_newest(run: Run, training: Trial) -> CheckpointRef:
    """Pick a training's last model."""
    label, saved = run.folder.label, training.saved
    for ref in saved:
        if ref.is_latest and not ref.missing_marker:
            logger.info("%s: chose %s, the run's latest", label, ref.path)
            return ref
    newest = _find_first_finished(run, saved[::-1])
    if newest.is_final:
        finals = [ref for ref in saved if ref.is_final and ref.step == newest.step]
        _require_one(run, _drop_copies(finals))
    elif newest.is_alias:  # the trainer is less likely to write over the original
        newest = find_original(newest, list_possible_originals(newest, saved)) or newest
    lost_step = training.find_lost_step()
    if lost_step and lost_step > max(ref.step or 0 for ref in saved):
        run.warnings.append(Warn.LATER_WAS_DELETED(step=lost_step, checkpoint=newest.path))
    logger.info("%s: chose %s, the newest complete one of %d", label, newest.path, len(saved))
    return newest


def _drop_copies(refs: list[CheckpointRef]) -> list[CheckpointRef]:
    return [ref for ref in refs if not find_original(ref, list_possible_originals(ref, refs))]


def _require_one(run: Run, candidates: list[CheckpointRef]) -> None:
    if len(candidates) > 1:
        paths = [ref.path for ref in candidates]
        raise UsageError(
            f"{run.folder.label} has several such checkpoints, which differ: "
            f"{format_names(paths)}.",
            suggest_tags(paths),
        )


def suggest_tags(paths: Iterable[str]) -> list[Suggestion]:
    """Suggest choosing each of the first few of these paths with --tag."""
    return [
        Suggestion(f"For {_describe_path(path)}:", ["--tag", path], without=["--best", "--mode"])
        for path in list(paths)[:_MAX_SUGGESTED]
    ]


def _describe_path(path: str) -> str:
    return "the final model" if path == FINAL_MODEL_PATH else path


def _find_first_finished(run: Run, candidates: list[CheckpointRef]) -> CheckpointRef:
    """Return the first candidate whose save has finished, or the very first if none has.

    A crash leaves an unfinished checkpoint behind, which is skipped with a warning. A damaged one
    is not skipped, so that reading it is still an error.
    """
    if len(candidates) > 1:  # with nothing to fall back on, there is no need to open it yet
        reasons: list[str] = []
        for ref in candidates:
            reason = explain_unfinished(ref)
            if reason is None:
                run.warnings += [
                    Warn.UNFINISHED(checkpoint=ref.path, problem=problem) for problem in reasons
                ]
                return ref
            reasons.append(reason)
    first = candidates[0]
    if first.missing_marker:
        run.warnings.append(
            Warn.MAY_BE_UNFINISHED(checkpoint=first.path, file=first.missing_marker)
        )
    return first


def explain_unfinished(ref: CheckpointRef) -> str | None:
    """Return why a checkpoint looks unfinished, or None if it looks finished."""
    problem = ref.problem()
    if isinstance(problem, TRANSIENT_ERRORS):  # its state is unknown, so don't skip it
        return None
    if not isinstance(problem, IncompleteError) and not ref.missing_marker:
        return None
    return str(problem) if problem else f"{ref.path} lacks {ref.missing_marker}."
