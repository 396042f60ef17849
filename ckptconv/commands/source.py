"""SRC, opened: the checkpoint that the user means, and the models wanted from it."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ckptconv import limits
from ckptconv.commands.reports import Checksums, Selected
from ckptconv.core.model import Checkpoint, Model, Provenance
from ckptconv.errors import DamagedError, UnsupportedError, UsageError, listing
from ckptconv.readers import detect
from ckptconv.runs import discover, trainers
from ckptconv.runs.choose import Choice, choose
from ckptconv.runs.run import Run, Saved
from ckptconv.storage.checksums import Ledger
from ckptconv.storage.locate import PathLike, locate
from ckptconv.storage.tree import File, Folder, Store


@dataclass(frozen=True)
class Source:
    given: str
    place: File | Folder
    checkpoint: Checkpoint
    run: Run | None = None
    selected: Selected | None = None

    @property
    def warnings(self) -> list[str]:
        return [*(self.run.warnings if self.run else ()), *self.checkpoint.warnings]

    def provenance(self, model: Model, base_model: str | None = None) -> Provenance:
        chosen = self.selected or Selected("", None, None, None, None)
        step = model.step if model.step is not None else chosen.training_iteration
        value = chosen.value if math.isfinite(chosen.value or 0) else None
        return Provenance(
            self.checkpoint.format,
            step,
            chosen.checkpoint or None,
            chosen.metric,
            value,
            base_model,
        )

    def shards_beside(self) -> list[str]:
        folder = self.place if isinstance(self.place, Folder) else self.place.parent
        return [tag.label for tag in trainers.tags_in(folder).values()]

    def load(self, wanted: str | None, flag: str = "--model") -> dict[str, Model]:
        """Every model, or the one that is wanted. Those without weights are kept."""
        checkpoint, label = self.checkpoint, self.place.label
        if wanted and wanted in checkpoint.never_saved:
            raise UnsupportedError(f"{label} has no {wanted}. {checkpoint.never_saved[wanted]}.")
        if wanted is not None and wanted not in checkpoint.models:
            raise UsageError(
                f"{label} has no {wanted}. For {flag} it has {listing(checkpoint.models, 20)}."
            )
        with unless_changing(self.place.store):
            models = {
                name: load() for name, load in checkpoint.models.items() if wanted in (None, name)
            }
        stored = sum(stamp.size for stamp in self.place.store.pinned.values())
        for model in models.values():
            limits.check_expansion(
                model.label, sum(t.nbytes for t in model.tensors.values()), stored
            )
        return models

    def with_weights(
        self, wanted: str | None, flag: str = "--model"
    ) -> tuple[dict[str, Model], list[str]]:
        """And the warnings so far."""
        models = self.load(wanted, flag)
        empty = [name for name, model in models.items() if not model.tensors and not model.absent]
        if len(empty) == len(models):
            raise UnsupportedError(
                f"{self.place.label} holds no weights for {listing(empty)}. Choose another"
                " checkpoint."
            )
        warnings = [*self.warnings, *(f"{name} has no weights, and is skipped." for name in empty)]
        if wanted is None:
            warnings += [f"{why}." for why in self.checkpoint.never_saved.values()]
        return {name: model for name, model in models.items() if name not in empty}, warnings


def find(path: PathLike) -> tuple[File | Folder, Run | None]:
    place = discover.place_meant_by(locate(path))
    return place, discover.find_run(place)


def open_source(path: PathLike, choice: Choice) -> Source:
    return opened(os.fspath(path), *find(path), choice)


def opened(given: str, place: File | Folder, run: Run | None, choice: Choice) -> Source:
    if run:
        return from_run(given, run, choose(run, choice), choice.best)
    if choice.flags and choice != Choice(tag=place.name):
        raise UsageError(
            f"{place.label} is one checkpoint, and {choice.flags[0]} chooses from a run. Pass the"
            " run's folder."
        )
    with unless_changing(place.store):
        return Source(given, place, detect.read(place))


def from_run(given: str, run: Run, saved: Saved, metric: str | None) -> Source:
    trial = next(trial for trial in run.trials if saved in trial.saved)
    value = saved.value(metric) if metric else None
    selected = Selected(saved.path, saved.step, trial.id or None, metric, value)
    # Other checkpoints were read in choosing. They may be pruned now without harm to this one.
    store, own = run.folder.store, tuple(f"{folder.path}/" for folder in saved.folders)
    store.pinned = {path: stamp for path, stamp in store.pinned.items() if path.startswith(own)}
    with unless_changing(store):
        return Source(given, run.folder, saved.checkpoint, run, selected)


@contextmanager
def unless_changing(*stores: Store) -> Iterator[None]:
    """A file that a trainer is still writing looks damaged, but trying again may help."""
    try:
        yield
    except DamagedError:
        for store in stores:
            store.check_unchanged()
        raise


def settled(ledger: Ledger, *stores: Store) -> Checksums:
    """The last step of any read: finish the checksums, and see that no input has changed."""
    ledger.finish()
    for store in stores:
        store.check_unchanged()
    return Checksums(sorted(ledger.verified), sorted(ledger.unchecked - ledger.verified))
