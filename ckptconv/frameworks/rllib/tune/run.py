"""A Ray Tune experiment, or one trial of it, as a run.

The 3 in checkpoint_000003 means the fourth save, not iteration 3. So a checkpoint's iteration and
metrics are looked up: in the experiment's records if they list it, or else in the trial's files.
"""

from __future__ import annotations

import re
from functools import partial
from typing import Any

from ckptconv.errors import CkptconvError
from ckptconv.formats.document import Document
from ckptconv.formats.records import get_fields, get_nested
from ckptconv.formats.text import read_log
from ckptconv.frameworks import detect
from ckptconv.frameworks.rllib.files import NEW_ALGORITHM_STATE, OLD_ALGORITHM_STATE
from ckptconv.frameworks.rllib.leftovers import read_root_record
from ckptconv.frameworks.rllib.old_api.reader import SINGLE_FILE
from ckptconv.frameworks.rllib.tune import records as tune_records
from ckptconv.frameworks.rllib.tune.logs import ITERATION, Logs, ResultRow, get_metric
from ckptconv.frameworks.rllib.tune.records import TrialRecord
from ckptconv.frameworks.rllib.weights import read_iteration
from ckptconv.runs.run import CheckpointRef, Lineage, Run, Trial, as_metric
from ckptconv.storage.tree import File, Folder
from ckptconv.warning_kinds import Warn, WarningText

_CHECKPOINT = re.compile(r"checkpoint_[0-9]{1,18}")
_TUNE_METADATA = re.compile(r".*\.tune_metadata")
# A trial's folder is named like PPO_Pendulum-v1_dc709_00001_1_lr=0.0030_DATE. There the id is
# dc709_00001, and the number that starts the trial's experiment tag is 1.
_TRIAL_NAME = re.compile(r"_(?P<id>[0-9a-f]{5}_[0-9]{5}|[0-9a-f]{8})_(?P<number>[0-9]+)_")
# What Ray writes to error.txt when the checkpoint that a trial should restore has been deleted.
_DELETED_CHECKPOINT = "Could not recover from checkpoint as it does not exist"
_MAX_FAILURE_LENGTH = 200  # characters
_ITERATION_LIMIT = 1e18


def find(folder: Folder) -> Run | None:
    """Return the run in `folder`, if that is an experiment's folder or a trial's."""
    if _is_trial(folder):
        return _read_run(folder, experiment=folder.parent, trial_folders={"": folder})
    trial_folders = {
        f"{name}/": subfolder for name, subfolder in folder.folders.items() if _is_trial(subfolder)
    }
    if not trial_folders and not any(folder.matching(tune_records.STATE_FILE)):
        return None
    return _read_run(folder, experiment=folder, trial_folders=trial_folders)


def _is_trial(folder: Folder) -> bool:
    """Return whether a folder has Tune's checkpoints, or has Tune's logs and no other weights."""
    if any(_CHECKPOINT.fullmatch(name) for name in folder.folders):
        return True
    has_logs = bool(folder.first("result.json", "progress.csv", "params.pkl"))
    return has_logs and not detect.find_loose_checkpoints(folder)


def _read_run(folder: Folder, experiment: Folder, trial_folders: dict[str, Folder]) -> Run:
    """Read a run. `trial_folders` is keyed by each trial's path prefix relative to `folder`."""
    warnings: list[WarningText] = []
    records, metric = tune_records.read_records(experiment, warnings)
    trials = []
    by_number = {}
    for prefix, trial_folder in trial_folders.items():
        record = records.get(trial_folder.name) or TrialRecord("", {}, warnings)
        reader = _TrialReader(trial_folder, record, warnings)
        trial = reader.read(prefix)
        trials.append(trial)
        by_number[reader.number()] = trial
    _add_exploits(experiment, by_number)
    return Run(
        kind="tune",
        folder=folder,
        trials=trials,
        trains_policies=True,
        find_modes=partial(tune_records.read_modes, experiment, metric),
        warnings=warnings,
    )


def _add_exploits(experiment: Folder, by_number: dict[str, Trial]) -> None:
    """Record on each trial when population-based training (PBT) gave it another trial's state."""
    for exploit in tune_records.read_exploits(experiment):
        if exploit.clone not in by_number:
            continue
        donor = by_number.get(exploit.donor)
        donor_name = donor.id if donor else exploit.donor
        by_number[exploit.clone].exploits.append((exploit.iteration, donor_name))


