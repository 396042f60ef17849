"""Opening SRC: finding the checkpoint that the user means, and loading its models."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ckptconv import limits
from ckptconv.core.model import Base, Checkpoint, Model, Provenance
from ckptconv.errors import IncompleteError, Suggestion, UnsupportedError, UsageError, format_names
from ckptconv.frameworks import detect, discover, other_files
from ckptconv.frameworks.archives import open_if_archive
from ckptconv.pipeline import questions, watch_record
from ckptconv.runs.averaging import select_averaged
from ckptconv.runs.run import FINAL_MODEL_PATH, CheckpointRef, Run
from ckptconv.runs.select import Selection, SelectOptions, select_checkpoint
from ckptconv.storage.locate import PathLike, redact_path
from ckptconv.storage.session import ReadSession
from ckptconv.storage.tree import File, Folder
from ckptconv.warning_kinds import Warn, WarningText

MAX_NAMES_OFFERED = 20  # in a message that asks the user to choose one


@dataclass(frozen=True)
class Selected:
    """The checkpoint that was selected from a run, and the metric that selected it."""

    checkpoint: str  # relative to the run
    training_iteration: int | None
    trial: str | None
    metric: str | None
    value: float | None


@dataclass(frozen=True)
class Located:
    """The file, folder or run that SRC names, before any checkpoint is selected or opened."""

    given: str  # as the user typed it
    location: File | Folder
    run: Run | None  # None if the location is a single checkpoint
    session: ReadSession


# Models that have weights, by name, and the warnings that are not about a particular model.
Loaded = tuple[dict[str, Model], list[WarningText]]


@dataclass(frozen=True)
class Input(Located):
    """One open checkpoint. Its models are read on request, and their tensors stay on disk.

    If it was picked from a run, its `location` is the run's folder.
    """

    checkpoint: Checkpoint
    selected: Selected | None = None
    folders: Sequence[Folder] = ()  # every file in these is either read or reported as left out
    beside: Folder | None = None  # the entry of `folders` with files shared by all checkpoints
    ref: CheckpointRef | None = None  # the checkpoint's entry in `run`
    earlier: Sequence[Input] = ()  # with --average: the other checkpoints, oldest first
    loaded: dict[str, Model] = field(default_factory=dict)  # the models that have been read

    @property
    def label(self) -> str:
        return self.location.label

    @property
    def top_folder(self) -> Folder:
        """The folder that SRC names or, if it names a file, the one that holds it."""
        return self.location if isinstance(self.location, Folder) else self.location.parent

    @property
    def warnings(self) -> list[WarningText]:
        run_warnings = self.run.warnings if self.run else []
        return [*run_warnings, *self.session.warnings]

    @property
    def unsaved_model_warnings(self) -> list[WarningText]:
        return [Warn.NEVER_SAVED(why=why) for why in self.checkpoint.never_saved.values()]

    @property
    def averaged(self) -> list[str]:
        """The paths in the run of the checkpoints that are averaged, if several are."""
        sources = [*self.earlier, self] if self.earlier else []
        return [source.ref.path for source in sources if source.ref]

    def provenance(self, model: Model, base_model: str | None = None) -> Provenance:
        """Return the provenance to record in an output made from `model`."""
        selected = self.selected
        if selected is None:
            return Provenance(self.checkpoint.format, model.step, base_model=base_model)
        is_finite = selected.value is not None and math.isfinite(selected.value)
        return Provenance(
            format=self.checkpoint.format,
            step=selected.training_iteration if model.step is None else model.step,
            checkpoint=selected.checkpoint or None,
            metric=selected.metric,
            value=selected.value if is_finite else None,
            base_model=base_model,
            averaged=self.averaged or None,
        )

    def list_sibling_shards(self) -> list[str]:
        """List the sharded checkpoints in this folder, to suggest when a file lacks weights."""
        return [tag.label for tag in discover.find_shards(self.top_folder)]

    def find_extra_weight_files(self, model: Model) -> list[File]:
        """Return the unread files beside a model that may hold a part of it."""
        own = [folder for folder in self.folders if folder is not self.beside]
        return [
            file for folder in own for file in other_files.find_extra_weight_files(folder, model)
        ]

    def make_lost_models_error(self, flag: str) -> IncompleteError:
        lost = format_names(self.checkpoint.missing_models, MAX_NAMES_OFFERED)
        first = next(iter(self.checkpoint.model_loaders))
        return IncompleteError(
            f"{self.label} lists policies that are not on disk ({lost}). Copy the whole "
            "checkpoint, or wait until it is saved.",
            [Suggestion("To take only one that is there:", [flag, first])],
        )

    def require_model(self, name: str, flag: str = "--model") -> None:
        """Raise, with the reason, unless the checkpoint has this model."""
        if name in self.checkpoint.never_saved:
            why = self.checkpoint.never_saved[name]
            raise UnsupportedError(f"{self.label} has no {name}. {why}.")
        if name in self.checkpoint.missing_models:
            raise self.make_lost_models_error(flag)
        if name not in self.checkpoint.model_loaders:
            names = format_names(self.checkpoint.model_loaders, MAX_NAMES_OFFERED)
            raise UsageError(f"{self.label} has no {name}. For {flag} it has {names}.")

    def load(
        self, wanted: str | None, flag: str = "--model", base: Base | None = None
    ) -> dict[str, Model]:
        """Load the `wanted` model, or else all of them, including those without weights."""
        names = list(self.checkpoint.model_loaders)
        if wanted is not None:
            self.require_model(wanted, flag)
            names = [wanted]
        models = {name: self.checkpoint.load(name, base) for name in names}
        self.loaded.update(models)

        opened_versions = self.location.store.opened_versions.values()
        bytes_on_disk = sum(file_version.size for file_version in opened_versions)
        for model in models.values():
            tensor_bytes = sum(tensor.nbytes for tensor in model.tensors.values())
            limits.check_expansion(model.label, tensor_bytes, bytes_on_disk)
        return models

    def load_with_weights(
        self, wanted: str | None, flag: str = "--model", base: Base | None = None
    ) -> Loaded:
        """Load as `load` does, but skip any model without weights, with a warning."""
        if wanted is None:
            self._require_one_meaning(flag)
        models = self.load(wanted, flag, base)
        nonempty = {name: model for name, model in models.items() if model.tensors or model.absent}
        empty = [name for name in models if name not in nonempty]
        if not nonempty:
            raise UnsupportedError(
                f"{self.label} holds no weights for {format_names(empty)}. Choose another "
                "checkpoint."
            )
        warnings = self.warnings + [Warn.NO_WEIGHTS(model=name) for name in empty]
        if wanted is None:
            warnings += self.unsaved_model_warnings
        return nonempty, warnings

    def load_policies(self, wanted: str | None, flag: str) -> Loaded:
        """Load as `load_with_weights` does, but by default no critic or scaler beside a policy."""
        if wanted is not None or not self.checkpoint.policies:
            return self.load_with_weights(wanted, flag)
        models = {name: self.load(name)[name] for name in self.checkpoint.policies}
        return models, self.warnings

    def _require_one_meaning(self, flag: str) -> None:
        if self.checkpoint.missing_models:
            raise self.make_lost_models_error(flag)
        questions.require_one_meaning(self.checkpoint, self.location)
        if self.run is None and isinstance(self.location, Folder):
            questions.require_no_run_beside(self.location)


def open_input(
    path: PathLike, select_options: SelectOptions, session: ReadSession, model: str | None = None
) -> Input:
    return open_located(locate_input(path, session, model), select_options)


def locate_input(path: PathLike, session: ReadSession, model: str | None = None) -> Located:
    return classify_location(session.locate(path), path, session, model)


def classify_location(
    location: File | Folder, path: PathLike, session: ReadSession, model: str | None = None
) -> Located:
    """Resolve a location to a run or a single checkpoint.

    A folder in which --model names a file is a collection of models, not a run.
    """
    location = discover.resolve_target(open_if_archive(location, session))
    if isinstance(location, Folder) and watch_record.FILE_NAME in location.files:
        watch_record.hide_best(location)
    is_collection = isinstance(location, Folder) and model in location.files
    run = None if is_collection else discover.find_run(location)
    return Located(redact_path(path), location, run, session)


def open_located(located: Located, options: SelectOptions) -> Input:
    """Open a single checkpoint, or the one that `options` picks from a run or a folder."""
    location = located.location
    if inner := _find_tagged_path(located, options):
        is_final_model = str(options.tag).endswith(f"/{FINAL_MODEL_PATH}")
        inner_tag = FINAL_MODEL_PATH if is_final_model else None
        return _open_inner(located, inner, replace(options, tag=inner_tag))
    if located.run and options.average:
        return open_selections(located, select_averaged(located.run, options), options.best)
    if located.run:
        return open_selections(located, [select_checkpoint(located.run, options)], options.best)
    if isinstance(location, Folder) and (run_folder := questions.find_only_run(location)):
        return _open_inner(located, run_folder, options)
    if options.flags and options not in map(SelectOptions, (location.name, FINAL_MODEL_PATH)):
        raise questions.make_not_a_run_error(location, options.flags[0])
    if isinstance(location, File):
        return Input(**vars(located), checkpoint=detect.read(location))
    try:
        checkpoint = detect.read(location)
    except UnsupportedError as error:
        raise questions.make_no_checkpoint_error(location, error) from None
    if options.tag is None:
        questions.require_no_checkpoints_inside(checkpoint, location)
    return Input(**vars(located), checkpoint=checkpoint, folders=[location])


def _find_tagged_path(located: Located, options: SelectOptions) -> File | Folder | None:
    """Return the file or folder at the path that --tag gives, unless it is a run's checkpoint."""
    top, tag = located.location, options.tag
    if tag is None or isinstance(top, File):
        return None
    trials = located.run.trials if located.run else []
    if any(SelectOptions(tag).admits(ref) for trial in trials for ref in trial.saved):
        return None
    return top.find_file(tag) or top.find_subfolder(*tag.removesuffix("/.").rstrip("/").split("/"))


