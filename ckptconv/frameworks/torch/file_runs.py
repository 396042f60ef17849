"""Helpers for a run that saves one torch file at a time, and logs to TensorBoard."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice, pairwise

from ckptconv.formats.probe import Probe
from ckptconv.frameworks import detect
from ckptconv.frameworks.isaac_lab.params import read_planned_iterations
from ckptconv.frameworks.later_saves import find_later_save
from ckptconv.runs.event_log import EventLog
from ckptconv.runs.run import CheckpointRef, Doubt, Trial
from ckptconv.storage.tree import File, Folder

_MAX_TRIED = 3  # since the newest file may be unfinished
_SCORE_PRECISION = 1e-6

_Job = dict[int, float]  # a metric by step, as one job logged it


def has_own_file(files: Iterable[File], find_by_content: Callable[[Probe], object]) -> bool:
    """Return whether a framework's reader knows one of the first few of these files."""
    for file in islice(files, _MAX_TRIED):
        with file.warn_if_unreadable(), file.peek():
            if find_by_content(Probe(file)):
                return True
    return False


def make_file_ref(top: Folder, file: File, step: int | None, log: EventLog) -> CheckpointRef:
    """Make a reference to a file, whose metrics are those that were logged at its step."""
    ref = CheckpointRef(top.relative(file), [file], partial(detect.read, file), lambda: step)
    ref.value = lambda metric: log.find_value(metric, ref.step)
    ref.may_be_rewritten = True
    return ref


def make_logged_trial(
    folder: Folder,
    saved: list[CheckpointRef],
    log: EventLog,
    metrics: Iterable[str],
    has_scores: bool = False,
) -> Trial:
    """Make a trial of checkpoints, oldest first.

    One of `metrics` is logged all through a job. `has_scores` says that each save records it too.
    """
    trial = Trial("", folder, saved, log.read_curve, lambda: log.names)
    trial.find_doubt = lambda: find_later_save(folder, trial.saved, folder) if saved else None
    trial.find_lost_step = partial(_find_lost_step, saved, log, metrics)
    metric = next(filter(log.read_jobs, metrics), None) if log.has_several_jobs else None
    jobs = list(map(dict, log.read_jobs(metric))) if metric else []
    while metric and len(jobs) > 1:
        if own := _list_possible_saves(saved, metric, jobs.pop()):
            _settle_last_save(trial, own[-1], jobs, has_scores)
            break
    return trial


def _find_lost_step(
    saved: list[CheckpointRef], log: EventLog, metrics: Iterable[str]
) -> int | None:
    """Return the log's last step, if another save was due by then, on schedule or at the end."""
    scheduled = [ref for ref in saved if not ref.is_alias]
    steps = sorted({ref.step for ref in scheduled if ref.step is not None})
    last = log.read_last_step(metrics)
    if last is None or not steps:
        return None
    intervals = [later - earlier for earlier, later in pairwise([0, *steps])]
    next_save = steps[-1] + max(intervals)
    planned_end = read_planned_iterations(scheduled[-1].all_files()[0]) or next_save
    return last if last + 1 >= min(next_save, planned_end) else None  # some count from 0


def _settle_last_save(
    trial: Trial, ref: CheckpointRef, earlier: list[_Job], has_scores: bool
) -> None:
    """Mark the last job's last save as the latest, unless an earlier job may have made it."""
    if not has_scores and any(ref.step in job for job in earlier):
        why = f"was used by several jobs, and more than one of them reached {ref.name}"
        trial.find_doubt = lambda: Doubt(why)
    elif ref is not trial.saved[-1]:
        ref.is_latest = max(map(max, earlier)) + 1 >= (trial.saved[-1].step or 0)


def _list_possible_saves(saved: list[CheckpointRef], metric: str, job: _Job) -> list[CheckpointRef]:
    """List the checkpoints within a job's steps, but for those that record another score."""
    steps = range(min(job), max(job) + 2)  # its last save may be numbered one past its last log

    def agrees(ref: CheckpointRef) -> bool:
        own, logged = ref.value(metric), job.get(ref.step or 0)
        return own is None or logged is None or is_same_score(own, logged)

    return [ref for ref in saved if ref.step is not None and ref.step in steps and agrees(ref)]


def is_same_score(first: float, second: float) -> bool:
    """Return whether two scores agree as far as float32 can tell. NaN agrees with any."""
    return not abs(first - second) > _SCORE_PRECISION * abs(first)