class _TrialReader:
    """A reader of one trial's folder and of the experiment's record of it, which may be empty."""

    def __init__(self, folder: Folder, record: TrialRecord, warnings: list[WarningText]) -> None:
        self.folder = folder
        self.record = record
        self.warnings = warnings
        self.logs = Logs(folder, warnings)
        self.saved: list[CheckpointRef] = []

    def read(self, prefix: str) -> Trial:
        """Describe the trial. The paths of its checkpoints start with `prefix`."""
        for name, checkpoint in self.folder.folders.items():
            if _CHECKPOINT.fullmatch(name) or self._is_named_save(checkpoint):
                ref = CheckpointRef(
                    path=prefix + name,
                    locations=[checkpoint],
                    open=partial(detect.read_run_checkpoint, checkpoint),
                    find_step=partial(self._find_iteration, checkpoint),
                    find_lineage=partial(_read_lineage, checkpoint),
                )
                ref.is_alias = not _CHECKPOINT.fullmatch(name)
                ref.value = partial(self._find_metric_value, ref)
                self.saved.append(ref)
        failure = self._read_failure()
        status = self.record.text("status")
        if status is None and failure:
            status = "ERROR"
        return Trial(
            id=self.record.text("trial_id") or self._parse_folder_name("id") or self.folder.name,
            folder=self.folder,
            saved=self.saved,
            curve=self.logs.curve,
            metric_names=self.logs.metric_names,
            status=status,
            failure=failure,
            has_lineage=self._may_be_shared(),
        )

    @property
    def _is_saved_by_hand(self) -> bool:
        """Whether `algo.save` wrote the checkpoints. Tune would have left logs too."""
        return self.folder.first("result.json", "progress.csv") is None

    def _is_named_save(self, folder: Folder) -> bool:
        """Return whether this is a save such as checkpoint_best, beside the numbered ones."""
        return self._is_saved_by_hand and _find_algorithm_state(folder) is not None

    def _may_be_shared(self) -> bool:
        """Return whether the folders' order may not be that of one training.

        Before Ray 2.7, `algo.save` numbered them by iteration, whichever training wrote them.
        """
        if not self._is_saved_by_hand or not self.saved:
            return False
        has_named_save = any(ref.is_alias for ref in self.saved)
        return has_named_save or _find_tune_metadata(self.saved[0].folders[0]) is not None

    def number(self) -> str:
        """Return the trial's number in pbt_global.txt, or "" if it is unknown."""
        tag = self.record.text("experiment_tag") or self._parse_folder_name("number") or ""
        return tune_records.parse_tag_number(tag)

    def _parse_folder_name(self, part: str) -> str | None:
        """Return the "id" or the "number" in the folder's name, if Tune named the folder."""
        match = _TRIAL_NAME.search(self.folder.name)
        return match[part] if match else None

    def _read_failure(self) -> str | None:
        """Return a one-line reason for the trial's failure, if it left an error.txt."""
        file = self.folder.files.get("error.txt")
        try:
            traceback = read_log(file) if file else ""
        except CkptconvError:
            return None
        if _DELETED_CHECKPOINT in traceback:
            return (
                "PBT had it restore another trial's checkpoint, which num_to_keep had already "
                "deleted. Raise num_to_keep, or pass synch=True"
            )
        _, _, last_line = traceback.strip().rpartition("\n")
        return last_line[:_MAX_FAILURE_LENGTH] or None

    def _find_iteration(self, checkpoint: Folder) -> int | None:
        """Find the iteration at which a checkpoint was saved, trying the cheapest sources first."""
        for name in checkpoint.files:
            if match := SINGLE_FILE.fullmatch(name):  # old RLlib's file checkpoint-ITERATION
                return int(match[1])

        recorded = self.record.value(checkpoint.name, ITERATION)
        if recorded is not None:
            return int(recorded) if abs(recorded) < _ITERATION_LIMIT else None

        for file in (_find_tune_metadata(checkpoint), _find_algorithm_state(checkpoint)):
            if (iteration := read_iteration(file)) is not None:
                return iteration

        for row in self.logs.rows():
            if row.get("checkpoint_dir_name") == checkpoint.name:
                return int(row[ITERATION])
        _report_damage(checkpoint)
        return None

    def _find_metric_value(self, ref: CheckpointRef, metric: str) -> float | None:
        """Find a metric's value at a checkpoint, and warn if the logs are ambiguous."""
        if self.record.has_checkpoint(ref.name):
            return self.record.value(ref.name, metric)
        values = self._list_logged_values(ref, metric)
        if not values:
            return None
        if len(values) > 1:
            values = _list_metric_values(self._find_candidate_rows(ref), metric) or values
        distinct = {repr(value) for value in values}  # as text, so that NaN equals NaN
        if len(distinct) > 1:
            ref.ambiguous_values[metric] = values
            self.warnings.append(
                Warn.SEVERAL_VALUES(
                    checkpoint=ref.folders[0].label,
                    count=len(values),
                    step=ref.step,
                    metric=metric,
                )
            )
        return values[-1]

    def _list_logged_values(self, ref: CheckpointRef, metric: str) -> list[float]:
        """Return every value of `metric` that was logged at a checkpoint's iteration."""
        values = [value for step, value in self.logs.curve(metric) if step == ref.step]
        if values or not self.logs.has_column(metric):
            return values
        # That curve was from progress.csv, which may end sooner than result.json does.
        return [value for step, value in self.logs.read_json_curve(metric) if step == ref.step]

    def _find_candidate_rows(self, ref: CheckpointRef) -> list[ResultRow]:
        """Return the rows of result.json that a checkpoint can belong to.

        An exploit sets the iteration back (1 2 3 4 3 4 5), so one iteration can have several rows.
        The order of the saves rules some out, and the checkpoint's config decides among the rest.
        """
        position = self.saved.index(ref)
        rows = _select_rows_between(
            list(self.logs.rows()), earlier=self.saved[:position], later=self.saved[position + 1 :]
        )
        rows = [row for row in rows if row[ITERATION] == ref.step]
        config = _read_saved_config(ref.folders[0])
        best_count = max((_count_shared_settings(row, config) for row in rows), default=0)
        return [row for row in rows if _count_shared_settings(row, config) == best_count]


