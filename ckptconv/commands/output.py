"""From plans to a published output, the same way for every command that writes."""

from __future__ import annotations

import os
import posixpath
import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ckptconv.commands.reports import Checksums, Report, Selected
from ckptconv.commands.source import Source, settled, unless_changing
from ckptconv.core.model import Model
from ckptconv.core.plan import FilePlan
from ckptconv.engine import local
from ckptconv.engine.threads import pace_for
from ckptconv.errors import UsageError
from ckptconv.storage.destination import Rules
from ckptconv.storage.locate import PathLike, destination
from ckptconv.storage.tree import Store

Progress = Callable[[int, int], None]  # bytes done, and bytes in all


@dataclass(frozen=True)
class WrittenModel:
    path: str
    tensors: int
    parameters: int
    dtypes: list[str]


@dataclass(frozen=True)
class OutputReport(Report):
    """From `convert` and `extract_policy`."""

    source: str
    destination: str
    format: str  # the source's
    layout: str  # pt, safetensors, hf or policy
    dry_run: bool
    selected: Selected | None
    models: dict[str, WrittenModel]
    files: dict[str, int]  # each with its size in bytes
    checksums: Checksums
    notes: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class Writing:
    rules: Rules = field(default_factory=Rules)
    dry_run: bool = False
    ray: str | None = None
    progress: Progress | None = None


@dataclass
class Output:
    """Everything that will be written, before any of it is."""

    source: Source
    layout: str
    warnings: list[str]
    other_stores: list[Store] = field(default_factory=list)
    plans: list[FilePlan] = field(default_factory=list)
    models: dict[str, tuple[str, Model]] = field(default_factory=dict)  # with its sub-folder

    def add(self, name: str, model: Model, plans: Iterable[FilePlan], folder: str = "") -> None:
        self.models[name] = folder, model
        self.plans += [plan.inside(folder) if folder else plan for plan in plans]


def folder_names(names: Iterable[str]) -> dict[str, str]:
    """A model's name is text from a checkpoint. One model alone needs no sub-folder."""
    folders: dict[str, str] = {}
    taken: set[str] = set()
    for name in names:
        folder = stem = safe_name(name)
        while folder.lower() in taken:
            folder = f"{stem}-{len(taken) + len(folder) - len(stem)}"
        taken.add(folder.lower())
        folders[name] = folder
    return dict.fromkeys(folders, "") if len(folders) == 1 else folders


def safe_name(name: str) -> str:
    return re.sub(r"^[.-]|[^\w.=-]", "_", name)[:60] or "_"


def counting(total: int, progress: Progress | None) -> Callable[[int], None]:
    """Turns each thread's amounts into calls of `progress`, one at a time."""
    lock, done = threading.Lock(), 0

    def advance(amount: int) -> None:
        nonlocal done
        if progress:
            with lock:
                done += amount
                progress(done, total)

    advance(0)
    return advance


def publish(output: Output, dst: PathLike, writing: Writing) -> OutputReport:
    source, target = output.source, destination(dst)
    stores = [source.place.store, *output.other_stores]
    sizes = {plan.name: plan.size for plan in output.plans}
    read = [path for store in stores for path in store.pinned]
    if writing.rules.replaces_only and any(
        target.contains(path) and writing.rules.replaces_only.fullmatch(posixpath.basename(path))
        for path in read
    ):
        raise UsageError(f"{target.label} holds the input under the output's name. Choose another.")
    target.check_replaceable(list(sizes), writing.rules, [source.place.path, *read])
    target.check_room(sizes)
    checksums = Checksums([], [])
    if not writing.dry_run:
        pace, advance = pace_for(*stores), counting(sum(sizes.values()), writing.progress)
        with target.staged(list(sizes), writing.rules) as stage, unless_changing(*stores):
            if writing.ray:
                from ckptconv.engine import on_ray

                ledger = on_ray.write_all(output.plans, stage, pace, advance, writing.ray)
            else:
                ledger = local.write_all(output.plans, stage, pace, advance)
            checksums = settled(ledger, *stores)

    given, models = os.fspath(dst), output.models
    notes = [
        f"{name}: " * (len(models) > 1) + note
        for name, (_, m) in models.items()
        for note in m.notes
    ]
    warnings = [
        *output.warnings,
        *(warning for _, model in models.values() for warning in model.warnings),
    ]
    return OutputReport(
        source.given,
        given,
        source.checkpoint.format,
        output.layout,
        writing.dry_run,
        source.selected,
        {
            name: _written(model, posixpath.join(given, folder) if folder else given)
            for name, (folder, model) in models.items()
        },
        {name or posixpath.basename(given): size for name, size in sizes.items()},
        checksums,
        notes,
        list(dict.fromkeys(warnings)),
    )


def _written(model: Model, path: str) -> WrittenModel:
    dtypes = sorted({tensor.dtype.name for tensor in model.tensors.values()})
    return WrittenModel(
        path, len(model.tensors), sum(tensor.numel for tensor in model.distinct), dtypes
    )