def _open_inner(located: Located, inner: File | Folder, options: SelectOptions) -> Input:
    """Open a path inside SRC. The options apply to it, if it is a run."""
    assert isinstance(located.location, Folder)
    prefix = located.location.relative(inner)
    try:
        source = open_located(classify_location(inner, located.given, located.session), options)
    except UsageError as error:
        raise questions.prefix_tags(error, prefix) from None
    selected = source.selected or Selected(FINAL_MODEL_PATH, None, None, None, None)
    path = posixpath.normpath(posixpath.join(prefix, selected.checkpoint))
    return replace(source, selected=replace(selected, checkpoint=path))


def open_selections(located: Located, selections: Sequence[Selection], metric: str | None) -> Input:
    """Open some checkpoints of a run, and return the last with the others as its `earlier`.

    `metric` is the one that they were chosen by, if any.
    """
    assert located.run is not None
    selected = [_describe_selection(selection, metric) for selection in selections]
    # So that it is no error if the trainer prunes a save that was only read during selection.
    locations = [location for selection in selections for location in selection.ref.locations]
    located.run.folder.store.release_outside(locations)
    *earlier, last = map(partial(_make_input, located), selections, selected)
    if not earlier:
        return last
    return replace(last, earlier=earlier, selected=replace(selected[-1], value=None))


def _describe_selection(selection: Selection, metric: str | None) -> Selected:
    ref = selection.ref
    value = ref.value(metric) if metric else None
    return Selected(ref.path, ref.step, selection.trial.id or None, metric, value)


def _make_input(located: Located, selection: Selection, selected: Selected) -> Input:
    run, trial, ref = located.run, selection.trial, selection.ref
    assert run is not None
    folders = [*ref.folders, trial.beside] if trial.beside else ref.folders
    given, session = located.given, located.session
    source = Input(given, run.folder, run, session, ref.checkpoint)
    return replace(source, selected=selected, folders=folders, beside=trial.beside, ref=ref)


def find_onnx_file(path: PathLike, session: ReadSession) -> File | None:
    """Return the file if a path names an ONNX graph, which can be run but is no checkpoint."""
    location = session.locate(path) if redact_path(path).lower().endswith(".onnx") else None
    return location if isinstance(location, File) else None
