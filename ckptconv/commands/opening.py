"""Lazy access from Python: `ckptconv.open` and `ckptconv.load_state_dict`.

These thin classes are the public surface, so that the ones inside stay free to change.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ckptconv import extras
from ckptconv.commands.base import open_base
from ckptconv.commands.recipe import Recipe, transformed
from ckptconv.commands.source import Source, open_source, settled, unless_changing
from ckptconv.core import model as core
from ckptconv.core import tensor as lazy
from ckptconv.errors import UsageError, listing
from ckptconv.runs.choose import Choice
from ckptconv.storage.checksums import Ledger
from ckptconv.storage.locate import PathLike


class Tensor:
    """A dtype and a shape. Its values are read, and their checksums checked, on request."""

    def __init__(self, tensor: lazy.Tensor, source: Source) -> None:
        self._tensor, self._store = tensor, source.place.store
        self.dtype: str = tensor.dtype.name
        self.shape: tuple[int, ...] = tensor.shape

    def __repr__(self) -> str:
        return f"<Tensor {self.dtype} {list(self.shape)}>"

    def numpy(self) -> Any:
        """bfloat16 and float8, which NumPy lacks, become float32 exactly."""
        from ckptconv.core.arrays import values

        return values(self._load(), self._tensor.dtype).reshape(self.shape)

    def torch(self) -> Any:
        return _to_torch(self._load(), self._tensor)

    def _load(self) -> bytearray:
        with unless_changing(self._store):
            data = self._tensor.load()
        self._store.check_unchanged()
        return data


class Model(Mapping[str, Tensor]):
    """A state dict of lazy tensors."""

    def __init__(self, model: core.Model, source: Source) -> None:
        self._tensors, self._source = model.tensors, source
        self.step: int | None = model.step
        self.warnings: list[str] = list(model.warnings)

    def __getitem__(self, name: str) -> Tensor:
        return Tensor(self._tensors[name], self._source)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<Model of {len(self):,} tensors>"


class Checkpoint:
    def __init__(self, source: Source) -> None:
        self.format: str = source.checkpoint.format
        self.models: Mapping[str, Model] = {
            n: Model(m, source) for n, m in source.load(None).items()
        }
        self.warnings: list[str] = source.warnings

    def __repr__(self) -> str:
        return f"<Checkpoint {self.format}: {listing(self.models)}>"


def open(
    src: PathLike,
    *,
    tag: str | None = None,
    trial: str | None = None,
    iteration: int | None = None,
    best: str | None = None,
    mode: str | None = None,
) -> Checkpoint:
    """Read a checkpoint's metadata. `open(path).models[name][key].numpy()` reads one tensor."""
    return Checkpoint(open_source(src, Choice(tag, trial, iteration, best, mode)))


def load_state_dict(
    src: PathLike,
    *,
    model: str | None = None,
    dtype: object = None,
    base: PathLike | None = None,
    unwrap: bool = False,
    tag: str | None = None,
    trial: str | None = None,
    iteration: int | None = None,
    best: str | None = None,
    mode: str | None = None,
) -> dict[str, Any]:
    """A model's whole state dict as torch tensors on the CPU. Tied names share one tensor.

    Having no report to put them in, it gives its warnings through the `warnings` module.
    """
    import warnings

    extras.require("torch", "torch", "load_state_dict")
    source = open_source(src, Choice(tag, trial, iteration, best, mode))
    models, said = source.with_weights(model)
    if len(models) > 1:
        raise UsageError(
            f"{source.place.label} holds several models ({listing(models, 20)}). Choose one with"
            " model=."
        )
    recipe = Recipe.parse("", "pt", dtype, unwrap=unwrap)
    opened_base, store = open_base(base) if base else (None, source.place.store)
    whole, ledger = (
        transformed(next(iter(models.values())), recipe, opened_base, source),
        Ledger(),
    )
    with unless_changing(source.place.store, store):
        loaded = {tensor: _to_torch(tensor.load(ledger), tensor) for tensor in whole.distinct}
        settled(ledger, source.place.store, store)
    for warning in (*said, *whole.warnings):
        warnings.warn(warning, stacklevel=2)
    return {name: loaded[tensor] for name, tensor in whole.tensors.items()}


def _to_torch(data: bytearray, tensor: lazy.Tensor) -> Any:
    torch = extras.require("torch", "torch", "a torch tensor")
    dtype = getattr(torch, tensor.dtype.name)
    flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return flat.reshape(tensor.shape)
