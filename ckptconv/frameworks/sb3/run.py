"""The output folders of Stable-Baselines3's callbacks and of the RL Zoo, as runs.

CheckpointCallback   PREFIX_1000_steps.zip ...   each prefix is a trial
EvalCallback         best_model.zip              and evaluations.npz, which has the metrics
the RL Zoo           ENV.zip, the final model    and all of the above
a loop of learn()    1000.zip, 2000.zip ...      under any one name with a number

Each callback may have been given a sub-folder of its own.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache, cached_property, partial
from itertools import pairwise

from ckptconv.frameworks import detect, discover
from ckptconv.frameworks.sb3 import evaluations, zoo
from ckptconv.frameworks.sb3.evaluations import Evaluations
from ckptconv.frameworks.sb3.members import read_save_time, read_sb3_members
from ckptconv.frameworks.sb3.pairing import CALLBACK_NAME, get_callback_statistics_name
from ckptconv.frameworks.sb3.reader import FORMAT
from ckptconv.frameworks.sb3.saved_model import SavedModel, get_stem
from ckptconv.readers.saved_tree import make_unique_name
from ckptconv.runs.run import CheckpointRef, Doubt, Lineage, Run, Trial
from ckptconv.runs.trainings import split_trainings
from ckptconv.storage.tree import File, Folder

_BEST = "best_model.zip"
_MAX_SUB_FOLDERS = 8
_NUMBER = re.compile("[0-9]+")
_SHARED_PICKLE = re.compile(r"(?!.*_[0-9]+_steps).*\.pkl", re.DOTALL)


class _Zip:
    """A zip that may hold a model. It is opened only where its name isn't enough."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.callback_name = CALLBACK_NAME.fullmatch(get_stem(file.name))

    @cached_property
    def model(self) -> SavedModel | None:
        """Its metadata, or None if it is unreadable or is some other archive."""
        with self.file.warn_if_unreadable(), self.file.peek():
            if members := read_sb3_members(self.file):
                return SavedModel.read(self.file, members)
        return None

    @property
    def is_unreadable(self) -> bool:
        return self.model is None and self.file.path in self.file.store.unreadable

    @property
    def start_time(self) -> float | None:
        """When the call of learn() that saved it began, which identifies that call."""
        return self.model.started_at if self.model else None

    @property
    def order(self) -> tuple[float, int]:
        return self.start_time or 0, self.find_step() or 0

    def find_step(self) -> int | None:
        if self.callback_name:
            return int(self.callback_name["step"])
        return self.model.timesteps if self.model else None

    def find_lineage(self) -> Lineage:
        if self.model is None:
            return Lineage()
        if self.start_time:
            return Lineage(time=self.start_time, first_step=self.model.first_step)
        with self.file.peek():
            return Lineage(time=read_save_time(self.file))


def find(folder: Folder) -> Run | None:
    """Return the run in `folder`, if a callback or the zoo has saved there."""
    log = _find_evaluations(folder)
    zips = _list_zips(folder)
    by_folder = [_list_zips(inner) for inner in _list_callback_folders(folder)]
    zips += _find_nested_zips(zips, by_folder, log)
    settings = zoo.find_settings_folder(folder) if zips else None
    was_evaluated = log and any(one.file.name == _BEST for one in zips)
    is_run = settings or was_evaluated or any(one.callback_name for one in zips)
    if not is_run and _are_saved_in_a_loop(zips):
        return Run(FORMAT, folder, [_make_trial("", zips, folder)])
    # Several are tried, as the newest may be unfinished.
    if not is_run or not any(one.model for one in zips[:3]):
        return None

    groups = _group_by_trial(zips, final_name=f"{settings.name}.zip" if settings else None)
    trials = [_make_trial(name, group, folder) for name, group in groups.items()]
    if len(trials) == 1:
        trials[0].id = ""
        trials[0].find_doubt = partial(_find_later_model, folder, zips)
        trials[0].find_lost_step = partial(_find_last_pickled_step, zips)
    run = Run(FORMAT, folder, trials)
    if log:
        _add_metrics(run, Evaluations(log))
    return run


