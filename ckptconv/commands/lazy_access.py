"""`ckptconv.open`: read-only access to a checkpoint's tensors, one at a time.

The thin wrappers here are the public API, so that the internal classes stay free to change.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral
from typing import Any, NoReturn

from ckptconv import extras
from ckptconv.core.model import Model
from ckptconv.core.tensor import Shape, Tensor
from ckptconv.core.views import select
from ckptconv.errors import DamagedError, UsageError, format_names
from ckptconv.formats.text import read_json
from ckptconv.hf import files as hf_files
from ckptconv.pipeline.accounting import summarize_omissions
from ckptconv.pipeline.opening import Input, open_input
from ckptconv.runs.select import SelectOptions
from ckptconv.storage.locate import PathLike
from ckptconv.storage.session import ReadSession
from ckptconv.storage.sources import CHUNK
from ckptconv.transforms.completeness import warn_about_assumptions
from ckptconv.warning_kinds import WarningText

# A slice is verified only if its checksum covers no more than this beyond it.
_MAX_READ_BEYOND_SLICE = CHUNK


class _Loader:
    """The reader of one open checkpoint. No input file stays open between reads."""

    def __init__(self, session: ReadSession, label: str) -> None:
        self._session = session
        self._label = label
        self._is_closed = False
        self._has_seen_damage = False
        self._lock = threading.Lock()  # a read returns only once its checksums are verified

    @contextmanager
    def reading(self) -> Iterator[ReadSession]:
        """Open the files for one read. Then verify it, and that no file has changed."""
        with self._lock, self._session as session:
            if self._is_closed:
                raise UsageError(f"{self._label} is closed. Read it inside the `with` block.")
            yield session
            session.finish()

    def read(self, tensor: Tensor, is_slice: bool) -> bytearray:
        """Return a tensor's bytes. Once any read has found damage, every slice is verified."""
        try:
            with self.reading() as session:
                data = tensor.load(session.tracker)
                if is_slice and not self._has_seen_damage:
                    session.tracker.abandon_distant(_MAX_READ_BEYOND_SLICE)
        except DamagedError:
            self._has_seen_damage = True
            raise
        return data

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._session.close_unpacked()