def _select_rows_between(
    rows: list[ResultRow], earlier: list[CheckpointRef], later: list[CheckpointRef]
) -> list[ResultRow]:
    """Return the rows from that of the last `earlier` save to that of the first `later` one.

    Saves are in the order of their rows. Each earlier save is given the first row that it can
    have, and each later save the last, so that no possible row is lost.
    """
    first = 0
    last = len(rows) - 1
    for ref in earlier:
        for index in range(first, last + 1):
            if rows[index][ITERATION] == ref.step:
                first = index
                break
    for ref in reversed(later):
        for index in reversed(range(first, last + 1)):
            if rows[index][ITERATION] == ref.step:
                last = index
                break
    return rows[first : last + 1]


def _list_metric_values(rows: list[ResultRow], metric: str) -> list[float]:
    values = [as_metric(get_metric(row, metric)) for row in rows]
    return [value for value in values if value is not None]


def _find_algorithm_state(checkpoint: Folder) -> File | None:
    """Return the file in which an RLlib checkpoint keeps its iteration and its config."""
    return checkpoint.first(*NEW_ALGORITHM_STATE, *OLD_ALGORITHM_STATE)


def _find_tune_metadata(checkpoint: Folder) -> File | None:
    """Return the file in which Ray kept a save's iteration, up to release 2.6."""
    return next((file for _, file in checkpoint.matching(_TUNE_METADATA)), None)


def _report_damage(checkpoint: Folder) -> None:
    """Record the error, if it is damage that hides a checkpoint's iteration."""
    for file in filter(None, (_find_tune_metadata(checkpoint), _find_algorithm_state(checkpoint))):
        with file.warn_if_unreadable(), file.peek():
            Document(file)


def _read_lineage(checkpoint: Folder) -> Lineage:
    """Read Ray's version, the training's id, which a restore keeps, and its last result's time."""
    with checkpoint.store.peek():
        settings: dict[str, object] = {"ray": read_root_record(checkpoint).get("ray_version")}
        time = None
        if file := _find_tune_metadata(checkpoint):
            with file.warn_if_unreadable():
                document = Document(file)
                settings["ray"] = document.plain(get_nested(document.root, "ray_version"))
                settings["id"] = document.plain(get_nested(document.root, "experiment_id"))
                time = document.number(get_nested(document.root, "last_result", "timestamp"))
    return Lineage({name: value for name, value in settings.items() if value}, time=time)


def _read_saved_config(checkpoint: Folder) -> dict[str, Any]:
    """Return the top-level settings that a checkpoint was saved with, or {} if unreadable."""
    file = _find_algorithm_state(checkpoint)
    if not file:
        return {}
    try:
        state = Document(file)
    except CkptconvError:
        return {}
    config: dict[str, Any] = state.plain(get_fields(get_nested(state.root, "config")), 1)
    return config


def _count_shared_settings(row: ResultRow, config: dict[str, Any]) -> int:
    """Count the float settings, such as the learning rate, that a row shares with `config`."""
    logged = get_fields(row.get("config"))
    return sum(type(value) is float and config.get(name) == value for name, value in logged.items())