def _find_last_pickled_step(zips: list[_Zip]) -> int | None:
    """Return the last step of the pickles that CheckpointCallback writes after each zip."""
    for one in zips:
        if one.callback_name:
            prefix = re.escape(one.callback_name["prefix"])
            name = re.compile(rf"{prefix}_(replay_buffer|vecnormalize)_([0-9]{{1,18}})_steps\.pkl")
            return max((int(match[2]) for match, _ in one.file.parent.matching(name)), default=None)
    return None


def _list_zips(folder: Folder) -> list[_Zip]:
    return [_Zip(file) for name, file in folder.files.items() if name.endswith(".zip")]


def _list_callback_folders(folder: Folder) -> list[Folder]:
    """Return the sub-folders, or none if there are so many that they must be separate runs."""
    inner = list(folder.folders.values())
    return inner if len(inner) <= _MAX_SUB_FOLDERS else []


def _find_evaluations(folder: Folder) -> File | None:
    if own := folder.files.get(evaluations.FILE_NAME):
        return own
    nested = (inner.files.get(evaluations.FILE_NAME) for inner in _list_callback_folders(folder))
    found = list(filter(None, nested))
    return found[0] if len(found) == 1 else None


def _find_nested_zips(
    top_level: list[_Zip], by_folder: list[list[_Zip]], log: File | None
) -> list[_Zip]:
    """Return those of the sub-folders' zips that are of the run above them."""
    from_callbacks = _find_in_one_folder(top_level, by_folder, lambda one: one.file.name == _BEST)
    from_callbacks += _find_in_one_folder(top_level, by_folder, lambda one: one.callback_name)
    if top_level and not _share_training(top_level, from_callbacks):
        from_callbacks = []
    named = [one for zips in by_folder for one in zips if not _is_from_callback(one)]
    start_times = _list_start_times(top_level + from_callbacks) if named else set()
    folders = {one.file.parent.path for one in from_callbacks}
    nested = from_callbacks + [
        one for one in named if one.start_time in start_times or one.file.parent.path in folders
    ]
    if top_level:
        return nested
    # If all of it is in one sub-folder, that one is the run.
    files = [one.file for one in nested] + ([log] if log else [])
    return nested if len({file.parent.path for file in files}) > 1 else []


def _find_in_one_folder(
    top_level: list[_Zip], by_folder: list[list[_Zip]], is_of_kind: Callable[[_Zip], object]
) -> list[_Zip]:
    """Return one callback's zips, if one sub-folder has them and no other place has any."""
    groups = [group for zips in by_folder if (group := list(filter(is_of_kind, zips)))]
    return groups[0] if len(groups) == 1 and not any(map(is_of_kind, top_level)) else []


def _find_later_model(folder: Folder, own: list[_Zip]) -> Doubt | None:
    """Return a doubt if a sub-folder has a model that was saved after all of the run's."""
    found = discover.find_weights(folder, claimed={one.file.path for one in own})
    others = [_Zip(file) for file in found if isinstance(file, File) and file.name.endswith(".zip")]
    if not others or not _list_start_times(own):
        return None
    last = max(one.order for one in own)
    later = sorted((one for one in others if one.order > last), key=lambda one: one.order)
    paths = [folder.relative(one.file) for one in reversed(later)]
    return Doubt(f"has {paths[0]}, which was saved after its checkpoints", paths) if paths else None


def _are_saved_in_a_loop(zips: list[_Zip]) -> bool:
    """Return whether these are named alike but for a number, and each continues another."""
    templates = {_NUMBER.sub("#", one.file.name) for one in zips}
    if len(zips) < 2 or len(templates) > 1 or not all(one.model and one.start_time for one in zips):
        return False
    oldest_first = sorted(zips, key=lambda one: one.order)
    return all(_is_continued_by(older, newer) for older, newer in pairwise(oldest_first))


def _is_continued_by(older: _Zip, newer: _Zip) -> bool:
    before, after = older.find_step() or 0, newer.find_step() or 0
    resumed_at = newer.find_lineage().first_step or 0
    return 0 < before < after and (older.start_time == newer.start_time or resumed_at >= before)


def _is_from_callback(one: _Zip) -> bool:
    return one.file.name == _BEST or bool(one.callback_name)


def _list_start_times(zips: list[_Zip]) -> set[float]:
    return {one.start_time for one in zips if one.start_time}