class OpenTensor:
    """A lazy tensor. Its values are read, and their checksums verified, on request.

    `np.asarray(tensor)` reads it as `numpy()` does.

    Attributes:
        dtype: The name of its dtype, such as "bfloat16". A GGUF block type is read as float32.
        shape: Its shape.
        ndim: The number of its axes.
        nbytes: The size in bytes of what `torch()` returns.
    """

    def __init__(self, tensor: Tensor, loader: _Loader, is_slice: bool = False) -> None:
        """Wrap a tensor without reading its values."""
        self._tensor = tensor
        self._loader = loader
        self._is_slice = is_slice
        self.dtype: str = tensor.dtype.name
        self.shape: tuple[int, ...] = tensor.shape
        self.ndim: int = len(tensor.shape)
        self.nbytes: int = tensor.nbytes

    def __repr__(self) -> str:
        """Return the dtype and shape as text."""
        return f"<Tensor {self.dtype} {list(self.shape)}>"

    def __getitem__(self, key: Any) -> OpenTensor:
        """Return a lazy slice, such as `tensor[0, 2:10]`, which reads only its own part.

        It takes integers, slices with a positive step, and `...`. A checksum is not verified if
        that would read over 1 MiB beyond the slice.
        """
        part = select(self._tensor, _parse_index(key, self.shape))
        return OpenTensor(part, self._loader, is_slice=True)

    def __len__(self) -> int:
        """Return the size of the first axis."""
        if not self.shape:
            raise TypeError("a tensor with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[OpenTensor]:
        """Iterate over the lazy rows. They are verified as the whole tensor would be."""
        rows = (select(self._tensor, _parse_index(row, self.shape)) for row in range(len(self)))
        return (OpenTensor(row, self._loader, self._is_slice) for row in rows)

    def _refuse_comparison(self, *other: object) -> NoReturn:
        raise TypeError("a lazy tensor has no value to test. Read it with numpy() or torch() first")

    # By default, Python would answer these without looking at the values.
    __bool__ = __contains__ = __eq__ = __ne__ = _refuse_comparison
    __hash__ = object.__hash__

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """Read the values for NumPy."""
        array = self.numpy()
        return array if dtype is None else array.astype(dtype, copy=False)

    def numpy(self) -> Any:
        """Read the values and return them as a NumPy array.

        bfloat16 and float8, which NumPy lacks, are converted to float32 without loss.
        """
        from ckptconv.core.arrays import decode_values

        return decode_values(self._read(), self._tensor.dtype).reshape(self.shape)

    def torch(self) -> Any:
        """Read the values and return them as a torch tensor on the CPU. Requires torch."""
        return to_torch(self._read(), self._tensor)

    def _read(self) -> bytearray:
        return self._loader.read(self._tensor, self._is_slice)


def _parse_index(key: Any, shape: Shape) -> list[int | range]:
    """Turn a subscript into an index or a range for each axis, by NumPy's rules."""
    parts = list(key) if isinstance(key, tuple) else [key]
    ellipses = [position for position, part in enumerate(parts) if part is ...]
    missing = len(shape) - len(parts) + len(ellipses)
    if missing < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices for a tensor of shape {list(shape)}")
    position = ellipses[0] if ellipses else len(parts)
    parts[position : position + 1] = [slice(None)] * missing
    return [_parse_axis_index(part, size) for part, size in zip(parts, shape, strict=True)]


def _parse_axis_index(part: Any, size: int) -> int | range:
    if isinstance(part, slice):
        indices = range(size)[part]
        if indices.step < 0:
            raise ValueError("a lazy tensor's step must be positive. Reverse what numpy() returns")
        return indices
    if isinstance(part, bool) or not isinstance(part, Integral):
        raise TypeError(
            "a lazy tensor takes integers, slices and `...`. Index what numpy() returns"
        )
    if not -size <= int(part) < size:
        raise IndexError(f"index {part} is out of range for an axis of size {size}")
    return int(part) % size


class OpenModel(Mapping[str, OpenTensor]):
    """A read-only state dict that maps names to lazily loaded tensors.

    Attributes:
        step: The training step at which it was saved, or None if that is unknown.
        warnings: The warnings about this model.
    """

    def __init__(self, model: Model, loader: _Loader) -> None:
        """Wrap a model without reading its tensors."""
        self._tensors = model.tensors
        self._assets = model.assets
        self._loader = loader
        self.step: int | None = model.step
        self.warnings: list[WarningText] = [*model.history.warnings, *warn_about_assumptions(model)]

    @property
    def config(self) -> dict[str, Any] | None:
        """The `config.json` or `adapter_config.json` that was saved with it, or else None.

        A trainer may save one for both its actor and its critic. `convert` gives each its own.
        """
        for name in (hf_files.ADAPTER_CONFIG, hf_files.CONFIG):
            if name in self._assets:
                with self._loader.reading():
                    return dict(read_json(self._assets[name]))
        return None

    def __getitem__(self, name: str) -> OpenTensor:
        """Return the tensor of this name without reading it, or raise `KeyError`."""
        return OpenTensor(self._tensors[name], self._loader)

    def __iter__(self) -> Iterator[str]:
        """Iterate over the tensor names."""
        return iter(self._tensors)

    def __len__(self) -> int:
        """Return the number of tensor names, tied ones included."""
        return len(self._tensors)

    def __repr__(self) -> str:
        """Return the number of tensors as text."""
        return f"<Model of {len(self):,} tensors>"


class OpenCheckpoint:
    """A checkpoint whose metadata has been read, as `ckptconv.open` returns it.

    It works in a `with` block, which closes it.

    Attributes:
        format: The name of the checkpoint's format.
        models: Its models by name.
        warnings: The warnings about the checkpoint as a whole.
    """

    def __init__(self, source: Input) -> None:
        """Load the metadata of every model in `source`."""
        self._loader = _Loader(source.session, source.label)
        models = source.load(None)
        self.format: str = source.checkpoint.format
        self.models: Mapping[str, OpenModel] = {
            name: OpenModel(model, self._loader) for name, model in models.items()
        }
        self.warnings: list[WarningText] = source.warnings
        self.warnings += summarize_omissions(source, models).warnings

    def __repr__(self) -> str:
        """Return the format and the model names as text."""
        return f"<Checkpoint {self.format}: {format_names(self.models)}>"

    def __enter__(self) -> OpenCheckpoint:
        """Return the checkpoint."""
        return self

    def __exit__(self, *exception: object) -> None:
        """Close the checkpoint."""
        self.close()

    def close(self) -> None:
        """Delete the temporary copy of a compressed input. No tensor can be read after this."""
        self._loader.close()


# At run time these keep their public names. In the source, those names belong to core's classes.
OpenTensor.__name__ = "Tensor"
OpenModel.__name__ = "Model"
OpenCheckpoint.__name__ = "Checkpoint"


def open(
    src: PathLike,
    *,
    tag: str | None = None,
    trial: str | None = None,
    iteration: int | None = None,
    best: str | None = None,
    mode: str | None = None,
) -> OpenCheckpoint:
    """Read a checkpoint's metadata, and give lazy access to its tensors.

    `open(path).models[name][key].numpy()` reads one tensor. No file stays open between reads.

    Args:
        src: A run, a checkpoint or a file in one: a path, `s3://...` or `hf://org/name`.
        tag: Select the checkpoint that has this name, or this path within the source.
        trial: Select this trial of a run that has several.
        iteration: Select the checkpoint of this iteration or step.
        best: Select the best checkpoint by this metric.
        mode: "max" or "min": which end of `best` is better, if the run doesn't record that.

    Returns:
        A checkpoint with `format`, `warnings` and `models`. Each model maps names to lazy tensors.

    Raises:
        UsageError: An argument is invalid, `src` doesn't exist, or a run needs a selection.
        UnsupportedError: `src` is not a checkpoint, is not supported, or exceeds a limit.
        DamagedError: The metadata is corrupt. Corrupt weights raise this only when they are read.
        IncompleteError: Files are missing or unreachable, or changed while being read.
    """
    select_options = SelectOptions(tag, trial, iteration, best, mode)
    with ReadSession(keeps_unpacked=True) as session:
        return OpenCheckpoint(open_input(src, select_options, session))


def to_torch(data: bytearray, tensor: Tensor) -> Any:
    """Return a torch tensor over `data`, which holds the elements of `tensor`."""
    torch = extras.require("torch", "torch", "a torch tensor")
    dtype = torch.float32 if tensor.dtype.is_quantized else getattr(torch, tensor.dtype.name)
    if not data:  # frombuffer refuses an empty buffer
        return torch.empty(tensor.shape, dtype=dtype)
    return torch.frombuffer(data, dtype=dtype).reshape(tensor.shape)
