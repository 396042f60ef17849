"""Finds the checkpoint of a run at which NaN or infinity first appears."""

from __future__ import annotations

from collections.abc import Mapping

from ckptconv.commands.inspect.weight_check import Divergence, list_non_finite
from ckptconv.core.model import Model
from ckptconv.core.tensor import Tensor
from ckptconv.engine.statistics import Statistics, compute_statistics
from ckptconv.errors import CkptconvError
from ckptconv.pipeline.opening import Input
from ckptconv.runs.run import CheckpointRef
from ckptconv.runs.select import list_trainings


def find_divergence(
    source: Input, models: Mapping[str, Model], statistics: Mapping[Tensor, Statistics]
) -> Divergence | None:
    """Search the checkpoints before one that is not finite.

    It bisects, since weights don't recover from NaN. Checkpoints that cannot be read are skipped.
    """
    names = _list_names(models, statistics)
    saved = _list_saves_until_chosen(source) if names else []
    if not saved:
        return None
    *unknown, first = saved
    last_finite = None
    while unknown:
        middle = len(unknown) // 2
        found = _read_names(unknown[middle], source, list(models))
        if found is None:
            del unknown[middle]
        elif found:
            first, names, unknown = unknown[middle], found, unknown[:middle]
        else:
            last_finite, unknown = unknown[middle].path, unknown[middle + 1 :]
    return Divergence(first.path, first.step, names, last_finite)


def _list_saves_until_chosen(source: Input) -> list[CheckpointRef]:
    for training in list_trainings(source.run.trials if source.run else []):
        for count, ref in enumerate(training.saved, start=1):
            if ref is source.ref:
                return training.saved[:count]
    return []


def _read_names(ref: CheckpointRef, source: Input, wanted: list[str]) -> list[str] | None:
    """List a checkpoint's tensors that are not finite, or return None if it cannot be read."""
    try:
        checkpoint = ref.open()
        present = [name for name in wanted if name in checkpoint.model_loaders]
        models = {name: checkpoint.load(name) for name in present}
        tensors = [tensor for model in models.values() for tensor in model.unique_tensors]
        counts = compute_statistics(tensors, source.session, None, counts_only=True)
        return _list_names(models, counts)
    except CkptconvError:
        return None


def _list_names(models: Mapping[str, Model], statistics: Mapping[Tensor, Statistics]) -> list[str]:
    return [
        f"{owner}/{name}" if len(models) > 1 else name
        for owner, model in models.items()
        for name in list_non_finite(model, statistics)
    ]