def _share_training(first: list[_Zip], second: list[_Zip]) -> bool:
    return bool(second) and bool(_list_start_times(first) & _list_start_times(second))


def _group_by_trial(zips: list[_Zip], final_name: str | None) -> dict[str, list[_Zip]]:
    """Group the zips by the callback's prefix. Any other joins the training that saved it."""
    groups: dict[str, list[_Zip]] = {}
    others = []
    for one in zips:
        if one.callback_name:
            groups.setdefault(one.callback_name["prefix"], []).append(one)
        elif one.model or one.is_unreadable:
            others.append(one)
    owners = {one.start_time: name for name in groups for one in groups[name] if others}
    for one in sorted(others, key=lambda one: one.file.name != _BEST):
        name = owners.get(one.start_time) if one.start_time else None
        has_role = one.file.name in (_BEST, final_name) or one.is_unreadable
        if name is None and has_role and len(groups) == 1:
            (name,) = groups
        if name is None:
            name = make_unique_name(get_stem(one.file.name), groups)
        groups.setdefault(name, []).append(one)
        owners[one.start_time] = name
    return groups


def _make_trial(name: str, zips: list[_Zip], folder: Folder) -> Trial:
    saved = [_make_checkpoint_ref(one, folder) for one in zips]
    _mark_pending_statistics([ref for ref in saved if not ref.is_alias])
    saved.sort(key=lambda ref: (ref.step is None, ref.step or 0, ref.name != _BEST))
    return Trial(name, folder, saved, has_lineage=True)


def _make_checkpoint_ref(one: _Zip, run_folder: Folder) -> CheckpointRef:
    return CheckpointRef(
        path=run_folder.relative(one.file),
        locations=[one.file],
        open=partial(detect.read, one.file),
        find_step=one.find_step,
        find_lineage=one.find_lineage,
        list_awaited_files=partial(_list_possible_statistics, one.file),
        is_final=not _is_from_callback(one),
        is_alias=not one.callback_name,
        may_be_rewritten=True,
    )


def _list_possible_statistics(file: File) -> list[File]:
    """List the pickles near a zip, except those that are named after another step."""
    folder = file.parent
    own = folder.files.get(get_callback_statistics_name(file.name) or "")
    nearby = [folder, *_list_callback_folders(folder), *folder.ancestors(1)]
    shared = [other for inner in nearby for _, other in inner.matching(_SHARED_PICKLE)]
    return [own, *shared] if own else shared


def _mark_pending_statistics(checkpoints: list[CheckpointRef]) -> None:
    """Mark the newest checkpoint as unfinished if it lacks statistics that the others have.

    The callback saves the statistics after the zip, if it saves them at all.
    """
    if not checkpoints:
        return
    names = {saved: str(get_callback_statistics_name(saved.name)) for saved in checkpoints}
    newest = max(checkpoints, key=lambda saved: saved.step or 0)
    folder = newest.all_files()[0].parent
    if names[newest] not in folder.files and any(name in folder.files for name in names.values()):
        newest.missing_marker = names[newest]


def _add_metrics(run: Run, log: Evaluations) -> None:
    """Attach the evaluations to the training that has the best model, or else to the last one.

    A training that reuses the folder writes over both files.
    """
    best = next((ref for ref in run.saved if ref.name == _BEST), None)
    trials = [trial for trial in run.trials if best is None or best in trial.saved]
    if len(trials) != 1:
        return
    (trial,) = trials
    if best and best.step is None and best.lineage.time:  # release 2 doesn't record it
        best.step = log.find_best_step()

    @cache
    def list_evaluated() -> set[CheckpointRef]:
        trainings = split_trainings(trial)
        owner = trainings.owners[best] if best else trainings.latest
        return set(owner.saved) if owner else set()

    def find_value(ref: CheckpointRef, metric: str) -> float | None:
        value = dict(log.curve(metric)).get(ref.step) if ref.step is not None else None
        return value if value is not None and ref in list_evaluated() else None

    trial.curve = log.curve
    trial.metric_names = lambda: list(log.curves)
    for ref in trial.saved:
        ref.value = partial(find_value, ref)
    run.find_modes = lambda: {evaluations.REWARD: "max"}
